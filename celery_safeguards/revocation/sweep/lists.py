"""Taking entries out of a Redis list that producers and workers are using.

Redis cannot remove from deep inside a list quickly. So the survivors are copied in short steps,
newest first, and the last step puts the copy in the list's place. Until then the list is only
read: a sweep that stalls or dies has harmed nothing. The old list becomes a `Pile`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import sleep
from typing import Any

from redis import ResponseError

from celery_safeguards.revocation.sweep.lease import Lease, Lost
from celery_safeguards.revocation.sweep.piles import Pile
from celery_safeguards.revocation.sweep.steps import FIRST_COUNT, next_count

ATTEMPTS = 5
TRIES_TO_SWAP = 200
ASK_FOR_LOCK_EVERY = 0.05
#: Bytes, for a Redis that does not let us ask how much memory it has.
ROOM_IF_UNKNOWN = 2**20

# kombu marks what it puts back, so an entry without this has never left its place.
_RESTORED = b'"redelivered": true'

# Both ends move. `anchor`, the newest entry that was seen, shows how many have arrived since.
# `proof`, the oldest ones, shows that no worker has taken any of those seen. Returns {} if not so.
_FIND_PLACE = """
local owner, list, copy, mask, swept, facts = unpack(KEYS, 2, 7)
if redis.call('GET', owner) ~= ARGV[1] then return false end
redis.call('PEXPIRE', owner, ARGV[2])
local anchor, seen, copied, count = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local verdicts, proofs = ARGV[7], tonumber(ARGV[8])
local given = 9 + proofs
-- The client may send a step twice, and Redis may evict a key.
local arrivals = redis.call('HGET', facts, 'arrivals')
if not arrivals or arrivals + redis.call('STRLEN', mask) + #verdicts ~= seen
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
    local entries = redis.call('LRANGE', list, first - proofs, first + wanted - 1)
    for i = 1, proofs do
        if entries[i] ~= ARGV[8 + i] then return nil end
    end
    return {unpack(entries, proofs + 1)}
end

local most_arrivals = 500
local function copy_arrivals()
    local taken = math.min(arrived, most_arrivals)
    if taken > 0 then
        local entries = redis.call('LRANGE', list, arrived - taken, arrived - 1)
        for i = taken, 1, -1 do redis.call('LPUSH', copy, entries[i]) end
        redis.call('HINCRBY', facts, 'arrivals', taken)
        anchor = entries[1]
    end
    return taken
end
"""

# Given the survivors of the last step. Near the workers' end it reads all that is left.
_STEP = f"""{_FIND_PLACE}
local is_last = left <= 2 * count
local entries = read(is_last and left or count)
if not entries then return {{}} end
if ARGV[given] then redis.call('RPUSH', copy, unpack(ARGV, given)) end
redis.call('APPEND', mask, verdicts)
local taken = copy_arrivals()
return {{is_last and 1 or 0, taken, anchor, entries}}
"""

# Given the victims among the oldest entries: by content, since workers take and restore those.
_SWAP = f"""{_FIND_PLACE}
if arrived > most_arrivals or left > 2 * count + 100 then return {{0}} end
local entries = read(left)
if not entries then return {{}} end
if first + left == 0 then return {{1}} end
local is_victim, marks = {{}}, {{}}
for i = given, #ARGV do is_victim[ARGV[i]] = true end
for i, entry in ipairs(entries) do
    marks[i] = is_victim[entry] and '1' or '0'
    if not is_victim[entry] then redis.call('RPUSH', copy, entry) end
end
redis.call('APPEND', mask, table.concat(marks))
copy_arrivals()
local lifetime, has_survivors = redis.call('PTTL', list), redis.call('EXISTS', copy) == 1
if lifetime > 0 then redis.call('PEXPIRE', copy, lifetime) end
redis.call('RENAME', list, swept)
if has_survivors then redis.call('RENAME', copy, list) end
if lifetime > 0 then redis.call('PERSIST', swept) end
return {{1}}
"""


class Abandoned(Exception):
    """The list stays as it is."""


class _Moved(Exception):
    """Workers overtook the copy, or the list was purged."""


class ListSweep:
    def __init__(self, client: Any, key: str, lock: str, is_victim: Callable[[bytes], bool]):
        self._client, self._key, self._lock_key, self._is_victim = client, key, lock, is_victim

    def into(self, pile: Pile) -> None:
        """Leave the list without its victims, and the pile with them."""
        for _ in range(ATTEMPTS):
            lock = Lease(self._client, self._lock_key, pile.lease.token)
            while not lock.take():
                sleep(ASK_FOR_LOCK_EVERY)
            try:
                with suppress(_Moved, Lost):
                    if self._may_have_victims(lock):
                        pile.begin()
                        _Copy(lock, self._key, pile, self._is_victim).make(self._room())
                    return
            finally:
                lock.release()
            if pile.is_made():
                return  # The client sent the swap again, having lost its answer.
        raise Abandoned("it changed too quickly to be copied")

    def _may_have_victims(self, lock: Lease) -> bool:
        # Arrivals push entries back, so some are read twice and none is missed.
        first, count, limit = 0, FIRST_COUNT, 2 * self._client.llen(self._key)
        script = "return redis.call('LRANGE', KEYS[2], ARGV[3], ARGV[4])"
        while entries := lock.run(script, [self._key], [first, first + count - 1]):
            if first > limit or any(map(self._is_victim, entries)):
                return True
            first, count = first + len(entries), next_count(entries)
        return False

    def _room(self) -> float:
        """The bytes that a copy may take. A full Redis evicts keys, or refuses producers."""
        with suppress(ResponseError, KeyError):
            memory = self._client.info("memory")
            if limit := memory["maxmemory"] or memory["total_system_memory"]:
                return float(max(limit - memory["used_memory"], 0) / 2)
        return ROOM_IF_UNKNOWN


class _Copy:
    def __init__(self, lock: Lease, key: str, pile: Pile, is_victim: Callable[[bytes], bool]):
        self._lock, self._is_victim = lock, is_victim
        self._keys = [pile.lease.key, key, pile.copy, pile.mask, pile.swept, pile.facts]
        self._anchor = b""
        self._proof: Sequence[bytes] = ()
        self._seen = self._copied = 0
        self._count = FIRST_COUNT

    def make(self, room: float) -> None:
        survivors: list[bytes] = []
        verdicts, tries = "", 0
        while tries < TRIES_TO_SWAP:
            is_last, arrivals, self._anchor, entries = self._run(_STEP, verdicts, survivors)
            self._seen += arrivals
            self._copied += arrivals + len(survivors)
            judged = [(entry, self._is_victim(entry)) for entry in entries]
            survivors = [entry for entry, is_victim in judged if not is_victim]
            if (room := room - sum(map(len, survivors))) < 0:
                raise Abandoned("Redis has too little free memory for a copy of the rest")
            if is_last:
                victims = [entry for entry, is_victim in judged if is_victim]
                if self._run(_SWAP, "", victims) == [1]:
                    return
                survivors, verdicts, tries = [], "", tries + 1
            else:
                verdicts = "".join(["01"[is_victim] for _, is_victim in judged])
                self._pass(entries)
        raise _Moved

    def _pass(self, entries: Sequence[bytes]) -> None:
        if not self._seen:
            self._anchor = entries[0]
        self._seen += len(entries)
        self._count = next_count(entries)
        unmoved = (at for at in reversed(range(len(entries))) if _RESTORED not in entries[at])
        self._proof = entries[next(unmoved, 0) :]

    def _run(self, script: str, verdicts: str, given: Sequence[bytes]) -> Any:
        place = [self._anchor, self._seen, self._copied, self._count]
        args = [*place, verdicts, len(self._proof), *self._proof, *given]
        if not (result := self._lock.run(script, self._keys, args)):
            raise _Moved
        return result
