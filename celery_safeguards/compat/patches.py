"""Every method that we wrap for a whole process, with the reason, and when it is installed.

They are wrapped on their classes, which needs no set-up, leaves a user's `task_cls` and `amqp_cls`
alone, and holds in a pool process that was spawned. For a call that uses no safeguard, each wrapper
passes its arguments on, and the result back.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from inspect import signature
from types import CellType, FunctionType
from typing import Any, TypeAlias

from asgiref.sync import AsyncToSync
from celery import Celery, Task, canvas
from celery.app.control import Control
from celery.backends.base import Backend
from celery.contrib.django.task import DjangoTask
from celery.result import AsyncResult, EagerResult, ResultSet
from django.db.transaction import Atomic
from kombu import Producer

from celery_safeguards.compat.celery import Chain, Chord
from celery_safeguards.utils.protocols import Options

Method: TypeAlias = Callable[..., Any]


class Patch:
    """Methods that share one wrapper. It gets the stock method, and then that one's arguments."""

    def __init__(self, *methods: tuple[type, str]) -> None:
        self.methods = methods
        self._installed: dict[tuple[type, str], Method] = {}

    def install(self, wrapper: Method) -> None:
        if not self._installed:
            for owner, name in self.methods:
                self._installed[owner, name] = wrap(owner, name, wrapper)

    def replaced(self) -> list[str]:
        """The methods that someone has since replaced with one that never calls ours."""
        return [
            f"{owner.__name__}.{name}"
            for (owner, name), ours in self._installed.items()
            if ours not in _reachable(getattr(owner, name, None))
        ]


def wrap(owner: object, name: str, wrapper: Method) -> Method:
    stock = getattr(owner, name)

    @wraps(stock)
    def method(*args: object, **kwargs: object) -> object:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, method)
    return method


def _reachable(method: object) -> Iterator[object]:
    """A method, and the functions that it holds on to, as a wrapper holds the one that it wraps."""
    found = [method]
    for each in found:
        yield each
        held = [getattr(each, "__wrapped__", None)]
        if isinstance(each, FunctionType):
            held += [cell.cell_contents for cell in each.__closure__ or () if cell != CellType()]
            held += [*(each.__defaults__ or ()), *map(each.__globals__.get, each.__code__.co_names)]
        found += [one for one in held if type(one) is FunctionType and one not in found]


def by_name(method: Method, skipped: int, values: tuple[object, ...]) -> Options:
    """The options that a caller gave by position, after the first parameters."""
    if not values:
        return {}
    return dict(zip(list(signature(method).parameters)[skipped:], values, strict=False))


# Installed with the app.

#: Every way of calling a task comes through it. Any workflow needs the routes of its later steps.
SEND_TASK = Patch((Celery, "send_task"))
#: Nothing else tells a task's replacement from its child.
REPLACE = Patch((Task, "replace"))
#: Only live workers hear of a revoked id, and no signal tells its sender.
REVOKE = Patch((Control, "revoke"))
#: Its coroutine runs in another thread, which does not see the caller's transactions.
ASYNC_TO_SYNC = Patch((AsyncToSync, "__call__"))

# Installed at the first `safe_task`, or with `ALL_TASKS`.

#: An eager call never reaches `send_task`. The first also reports any other call that does not.
APPLY_ASYNC = Patch((Task, "apply_async"))
APPLY = Patch((Task, "apply"))
#: A workflow's results must end with a rollback, and in eager mode the whole of it must wait.
WORKFLOWS = Patch((Chain, "apply_async"), (canvas.group, "apply_async"), (Chord, "apply_async"))
#: They would call the task after the commit, too late to write its row.
ON_COMMIT = Patch((DjangoTask, "delay_on_commit"), (DjangoTask, "apply_async_on_commit"))
#: `map`, `starmap` and `chunks` call a task as a function, with no hook before each item.
CALL = Patch((Task, "__call__"))

# Installed at the first `safe_task` with a scope.

#: It calls some errbacks as functions, and nothing else tells those calls from a body's own.
ERRBACKS = Patch((Backend, "_call_task_errbacks"))

# Installed at the first eager workflow.

#: A member that is skipped or paused must stop its own chain or chord, and not those beside it.
EAGER_PARTS = Patch((Chain, "apply"), (Chord, "apply"))

# Installed at the first call that waits for a commit.

#: Waiting for that task inside its transaction would never end.
WAIT = Patch(
    (AsyncResult, "get"), (AsyncResult, "wait"), (ResultSet, "join"), (ResultSet, "iter_native")
)

# Installed with `ALL_TASKS="warn"`. They only watch.

#: Nothing says where a block began, or that it rolled back.
ENTER_ATOMIC = Patch((Atomic, "__enter__"))
EXIT_ATOMIC = Patch((Atomic, "__exit__"))
#: These waits would raise with `ALL_TASKS=True`.
ANY_WAIT = Patch(*WAIT.methods, (EagerResult, "get"), (EagerResult, "wait"))

# Installed at the first safe call of an app with an `amqp_cls`.

#: That class may publish through a producer of its own.
PUBLISH = Patch((Producer, "_publish"))

ALL = [value for value in list(globals().values()) if isinstance(value, Patch)]


def wrap_scheduler(scheduler: object, wrapper: Method) -> None:
    """On beat's own scheduler alone. Nothing in a call says which entry it is a tick of."""
    wrap(scheduler, "apply_async", wrapper)
