"""Random transactions of calls, pauses, resumes and revocations, against a plain model."""

import random
from collections import Counter

import pytest
from django.db import transaction

from celery_safeguards import pause, pending, resume, revoke
from tests.integration.pausing import tasks
from tests.integration.tracking.helpers import TABLE
from tests.support.waiting import wait_until

SCOPES = ["campaign:0", "campaign:1", "tenant:0", "tenant:1"]
WEIGHTS = {"send": 12, "pause": 3, "resume": 3, "revoke": 1}


def commit(steps):
    with transaction.atomic():
        for verb, subject, is_undone in steps:
            with transaction.atomic():
                if verb == "send":
                    tasks.send_for.apply_async(subject, task_id=subject[-1])
                else:
                    {"pause": pause, "resume": resume, "revoke": revoke}[verb](subject)
                transaction.set_rollback(is_undone)


class Model:
    def __init__(self):
        self.paused, self.scopes, self.states = set(), {}, {}

    def commit(self, steps):
        for verb, subject, _ in (step for step in steps if not step[-1]):
            if verb == "send":
                tenant, campaign, name = subject
                self.scopes[name] = {f"tenant:{tenant}", f"campaign:{campaign}"}
                self.states[name] = "paused"
            elif verb == "revoke":
                self.states |= dict.fromkeys(self.waiting_in(subject), "revoked")
            else:
                (self.paused.add if verb == "pause" else self.paused.discard)(subject)
        for name, state in self.states.items():
            if state == "paused" and not self.scopes[name] & self.paused:
                self.states[name] = "succeeded"

    def waiting_in(self, scope):
        return [n for n, own in self.scopes.items() if scope in own and self.states[n] == "paused"]


@pytest.mark.deployment(tasks=[tasks])
def test_any_order_leaves_each_task_as_the_model_says(site):
    site.start_worker(concurrency=2)
    chance, model = random.Random(3), Model()

    def step(name):
        [verb] = chance.choices([*WEIGHTS], [*WEIGHTS.values()])
        call = chance.randrange(2), chance.randrange(2), name
        return verb, call if verb == "send" else chance.choice(SCOPES), chance.random() < 0.2

    def stored():
        return dict(site.database.execute(f"SELECT task_id, state FROM {TABLE}"))

    seen = Counter()
    for number in range(8):
        steps = [step(f"{number}.{position}") for position in range(20)]
        site.run(commit, steps)
        model.commit(steps)
        wait_until(lambda: stored() == model.states, show=lambda: (stored(), model.states))
        for scope in SCOPES:
            assert site.run(pending, scope) == len(model.waiting_in(scope))
        seen.update(model.states.values())

    ran = [name for name, state in model.states.items() if state == "succeeded"]
    assert sorted(site.ledger.values("sent")) == sorted(ran)
    assert min(seen[state] for state in ("paused", "revoked", "succeeded")) > 10
