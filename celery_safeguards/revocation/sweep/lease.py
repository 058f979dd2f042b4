"""A Redis key that says who is at work, and expires if they die."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from redis import RedisError

SECONDS = 15

_IF_HELD = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return false end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""


class Lost(Exception):
    """The lease ran out, and another process may have taken over."""


class Lease:
    def __init__(self, client: Any, key: str, token: str) -> None:
        self._client, self.key, self.token = client, key, token

    def take(self) -> bool:
        self._client.set(self.key, self.token, nx=True, px=int(SECONDS * 1000))
        with suppress(Lost):
            return bool(self.run("return 1"))
        return False

    def run(self, script: str, keys: Sequence[str] = (), args: Sequence[Any] = ()) -> Any:
        """Renew the lease and run Lua, as one step. KEYS[1] and ARGV[1..2] are the lease's."""
        renewing = self._client.register_script(_IF_HELD + script)
        result = renewing([self.key, *keys], [self.token, int(SECONDS * 1000), *args])
        if result is None:
            raise Lost
        return result

    def release(self) -> None:
        with suppress(Lost, RedisError):
            self.run("return redis.call('DEL', KEYS[1])")
