"""One Django signal for each thing that happens to a task.

Unless it says otherwise, a signal's `sender` is the task's name, and it carries `task_id` and
`queue`. None carries the task's arguments. A receiver that raises is logged and harms no task.
Receivers run in the thread where the thing happened, so keep them quick.
"""

import logging
from typing import Any

from celery_safeguards.compat.django import RobustSignal
from celery_safeguards.utils.calls import raise_if_interrupt

_logger = logging.getLogger("celery_safeguards")


class Event(RobustSignal):
    def __init__(self) -> None:
        super().__init__()
        # Django matches senders by identity, and a name read from a message is a new string.
        self._names: dict[str, str] = {}

    def connect(self, receiver: Any, sender: Any = None, *args: Any, **kwargs: Any) -> None:
        super().connect(receiver, self._named(sender), *args, **kwargs)

    def disconnect(self, receiver: Any = None, sender: Any = None, *a: Any, **kw: Any) -> bool:
        return super().disconnect(receiver, self._named(sender), *a, **kw)

    def emit(self, sender: str | None, **details: object) -> None:
        if not self.receivers:
            return
        try:
            outcomes = self.send_robust(sender and self._names.get(sender, sender), **details)
        except Exception as error:  # An async receiver, in a thread with a running loop.
            raise_if_interrupt(error)
            _logger.error("Could not call the receivers of a signal.", exc_info=error)
        else:
            for _, outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise_if_interrupt(outcome)

    def _named(self, sender: Any) -> str | None:
        """The one string that stands for a task, or for its name."""
        if sender is None:
            return None
        name = getattr(sender, "name", sender)
        return self._names.setdefault(name, name)


#: A task was called inside a transaction, and waits for the commit.
deferred = Event()

#: The process that called a task has handed it to the broker.
sent = Event()

#: A relay has handed a waiting or held task to the broker.
relayed = Event()

#: A worker could not run a task, and has stored it. Also carries `reason` and `requeues`.
parked = Event()

#: A relay has put a parked task back on its queue.
requeued = Event()

#: A task was given up on, or lost, and its row stays for replay. Also carries `reason`.
given_up = Event()

#: A cutoff was committed. The sender is `None`; it carries only `scope` and `cutoff`.
revoked = Event()

#: A `pause` or a `resume` was committed. The sender is `None`; they carry only `scope`.
paused = Event()
resumed = Event()

#: A task of a paused scope has not started, and waits in the table. Also carries `reason`.
suspended = Event()

#: A task will not run, on purpose. Also carries `cause` ("revoked", "guard", "retired", "expired",
#: "discarded", "duplicate" or "superseded") and `reason`, a sentence.
skipped = Event()
