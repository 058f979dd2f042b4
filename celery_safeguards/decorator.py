"""`@safe_task`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, overload

from celery import shared_task

from celery_safeguards import hooks
from celery_safeguards.policy import Policy
from celery_safeguards.revocation import gate
from celery_safeguards.scopes import Scopes, ScopeSpec

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class SafeTask(Protocol[P, R_co]):
    """For type checkers: a Celery task whose calls keep its function's parameter types."""

    name: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def delay(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def si(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def scope_for(self, **fields: Any) -> str:
        """The one scope of this task that these parameters fill."""

    def __getattr__(self, name: str) -> Any: ...


@overload
def safe_task(function: Callable[P, R], /) -> SafeTask[P, R]: ...


@overload
def safe_task(
    *,
    bind: Literal[True],
    scope: ScopeSpec | Sequence[ScopeSpec] | None = ...,
    on_commit: bool = ...,
    durable: bool = ...,
    once: bool | Mapping[str, Any] = ...,
    **options: Any,
) -> Callable[[Callable[Concatenate[Any, P], R]], SafeTask[P, R]]: ...


@overload
def safe_task(
    *,
    bind: Literal[False] = ...,
    scope: ScopeSpec | Sequence[ScopeSpec] | None = ...,
    on_commit: bool = ...,
    durable: bool = ...,
    once: bool | Mapping[str, Any] = ...,
    **options: Any,
) -> Callable[[Callable[P, R]], SafeTask[P, R]]: ...


def safe_task(
    function: Callable[..., Any] | None = None,
    /,
    *,
    bind: bool = False,
    scope: ScopeSpec | Sequence[ScopeSpec] | None = None,
    on_commit: bool = True,
    durable: bool = True,
    once: bool | Mapping[str, Any] = False,
    **options: Any,
) -> Any:
    """`shared_task` with the safeguards. It takes every Celery option too.

    :param scope: What `revoke` can skip the task by: a template over its parameters, a callable
        that takes them, or a list of either.
    :param on_commit: Whether a call inside a transaction waits for the commit.
    :param durable: Whether the task is written with the transaction, and so survives a crash
        just after the commit.
    :param once: Whether only one copy of each message may start. A dict is celery-once's option
        of the same name, and is passed on.
    """
    if function is not None and not callable(function):
        raise TypeError(f"safe_task takes its options by keyword: try scope={function!r}.")
    if isinstance(once, Mapping):
        options["once"], once = once, False
    for name, value in {"on_commit": on_commit, "durable": durable, "once": once}.items():
        if value not in (True, False):
            raise TypeError(f"safe_task's {name}= must be True or False, not {value!r}.")

    def decorate(function: Callable[..., Any]) -> Any:
        hooks.install()
        scopes = Scopes([] if scope is None else scope, function, bind)
        policy = Policy(None if scope is None else scopes, on_commit, durable, bool(once))
        # Celery makes each option an attribute of the task's class, so any `base=` is left whole.
        ours: dict[str, Any] = {
            "safeguards_policy": policy,
            "scope_for": lambda _, /, **fields: scopes.filled_by(fields),
        }
        if policy.scopes or policy.once:
            ours["before_start"] = _gated(policy, options.get("before_start"))
        return shared_task(bind=bind, **{**options, **ours})(function)

    return decorate if function is None else decorate(function)


def _gated(policy: Policy, users_own: Callable[..., None] | None) -> Callable[..., None]:
    def before_start(task: Any, task_id: str, args: Any, kwargs: Any) -> None:
        gate.admit(task, policy, args, kwargs)
        (users_own or type(task).__base__.before_start)(task, task_id, args, kwargs)  # type: ignore[union-attr]

    return before_start
