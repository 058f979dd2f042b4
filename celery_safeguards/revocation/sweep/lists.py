"""Taking entries out of a Redis list that producers and workers are using.

Redis cannot remove from deep inside a list quickly. So `ListFilter` copies the live entries in
short steps, newest first, and its last step puts the copy in the list's place. Until then the list
is only read: a sweep that stalls or dies has harmed nothing. The list that was swapped out stays in
Redis, as an `OldList`, until each revoked entry in it has been ended.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import sleep
from typing import Any
from uuid import uuid4

from kombu.utils.encoding import bytes_to_str
from redis import Redis, RedisError, ResponseError

from celery_safeguards.compat.redis import RESTORED_MARK
from celery_safeguards.revocation.sweep.broker import Busy

LEASE_SECONDS = 15
MAX_COPIES = 5
MAX_SWAP_ATTEMPTS = 200
ASK_FOR_LOCK_EVERY = 0.05
#: Seconds with no step after which a lock's holder may have died.
SILENT_AFTER = 1
#: Bytes, for a Redis that does not let us ask how much memory it has.
ROOM_IF_UNKNOWN = 2**20
# What one step may handle, so that it holds Redis for about a millisecond.
FIRST_COUNT = 16
MAX_ENTRIES = 250
MAX_BYTES = 2**18


def _next_count(entries: Sequence[bytes]) -> int:
    """Going by the last step, since Redis cannot tell an entry's size without reading it."""
    fitting = MAX_BYTES * len(entries) // (sum(map(len, entries)) + 1)
    return max(min(fitting, 2 * len(entries), MAX_ENTRIES), 1)


class Abandoned(Exception):
    """The list stays as it is."""


class LeaseLost(Exception):
    """The lease ran out, and another process may have taken over."""


class _Overtaken(Exception):
    """Workers overtook the copy, or the list was purged."""


_RENEW_OR_STOP = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return false end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""


class Lease:
    """A key that says which process is at work, and expires if it dies."""

    def __init__(self, client: Redis, key: str, token: str) -> None:
        self._client, self.key, self.token = client, key, token

    def take(self) -> bool:
        self._client.set(self.key, self.token, nx=True, px=int(LEASE_SECONDS * 1000))
        with suppress(LeaseLost):
            return bool(self.run("return 1"))
        return False

    def is_silent(self) -> bool:
        return 0 < self._client.pttl(self.key) < (LEASE_SECONDS - SILENT_AFTER) * 1000

    def run(
        self, script: str, keys: Sequence[str] = (), args: Sequence[bytes | str | int] = ()
    ) -> Any:
        """Renew the lease and run Lua, as one step. KEYS[1] and ARGV[1..2] are the lease's."""
        renewing = self._client.register_script(_RENEW_OR_STOP + script)
        result = renewing([self.key, *keys], [self.token, int(LEASE_SECONDS * 1000), *args])
        if result is None:
            raise LeaseLost
        return result

    def release(self) -> None:
        with suppress(LeaseLost, RedisError):
            self.run("return redis.call('DEL', KEYS[1])")


_NEXT = """
local swept, mask, facts = unpack(KEYS, 2, 4)
local arrivals = tonumber(redis.call('HGET', facts, 'arrivals'))
local length = redis.call('LLEN', swept)
if not arrivals or length <= arrivals then return {} end
local first = math.max(length - ARGV[3], arrivals)
local bits = redis.call('GETRANGE', mask, first - arrivals, length - 1 - arrivals)
return {first, bits, redis.call('LRANGE', swept, first, -1)}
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

_DELETE = """
redis.call('UNLINK', unpack(KEYS, 3))
redis.call('SREM', KEYS[2], ARGV[3])
return redis.call('DEL', KEYS[1])
"""


class OldList:
    """All that one sweep of one list keeps in Redis, so that any process can finish it.

    - `copy` has the live entries, until the swap. `swept` is the old list, after the swap.
    - `mask` has a 1 for each revoked entry and a 0 for each live one. It leaves out the entries
      that arrived during the copy.
    - `facts` has the count of those arrivals, and the `details` that ending an entry needs.
    - `registry` is the set of the names of a namespace's unfinished sweeps.

    `swept` shrinks from its old end as entries are ended, so its length is the progress.
    """

    def __init__(self, client: Redis, registry: str, name: str, details: Mapping[str, str]) -> None:
        self._client, self._registry, self._name, self.details = client, registry, name, details
        self.lease = Lease(client, f"{registry}.{name}.owner", uuid4().hex)
        self.facts, self.copy, self.mask, self.swept = (
            f"{registry}.{name}.{part}" for part in ("facts", "copy", "mask", "swept")
        )
        self._count = FIRST_COUNT

    def begin(self) -> None:
        """Start afresh. From here on, a worker cleans up if this process dies."""
        self.lease.take()
        details = [part for item in self.details.items() for part in item]
        keys = [self._registry, self.facts, self.copy, self.mask]
        self.lease.run(_BEGIN, keys, [self._name, *details])

    def take_over(self) -> bool:
        """False while its owner is alive."""
        if not self.lease.take():
            return False
        facts = self._client.hgetall(self.facts)
        self.details = {bytes_to_str(name): bytes_to_str(value) for name, value in facts.items()}
        return True

    def is_swapped_out(self) -> bool:
        return bool(self._client.exists(self.swept))

    def next_revoked(self) -> list[tuple[int, bytes]]:
        """The oldest revoked entries that remain, each with its index. Empty when none does."""
        keys = [self.swept, self.mask, self.facts]
        while found := self.lease.run(_NEXT, keys, [self._count]):
            first, bits, entries = found
            self._count = _next_count(entries)
            if revoked := [(first + at, entries[at]) for at, bit in enumerate(bits) if bit & 1]:
                return revoked[::-1]
            self.drop_from(first)
        return []

    def drop_from(self, index: int) -> None:
        """Drop this entry and all older ones."""
        self.lease.run(_DROP, [self.swept], [index])

    def put_back(self, index: int) -> None:
        """`drop_from`, but this entry goes to the back of its queue."""
        self.lease.run(_DROP, [self.swept, self.details["list"]], [index])

    def delete(self) -> None:
        keys = [self._registry, self.facts, self.copy, self.mask, self.swept]
        self.lease.run(_DELETE, keys, [self._name])


class ListFilter:
    """Only one works on a list at a time: `lock` is the key that they wait for."""

    def __init__(
        self, client: Redis, key: str, lock: str, is_revoked: Callable[[bytes], bool]
    ) -> None:
        self._client, self._key, self._lock_key, self._is_revoked = client, key, lock, is_revoked

    def run(self, old: OldList, is_patient: bool = True) -> None:
        """Leave the list without its revoked entries, and `old` with them."""
        for _ in range(MAX_COPIES):
            lock = Lease(self._client, self._lock_key, old.lease.token)
            while not lock.take():
                if not is_patient and lock.is_silent():
                    raise Busy("another sweep has stopped, and still has a queue's lock")
                sleep(ASK_FOR_LOCK_EVERY)
            try:
                with suppress(_Overtaken, LeaseLost):
                    if self._may_have_revoked(lock):
                        old.begin()
                        _Copy(lock, self._key, old, self._is_revoked).make_and_swap(self._room())
                    return
            finally:
                lock.release()
            if old.is_swapped_out():
                return  # The client sent the swap again, having lost its answer.
        raise Abandoned("it changed too quickly to be copied")

    def _may_have_revoked(self, lock: Lease) -> bool:
        # Arrivals push entries back, so some are read twice and none is missed.
        first, count, limit = 0, FIRST_COUNT, 2 * self._client.llen(self._key)
        script = "return redis.call('LRANGE', KEYS[2], ARGV[3], ARGV[4])"
        while entries := lock.run(script, [self._key], [first, first + count - 1]):
            if first > limit or any(map(self._is_revoked, entries)):
                return True
            first, count = first + len(entries), _next_count(entries)
        return False

    def _room(self) -> float:
        """The bytes that a copy may take. A full Redis evicts keys, or refuses producers."""
        with suppress(ResponseError, KeyError):
            memory = self._client.info("memory")
            if limit := memory["maxmemory"] or memory["total_system_memory"]:
                return float(max(limit - memory["used_memory"], 0) / 2)
        return ROOM_IF_UNKNOWN


# The start of both scripts below: it finds where the copy has got to, in a list whose ends move.
# `anchor`, the newest entry seen, shows how many have arrived since. `tail`, the oldest entries
# seen, shows that no worker has taken any of those seen. Either script returns {} if one has.
_FIND_POSITION = """
local owner, list, copy, mask, swept, facts = unpack(KEYS, 2, 7)
if redis.call('GET', owner) ~= ARGV[1] then return false end
redis.call('PEXPIRE', owner, ARGV[2])
local anchor, seen, copied, count = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local bits, tail = ARGV[7], tonumber(ARGV[8])
local given = 9 + tail
-- The client may send a step twice, and Redis may evict a key.
local arrivals = redis.call('HGET', facts, 'arrivals')
if not arrivals or arrivals + redis.call('STRLEN', mask) + #bits ~= seen
    or redis.call('LLEN', copy) ~= copied or redis.call('EXISTS', swept) == 1 then return {} end

local arrived = 0
if seen > 0 then
    arrived = redis.call('LPOS', list, anchor, 'MAXLEN', 20000)
    if not arrived then return {} end
end
local first = arrived + seen
local left = redis.call('LLEN', list) - first
if left < 0 then return {} end

local function read(wanted)
    local entries = redis.call('LRANGE', list, first - tail, first + wanted - 1)
    for i = 1, tail do
        if entries[i] ~= ARGV[8 + i] then return nil end
    end
    return {unpack(entries, tail + 1)}
end

local max_arrivals = 500
local function copy_arrivals()
    local taken = math.min(arrived, max_arrivals)
    if taken > 0 then
        local entries = redis.call('LRANGE', list, arrived - taken, arrived - 1)
        for i = taken, 1, -1 do redis.call('LPUSH', copy, entries[i]) end
        redis.call('HINCRBY', facts, 'arrivals', taken)
        anchor = entries[1]
    end
    return taken
end
"""

# Add the live entries of the last step to the copy, and read the next. Near the end, read all.
_STEP = f"""{_FIND_POSITION}
local is_last = left <= 2 * count
local entries = read(is_last and left or count)
if not entries then return {{}} end
if ARGV[given] then redis.call('RPUSH', copy, unpack(ARGV, given)) end
redis.call('APPEND', mask, bits)
local taken = copy_arrivals()
return {{is_last and 1 or 0, taken, anchor, entries}}
"""

# Copy the oldest entries and swap. The revoked ones among them are given by content and not by
# index, since workers keep taking and restoring entries at this end.
_SWAP = f"""{_FIND_POSITION}
if arrived > max_arrivals or left > 2 * count + 100 then return {{0}} end
local entries = read(left)
if not entries then return {{}} end
if first + left == 0 then return {{1}} end
local is_revoked, flags = {{}}, {{}}
for i = given, #ARGV do is_revoked[ARGV[i]] = true end
for i, entry in ipairs(entries) do
    flags[i] = is_revoked[entry] and '1' or '0'
    if not is_revoked[entry] then redis.call('RPUSH', copy, entry) end
end
redis.call('APPEND', mask, table.concat(flags))
copy_arrivals()
local lifetime, has_live = redis.call('PTTL', list), redis.call('EXISTS', copy) == 1
if lifetime > 0 then redis.call('PEXPIRE', copy, lifetime) end
redis.call('RENAME', list, swept)
if has_live then redis.call('RENAME', copy, list) end
if lifetime > 0 then redis.call('PERSIST', swept) end
return {{1}}
"""


class _Copy:
    """One attempt to copy a list."""

    def __init__(
        self, lock: Lease, key: str, old: OldList, is_revoked: Callable[[bytes], bool]
    ) -> None:
        self._lock, self._is_revoked = lock, is_revoked
        self._keys = [old.lease.key, key, old.copy, old.mask, old.swept, old.facts]
        self._anchor = b""
        self._tail: Sequence[bytes] = ()
        self._seen = self._copied = 0
        self._count = FIRST_COUNT

    def make_and_swap(self, room: float) -> None:
        """Each step writes what the step before has read. A swap that comes too late is retried."""
        live: list[bytes] = []
        bits, swap_attempts = "", 0
        while swap_attempts < MAX_SWAP_ATTEMPTS:
            is_last, arrivals, self._anchor, entries = self._run(_STEP, bits, live)
            self._seen += arrivals
            self._copied += arrivals + len(live)
            flagged = [(entry, self._is_revoked(entry)) for entry in entries]
            live = [entry for entry, is_revoked in flagged if not is_revoked]
            if (room := room - sum(map(len, live))) < 0:
                raise Abandoned("Redis has too little free memory for a copy of the rest")
            if is_last:
                revoked = [entry for entry, is_revoked in flagged if is_revoked]
                if self._run(_SWAP, "", revoked) == [1]:
                    return
                live, bits, swap_attempts = [], "", swap_attempts + 1
            else:
                bits = "".join(["01"[is_revoked] for _, is_revoked in flagged])
                self._advance_past(entries)
        raise _Overtaken

    def _advance_past(self, entries: Sequence[bytes]) -> None:
        if not self._seen:
            self._anchor = entries[0]
        self._seen += len(entries)
        self._count = _next_count(entries)
        # A restored entry could have left its place and come back, so the tail has an unmoved one.
        unmoved = (at for at in reversed(range(len(entries))) if RESTORED_MARK not in entries[at])
        self._tail = entries[next(unmoved, 0) :]

    def _run(self, script: str, bits: str, given: Sequence[bytes]) -> Any:
        args: list[bytes | str | int] = [self._anchor, self._seen, self._copied, self._count]
        args += [bits, len(self._tail), *self._tail, *given]
        if not (result := self._lock.run(script, self._keys, args)):
            raise _Overtaken
        return result
