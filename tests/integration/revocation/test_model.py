"""Random histories on a real database, broker and worker, against a plain model."""

import itertools
from dataclasses import dataclass, field

from django.db import transaction
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from celery_safeguards import now, revoke
from celery_safeguards.tasks import revoke_scope
from tests.integration.revocation import tasks
from tests.integration.revocation.running import drain
from tests.integration.tracking.helpers import entries, redeliver, states
from tests.support.waiting import wait_until

SESSIONS = st.sampled_from([0, 1])
CAMPAIGNS = st.sampled_from([0, 1])
STEPS_PER_FAULT = 100
ENDED = {"succeeded", "revoked"}

open_blocks = []  # In each producer.


def begin():
    open_blocks.append(transaction.atomic())
    open_blocks[-1].__enter__()


def end(rollback):
    transaction.set_rollback(rollback)
    open_blocks.pop().__exit__(None, None, None)


@dataclass
class Enqueued:
    campaign: int
    name: int
    #: None: it has no stamp.
    created: float | None = None


@dataclass
class Revoked:
    campaign: int
    cutoff: int
    everything: bool = False


@dataclass
class Model:
    """Time is a counter. A task is created at its commit, and a cutoff is taken at its call."""

    clock: itertools.count = field(default_factory=itertools.count)
    queued: list[Enqueued] = field(default_factory=list)
    revocations: list[Revoked] = field(default_factory=list)

    def commit(self, events):
        for position, event in enumerate(events):
            if isinstance(event, Revoked):
                self.revocations.append(event)
            elif not any(
                isinstance(later, Revoked) and later.campaign == event.campaign
                for later in events[position:]
            ):
                self.queued.append(Enqueued(event.campaign, event.name, next(self.clock)))

    def work(self):
        queued, self.queued = self.queued, []
        return [task.name for task in queued if not self._is_revoked(task)]

    def _is_revoked(self, task):
        return any(
            revoked.everything if task.created is None else task.created < revoked.cutoff
            for revoked in self.revocations
            if revoked.campaign == task.campaign
        )


def test_any_history_runs_exactly_the_tasks_that_the_model_says(deploy):
    site = deploy(tasks=[tasks])
    producers, sweeper = [site.producer, site.start_producer()], site.start_producer()
    worker = site.start_worker(pool="solo")
    numbers = itertools.count()
    last = {}

    def may_happen(fault):
        """Each takes as long as a hundred other steps."""
        if (number := next(numbers)) - last.get(fault, -STEPS_PER_FAULT) < STEPS_PER_FAULT:
            return False
        last[fault] = number
        return True

    class Campaigns(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model = Model()
            self.ids = [next(numbers), next(numbers)]
            self.blocks = [[], []]  # For each session, the events of each open atomic block.
            self.readings = []
            self.copyable, self.is_in_order = [], True
            self.seen = len(site.ledger.values("sent"))
            self.occupy_the_worker()

        def occupy_the_worker(self):
            self.gate = site.hold("busy")
            site.client.send_task(tasks.plain.name, None, "busy")
            self.gate.wait_for_arrival()

        def happen(self, session, *events):
            if self.blocks[session]:
                self.blocks[session][-1].extend(events)
            else:
                self.model.commit(events)

        @rule(session=SESSIONS, campaign=CAMPAIGNS)
        def enqueue(self, session, campaign):
            name = next(numbers)
            producers[session].run(lambda *args: tasks.send.delay(*args), self.ids[campaign], name)
            self.happen(session, Enqueued(campaign, name))

        @rule(campaign=CAMPAIGNS)
        def enqueue_unstamped(self, campaign):
            name = next(numbers)
            site.client.send_task(tasks.send.name, self.ids[campaign], name)
            self.model.queued.append(Enqueued(campaign, name))

        @rule(session=SESSIONS)
        def begin(self, session):
            producers[session].run(begin)
            self.blocks[session].append([])

        @rule(session=SESSIONS, rollback=st.booleans())
        def commit_or_roll_back(self, session, rollback):
            if self.blocks[session]:
                producers[session].run(end, rollback)
                events = self.blocks[session].pop()
                self.happen(session, *([] if rollback else events))

        @rule(session=SESSIONS, campaign=CAMPAIGNS)
        def stop(self, session, campaign):
            cutoff = producers[session].run(revoke, f"campaign:{self.ids[campaign]}")
            self.readings.append((cutoff, next(self.model.clock)))
            self.happen(session, Revoked(campaign, self.readings[-1][1]))

        @rule(session=SESSIONS, campaign=CAMPAIGNS)
        def start(self, session, campaign):
            self.begin(session)
            self.enqueue(session, campaign)
            self.commit_or_roll_back(session, rollback=False)

        @rule(session=SESSIONS, campaign=CAMPAIGNS)
        def cancel(self, session, campaign):
            producers[session].run(revoke, f"campaign:{self.ids[campaign]}", created_before=None)
            self.happen(session, Revoked(campaign, next(self.model.clock), everything=True))

        @rule()
        def read_the_clock(self):
            self.readings.append((sweeper.run(now), next(self.model.clock)))

        @precondition(lambda self: self.readings)
        @rule(campaign=CAMPAIGNS, age=st.integers(0, 9))
        def sweep_late(self, campaign, age):
            cutoff, tick = self.readings[age % len(self.readings)]
            scope = f"campaign:{self.ids[campaign]}"
            sweeper.run(lambda: revoke_scope(scope, created_before=cutoff))
            self.model.revocations.append(Revoked(campaign, tick))

        @rule(position=st.integers(0, 9))
        def copy_a_message(self, position):
            tracked = [e for e in entries(site) if '"token"' in e["headers"].get("safeguards", "")]
            self.copyable += tracked
            if self.copyable:
                redeliver(site, self.copyable[position % len(self.copyable)])
                self.is_in_order = False

        # No precondition on the queue: it depends on earlier examples, which Hypothesis forbids.
        @rule()
        def empty_the_broker(self):
            if self.model.queued and may_happen("emptying"):
                site.broker.redis.client().flushall()
                self.model.queued = [t for t in self.model.queued if t.created is not None]
                self.is_in_order = False

        @rule()
        def kill_the_worker(self):
            if self.model.queued and may_happen("death"):
                worker.kill()
                self.gate = site.hold("busy")
                # In front of the others, which so stay queued.
                site.client.send_task(tasks.plain.name, None, "busy")
                site.broker.redis.client().lmove("celery", "celery", "LEFT", "RIGHT")
                worker.start()
                self.gate.wait_for_arrival()

        @rule()
        def work(self):
            self.check()
            self.occupy_the_worker()

        def check(self):
            self.gate.release()
            wait_until(lambda: states(site).keys() <= ENDED, show=lambda: states(site))
            sent, expected = drain(site)[self.seen :], self.model.work()
            self.seen += len(sent)
            assert sent == expected if self.is_in_order else sorted(sent) == sorted(expected)
            self.is_in_order = True

        def teardown(self):
            for session, blocks in enumerate(self.blocks):
                while blocks:
                    self.commit_or_roll_back(session, rollback=False)
            self.check()

    chosen = settings(stateful_step_count=50, phases=[Phase.generate])
    run_state_machine_as_test(Campaigns, settings=chosen)
    assert len(last) == 2 and site.ledger.count("sent") > 50
    assert "Skipped task" in worker.logs()
