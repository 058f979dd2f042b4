"""What a test sees: the tasks that reached the broker, to assert on and to run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from heapq import heappop, heappush
from unittest.mock import patch

from celery import Celery, states
from kombu import Message

from celery_safeguards import signals
from celery_safeguards.compat.testing import EarlySetUp
from celery_safeguards.policy import find_task, policy_of
from celery_safeguards.revocation import by_id, pausing
from celery_safeguards.testing import worker
from celery_safeguards.testing.commits import real_looking_commits, refuse_later_test_transaction
from celery_safeguards.testing.enqueued import PAUSED, EnqueuedTask, Pattern
from celery_safeguards.testing.offline import offline

__unittest = True  # Keeps these frames out of a failure's traceback.

MAX_SHOWN = 20


class CapturedTasks:
    """Wherever a method takes a task, it takes a task's name too."""

    def __init__(self) -> None:
        #: The tasks that `run` has taken off their queues, in that order.
        self.history: list[EnqueuedTask] = []
        #: The tasks that `run` has found paused. A `resume` or a `revoke` enqueues them again.
        self.paused: list[EnqueuedTask] = []
        self._revoked_ids: set[str] = set()
        self._arrivals: list[EnqueuedTask] = []
        #: Each waiting task, with its place among the arrivals.
        self._queued: dict[EnqueuedTask, int] = {}
        self._uncommitted: dict[str, str] = {}
        self._is_active, self._is_running = True, False

    def enqueued(
        self, task: object = None, /, *args: object, **kwargs: object
    ) -> list[EnqueuedTask]:
        """The tasks that wait on a queue, oldest first; or those that have these arguments.

        An argument matches whether it was passed by position, by keyword or by default.
        """
        return list(filter(Pattern(task, args, kwargs).matches, self._queued))

    def assert_enqueued(
        self, task: object, /, *args: object, **kwargs: object
    ) -> list[EnqueuedTask]:
        """Fail unless `enqueued` finds something. Returns what it finds."""
        __tracebackhide__ = True
        if not (found := self.enqueued(task, *args, **kwargs)):
            headline = f"Expected {Pattern(task, args, kwargs)} to be enqueued."
            raise AssertionError(self._report(headline, Pattern(task, (), {})))
        return found

    def assert_not_enqueued(self, task: object = None, /, *args: object, **kwargs: object) -> None:
        """Fail if `enqueued` finds something."""
        __tracebackhide__ = True
        if found := self.enqueued(task, *args, **kwargs):
            pattern = Pattern(task, args, kwargs)
            headline = f"Expected {pattern} not to be enqueued, and found {len(found)}."
            raise AssertionError(self._report(headline, pattern))

    def run(
        self,
        task: object = None,
        /,
        *,
        queue: str | None = None,
        recursive: bool = True,
        propagate: bool = True,
        limit: int = 1000,
    ) -> list[EnqueuedTask]:
        """Run the enqueued tasks as a worker would, cutoffs and pauses included. Returns them.

        Tasks with an ETA go last, in its order, and nothing waits for it.

        :param task: Run only this task.
        :param queue: Run only this queue's tasks.
        :param recursive: Also run what they enqueue: children, retries and workflow steps.
        :param propagate: Raise the exception of a task that fails.
        :param limit: Fail once this many tasks that were enqueued meanwhile have run.
        """
        __tracebackhide__ = True
        if not self._is_active:
            raise RuntimeError("Call run() inside the `with capture_tasks()` block.")
        pattern, start = Pattern(task, (), {}), len(self.history)
        due: list[tuple[float, int, EnqueuedTask]] = []

        def take_on(tasks: Iterable[EnqueuedTask]) -> None:
            for new in tasks:
                if queue in (None, new.queue) and pattern.matches(new):
                    heappush(due, (new.eta.timestamp() if new.eta else 0, self._queued[new], new))

        take_on(self._queued)
        most = start + len(due) + limit
        while due:
            if len(self.history) >= most:
                headline = (
                    f"Tasks still enqueue more after {limit} of them. If that never ends, "
                    "use run(recursive=False); if it does, raise run()'s limit."
                )
                raise AssertionError(self._report(headline, pattern))
            known = len(self._arrivals)
            self._run_one(heappop(due)[-1], propagate)
            if recursive:
                take_on(self._arrivals[known:])
        return self.history[start:]

    def clear(self) -> None:
        """Throw the enqueued and the paused tasks away."""
        self._queued.clear()
        self.paused.clear()

    def _run_one(self, enqueued: EnqueuedTask, propagate: bool) -> None:
        __tracebackhide__ = True
        task = worker.task_of(enqueued)
        del self._queued[enqueued]
        self.history.append(enqueued)
        if enqueued.id in self._revoked_ids:
            worker.skip_revoked_id(enqueued)
        else:
            self._is_running = True
            try:
                worker.run(task, enqueued)
            finally:
                self._is_running = False
        if enqueued.state == PAUSED:
            self.paused.append(enqueued)
        if propagate and enqueued.state == states.FAILURE:
            raise enqueued.result

    def _receive(self, app: Celery, queue: str, message: Message) -> None:
        refuse_later_test_transaction()
        # Events and remote control are messages too. A task's id is its correlation id.
        if "task" in message.headers or (
            app.conf.task_protocol == 1 and "correlation_id" in message.properties
        ):
            self._enqueue(EnqueuedTask(app, queue, message))

    def _enqueue(self, enqueued: EnqueuedTask) -> None:
        self._queued[enqueued] = len(self._arrivals)
        self._arrivals.append(enqueued)
        self._uncommitted.pop(enqueued.id, None)

    def _let_go(self, is_concerned: Callable[[EnqueuedTask], bool]) -> None:
        """Each as a new delivery. One that still has to wait is paused again."""
        for paused in list(filter(is_concerned, self.paused)):
            self.paused.remove(paused)
            self._enqueue(EnqueuedTask(paused.app, paused.queue, paused.message))

    def _note_change(self, scope: str, **_: object) -> None:
        self._let_go(lambda paused: scope in paused.scopes or not paused.scopes)

    def _note_revoked_ids(self, namespace: str, task_ids: Sequence[str]) -> None:
        self._revoked_ids.update(task_ids)
        self._let_go(lambda paused: paused.id in self._revoked_ids)

    def _count_pending(self, namespace: str, scope: str) -> int:
        running = self.history[-1:] if self._is_running else []
        tasks = (each for each in (*running, *self._queued, *self.paused) if scope in each.scopes)
        return sum(each.state == PAUSED or _is_durable(each) for each in tasks)

    def _note_deferred(self, sender: str, task_id: str, **_: object) -> None:
        self._uncommitted[task_id] = sender

    def _report(self, headline: str, first: Pattern) -> str:
        def likeliest_first(tasks: Iterable[EnqueuedTask]) -> list[EnqueuedTask]:
            return sorted(tasks, key=lambda task: not first.matches(task))

        sections = [
            _section("Enqueued", likeliest_first(self._queued)) or "Nothing is enqueued.",
            _section("Paused", likeliest_first(self.paused)),
            _section("Already run", likeliest_first(self.history)),
            _section("Rolled back, or still waiting for a commit", [*self._uncommitted.values()]),
        ]
        return "\n".join([headline, *filter(None, sections)])


def _is_durable(enqueued: EnqueuedTask) -> bool:
    policy = policy_of(find_task(enqueued.app, enqueued.name))
    return policy is not None and policy.durable


def _section(title: str, items: Sequence[object]) -> str:
    lines = [f"  {item}" for item in items[:MAX_SHOWN]]
    if len(items) > MAX_SHOWN:
        lines.append(f"  ... and {len(items) - MAX_SHOWN} more")
    return "\n".join([f"{title}:", *lines]) if lines else ""


@contextmanager
def capture_tasks() -> Iterator[CapturedTasks]:
    """Keep every task that would reach a broker inside this block.

    Under `TestCase`, the end of the code's outermost `atomic` block counts as its commit.
    """
    captured = CapturedTasks()
    with (
        real_looking_commits(),
        offline(captured._receive),
        patch.object(pausing, "count_pending", captured._count_pending),
        patch.object(by_id, "note_ids", captured._note_revoked_ids),
        ExitStack() as cleanup,
    ):
        for signal, receiver in [
            (signals.deferred, captured._note_deferred),
            (signals.resumed, captured._note_change),
            (signals.revoked, captured._note_change),
        ]:
            signal.connect(receiver)
            cleanup.callback(signal.disconnect, receiver)
        try:
            yield captured
        finally:
            captured._is_active = False


class CaptureTasksMixin(EarlySetUp):
    """For a Django test case: `self.captured_tasks` captures during `setUp` and each test."""

    captured_tasks: CapturedTasks

    def before_set_up(self, cleanup: ExitStack) -> None:
        self.captured_tasks = cleanup.enter_context(capture_tasks())
