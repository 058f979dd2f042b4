"""A swept list, kept in Redis until each of its victims has been ended.

`mask` has a 1 for each victim and a 0 for each survivor, after the entries that arrived during
the copy. The list shrinks from its old end as victims are ended, so anyone can carry on.
"""

from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from celery_safeguards.revocation.sweep.lease import Lease
from celery_safeguards.revocation.sweep.steps import FIRST_COUNT, next_count

_NEXT = """
local swept, mask, facts = unpack(KEYS, 2, 4)
local arrivals = tonumber(redis.call('HGET', facts, 'arrivals'))
local length = redis.call('LLEN', swept)
if not arrivals or length <= arrivals then return {} end
local first = math.max(length - ARGV[3], arrivals)
local marks = redis.call('GETRANGE', mask, first - arrivals, length - 1 - arrivals)
return {first, marks, redis.call('LRANGE', swept, first, -1)}
"""

_DROP = """
if KEYS[3] then redis.call('LPUSH', KEYS[3], redis.call('LINDEX', KEYS[2], ARGV[3])) end
redis.call('LTRIM', KEYS[2], 0, ARGV[3] - 1)
if ARGV[3] == '0' then redis.call('UNLINK', KEYS[2]) end
return 1
"""

_BEGIN = """
redis.call('UNLINK', unpack(KEYS, 3))
redis.call('SADD', KEYS[2], ARGV[3])
return redis.call('HSET', KEYS[3], 'arrivals', 0, unpack(ARGV, 4))
"""

_REMOVE = """
redis.call('UNLINK', unpack(KEYS, 3))
redis.call('SREM', KEYS[2], ARGV[3])
return redis.call('DEL', KEYS[1])
"""


class Pile:
    """`register` is the set of a namespace's piles. `notes` is for whoever has to finish it."""

    def __init__(self, client: Any, register: str, name: str, notes: Mapping[str, Any]) -> None:
        self._client, self._register, self._name, self.notes = client, register, name, notes
        self.lease = Lease(client, f"{register}.{name}.owner", uuid4().hex)
        self.facts, self.copy, self.mask, self.swept = (
            f"{register}.{name}.{part}" for part in ("facts", "copy", "mask", "swept")
        )
        self._count = FIRST_COUNT

    def begin(self) -> None:
        """Start afresh. From here on, a worker cleans up if this process dies."""
        self.lease.take()
        notes = [part for note in self.notes.items() for part in note]
        keys = [self._register, self.facts, self.copy, self.mask]
        self.lease.run(_BEGIN, keys, [self._name, *notes])

    def adopt(self) -> bool:
        """Take over, unless its owner is alive."""
        if not self.lease.take():
            return False
        facts = self._client.hgetall(self.facts)
        self.notes = {name.decode(): value.decode() for name, value in facts.items()}
        return True

    def is_made(self) -> bool:
        return bool(self._client.exists(self.swept))

    def next_victims(self) -> list[tuple[int, bytes]]:
        """The oldest victims that remain, each with its index. Empty when none does."""
        keys = [self.swept, self.mask, self.facts]
        while found := self.lease.run(_NEXT, keys, [self._count]):
            first, marks, entries = found
            self._count = next_count(entries)
            victims = [(first + at, entries[at]) for at, mark in enumerate(marks) if mark & 1]
            if victims:
                return victims[::-1]
            self.drop_from(first)
        return []

    def drop_from(self, index: int) -> None:
        self.lease.run(_DROP, [self.swept], [index])

    def put_back(self, index: int) -> None:
        self.lease.run(_DROP, [self.swept, self.notes["list"]], [index])

    def remove(self) -> None:
        keys = [self._register, self.facts, self.copy, self.mask, self.swept]
        self.lease.run(_REMOVE, keys, [self._name])
