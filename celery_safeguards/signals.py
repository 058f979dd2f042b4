"""One Django signal for each thing that happens to a task.

Unless it says otherwise, a signal's `sender` is the task's name, and it carries `task_id` and
`queue`. None carries the task's arguments. A receiver that raises is logged by Django and harms
no task. Receivers run in the thread where the thing happened, so keep them quick.
"""

from typing import Any

from django.dispatch import Signal


class Event(Signal):
    def emit(self, sender: str | None, **details: Any) -> None:
        if self.receivers:
            self.send_robust(sender, **details)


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

#: A task has failed without running, and its row stays for replay. Also carries `reason`.
given_up = Event()

#: A cutoff was committed. The sender is `None`; it carries only `scope` and `cutoff`.
revoked = Event()

#: A task will not run, on purpose. Also carries `cause` ("revoked", "retired", "expired",
#: "discarded" or "duplicate") and `reason`, a sentence.
skipped = Event()
