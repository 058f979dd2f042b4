"""One `acks_late` task, with the statements of relays, workers and rescues in any order."""

from functools import partial

import pytest
from django.db import connection
from hypothesis import example, given, settings
from hypothesis import strategies as st

from celery_safeguards import lifecycle
from celery_safeguards.claim import Claim, Ending
from celery_safeguards.db.rows import Holder, Row, State, random_id
from celery_safeguards.message import Header, Message
from celery_safeguards.models import StoredMessage

WORKER = 7
STEPS = ["relay", "receive", "start", "die", "rescue", "write_first", "write_last", "lease_ends"]


class World:
    def __init__(self):
        self.message = Message.unreadable("task", "id", "celery", Header(token=1))
        self.in_broker = self.finishes = 0
        self.held, self.running, self.dead = [], [], []
        #: The notes that a publisher or a reporter has yet to write.
        self.notes = []
        StoredMessage.objects.all().delete()
        row = Row(1, State.WAITING, self.message, self.message.envelope())
        lifecycle.store(connection, "shop", "", [row])

    def relay(self):
        if lifecycle.lease_due(connection, "shop", [""], owner := random_id()):
            self.in_broker += 1
            self.notes.append(partial(lifecycle.sent, connection, {1: owner}))

    def lease_ends(self):
        StoredMessage.objects.exclude(owner=None).update(due_at=0)

    def receive(self):
        if self.in_broker:
            self.in_broker -= 1
            self.held.append(Claim(self.message, worker=WORKER))
            self.notes.append(partial(lifecycle.hold, connection, [1], WORKER))

    def start(self):
        if self.held and lifecycle.claim(connection, "shop", str, claim := self.held.pop()):
            assert not self.running
            self.running.append(claim)

    def die(self):
        if self.running:
            self.dead.append(self.running.pop())
            self.in_broker += 1

    def rescue(self):
        if self.dead:
            claims = {1: self.dead.pop().id}
            lifecycle.abandon(connection, claims, "it died")
            lifecycle.unclaim(connection, claims, Holder.DEAD)

    def write_first(self):
        if self.notes:
            self.notes.pop(0)()

    def write_last(self):
        if self.notes:
            self.notes.pop()()

    def finish(self):
        if self.running:
            self.finishes += 1
            claims = {1: self.running.pop().id}
            assert lifecycle.report(connection, claims, Ending(State.SUCCEEDED), False)


@pytest.mark.django_db
@settings(max_examples=60)
@given(st.lists(st.sampled_from([*STEPS, "finish"]), max_size=25))
# The note that a worker holds the redelivery comes after that was dropped, and after the rescue.
@example(["die", "receive", "start", "rescue", "write_last"])
def test_it_runs_to_its_end_once(steps):
    world = World()
    calm = ["rescue", "write_first", "relay", "receive", "start", "finish"]

    for step in ["relay", "receive", "start", *steps, *calm * (len(steps) + 1)]:
        getattr(world, step)()

    assert (world.finishes, StoredMessage.objects.get().state) == (1, State.SUCCEEDED)
