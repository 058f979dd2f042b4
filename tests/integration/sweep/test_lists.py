"""The copy and the swap on a real Redis, with anything happening between any two commands."""

import random
from collections import deque
from contextlib import suppress
from itertools import count, pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from celery_safeguards.revocation.sweep import lists
from celery_safeguards.revocation.sweep.lists import Abandoned, ListFilter, OldList
from tests.support.servers import Redis

pytestmark = pytest.mark.redis

RESTORED = b' "redelivered": true'


@pytest.fixture(scope="module")
def server():
    with Redis() as running:
        yield running


@pytest.fixture
def redis(server):
    with server.client() as client:
        client.flushall()
        yield client


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(lists, "FIRST_COUNT", 2)
    monkeypatch.setattr(lists, "MAX_ENTRIES", 4)


def is_revoked(entry):
    return entry.startswith(b"revoked")


def live_entries(entries):
    return [entry for entry in entries if not is_revoked(entry)]


def fill(redis, entries):
    """Oldest first."""
    redis.lpush("queue", *entries)


def queue(redis):
    return redis.lrange("queue", 0, -1)[::-1]


def sweep(server, before_step=lambda: None, is_sent_twice=lambda: False):
    """Returns the revoked entries that it took."""
    with server.client() as client:
        evalsha = client.evalsha

        def meddle(*args):
            before_step()
            if is_sent_twice():
                evalsha(*args)
                before_step()
            return evalsha(*args)

        old = OldList(client, "sweeps", "one", {"list": "queue"})
        client.evalsha = meddle
        ListFilter(client, "queue", "lock", is_revoked).run(old)
        client.evalsha = evalsha
        taken = []
        old.lease.take()
        while revoked := old.next_revoked():
            for index, entry in revoked:
                taken.append(entry)
                old.drop_from(index)
        old.delete()
        return taken


class Traffic:
    """Producers and workers. `model` is the queue's live entries, were nobody sweeping."""

    def __init__(self, redis, chance, share):
        self.redis, self.chance, self.share = redis, chance, share
        self.model, self.unacked, self.made, self.numbers = deque(), [], [], count()

    def produce(self):
        kind = b"revoked" if self.chance.random() < self.share else b"live"
        self.made.append(b"%s %d" % (kind, next(self.numbers)))
        self.redis.lpush("queue", self.made[-1])
        self.model.extend(live_entries(self.made[-1:]))

    def consume(self):
        entry = self.redis.rpop("queue")
        if entry is None:
            assert not self.model
        else:
            self.unacked.append(entry)
            assert is_revoked(entry) or entry == self.model.popleft()

    def restore(self):
        if self.unacked:
            entry = self.unacked.pop(self.chance.randrange(len(self.unacked)))
            entry = entry.removesuffix(RESTORED) + RESTORED
            if self.chance.random() < 0.8:
                self.redis.rpush("queue", entry)
                self.model.extendleft(live_entries([entry]))
            else:
                self.redis.lpush("queue", entry)
                self.model.extend(live_entries([entry]))

    def lose_a_key(self):
        if self.chance.random() < 0.1 and not self.redis.exists("sweeps.one.swept"):
            parts = ("owner", "copy", "mask", "facts")
            self.redis.delete(self.chance.choice(["lock", *(f"sweeps.one.{p}" for p in parts)]))


@settings(suppress_health_check=list(HealthCheck), max_examples=settings().max_examples // 2)
@given(
    seed=st.integers(),
    length=st.integers(0, 60),
    share=st.sampled_from([0.05, 0.5, 0.9, 1]),
    burst=st.sampled_from([0, 2, 6, 20]),
    faults=st.booleans(),
)
def test_traffic_sees_the_same_live_messages_in_the_same_order(
    server, redis, short_steps, seed, length, share, burst, faults
):
    redis.flushall()
    chance = random.Random(seed)
    traffic = Traffic(redis, chance, share)
    for _ in range(length):
        traffic.produce()
    at_first = set(traffic.made)
    moves = [traffic.produce, traffic.consume, traffic.restore, *[traffic.lose_a_key] * faults]

    def before_step():
        for _ in range(2):
            move = chance.choice(moves)
            for _ in range(chance.randint(0, burst)):
                move()

    taken = []
    with suppress(Abandoned):
        taken = sweep(server, before_step, lambda: faults and chance.random() < 0.1)
        assert set(redis.keys()) <= {b"queue", b"lock"}
        if not faults:
            assert all(not is_revoked(entry) for entry in at_first.intersection(queue(redis)))
    assert live_entries(queue(redis)) == list(traffic.model)
    assert live_entries(taken) == []
    everything = [e.removesuffix(RESTORED) for e in (*taken, *queue(redis), *traffic.unacked)]
    assert sorted(everything) == sorted(traffic.made)


def test_a_restored_entry_in_its_old_place_does_not_hide_that_workers_overtook(
    server, redis, short_steps
):
    older = [b"revoked", *(b"live %d" % n for n in range(20))]
    fill(redis, [*older, b"cursor" + RESTORED, b"acked", b"x", b"y", b"z", b"newest"])
    expected = []

    def overtake():
        # Two entries are copied, and the next four, down to the cursor, have been read.
        if redis.strlen("sweeps.one.mask") == 2 and not expected:
            redis.ltrim("queue", 0, 3)
            redis.rpush("queue", b"other" + RESTORED, b"cursor" + RESTORED)
            expected.extend(queue(redis))

    sweep(server, overtake)
    assert queue(redis) == expected != []


def test_a_burst_of_arrivals_is_kept_in_order(server, redis):
    old = [b"revoked %d" % n if n % 2 else b"live %d" % n for n in range(600)]
    new = [b"new %d" % n for n in range(5000)]
    fill(redis, old)

    def burst():
        if redis.exists("sweeps.one.copy") and redis.llen("queue") == len(old):
            fill(redis, new)

    assert sweep(server, burst) == old[1::2]
    assert queue(redis) == old[::2] + new


def test_identical_entries_are_all_kept(server, redis, short_steps):
    fill(redis, [b"same", b"revoked"] * 30)
    pushed = []

    def repeat():
        if len(pushed) < 10:
            pushed.append(redis.lpush("queue", b"same"))

    assert len(sweep(server, repeat)) == 30
    assert queue(redis) == [b"same"] * 40


def test_a_swap_that_is_sent_twice_is_made_once(server, redis):
    fill(redis, [b"revoked"])

    def arrive():
        if not redis.exists("queue"):
            fill(redis, [b"new"])

    assert sweep(server, arrive, is_sent_twice=lambda: True) == [b"revoked"]
    assert queue(redis) == [b"new"]


def test_a_purge_is_not_undone(server, redis, short_steps):
    fill(redis, [b"revoked", *(b"live %d" % n for n in range(40))])

    def purge():
        if redis.exists("sweeps.one.copy"):
            redis.delete("queue")

    assert sweep(server, purge) == []
    assert redis.keys() == []


def test_a_queue_keeps_its_time_to_live(server, redis):
    fill(redis, [b"live", b"revoked"])
    redis.expire("queue", 1000)
    assert sweep(server) == [b"revoked"]
    assert 0 < redis.ttl("queue") <= 1000


def test_with_none_revoked_nothing_is_copied(server, redis):
    fill(redis, [b"live %d" % n for n in range(2000)])
    redis.config_resetstat()
    assert sweep(server) == []
    assert not {"cmdstat_rpush", "cmdstat_rename"} & redis.info("commandstats").keys()


@pytest.mark.parametrize(("size", "length"), [(1000, 5000), (100_000, 300)])
def test_no_step_handles_more_than_a_few_hundred_kilobytes(server, redis, size, length):
    fill(redis, [(b"live %d" if n % 9 else b"revoked %d").ljust(size) % n for n in range(length)])
    totals = []
    sweep(server, lambda: totals.append(redis.info("stats")["total_net_output_bytes"]))
    moved = [after - before for before, after in pairwise(totals)]
    assert max(moved) < max(3 * lists.MAX_BYTES, (lists.FIRST_COUNT + 2) * size)
    assert sum(moved) < 3 * size * length


def test_a_copy_never_fills_redis(server, redis):
    entries = [b"revoked", *(b"live %d".ljust(1000) % n for n in range(6000))]
    fill(redis, entries)
    with server.client() as other:
        redis.connection_pool.disconnect()  # Its buffers count as used memory.
        other.config_set("maxmemory", other.info("memory")["used_memory"] + 5 * 2**20)
    try:
        with pytest.raises(Abandoned, match="too little free memory"):
            sweep(server)
    finally:
        redis.config_set("maxmemory", 0)
    assert queue(redis) == entries


def test_a_copy_stays_small_if_redis_will_not_say_how_full_it_is(server, redis):
    entries = [b"revoked", *(b"live %d".ljust(1000) % n for n in range(2000))]
    redis.execute_command("ACL SETUSER default -info")
    try:
        fill(redis, entries[:100])
        assert sweep(server) == [b"revoked"]
        redis.delete("queue")
        fill(redis, entries)
        with pytest.raises(Abandoned, match="too little free memory"):
            sweep(server)
    finally:
        redis.execute_command("ACL SETUSER default +info")
    assert queue(redis) == entries
