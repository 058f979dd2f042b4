"""Loopback ports that stay ours while the server behind them is down."""

import random
import socket

HOST = "127.0.0.1"

# Below the ephemeral range, or an outgoing connection could take a stopped server's port.
CANDIDATES = range(16000, 32000)


class Port:
    """A free TCP port. Holding the UDP port of the same number keeps other test runs off it."""

    def __init__(self) -> None:
        for number in random.SystemRandom().sample(CANDIDATES, 100):
            claim = socket.socket(type=socket.SOCK_DGRAM)
            try:
                claim.bind((HOST, number))
                with socket.socket() as probe:
                    probe.bind((HOST, number))
            except OSError:
                claim.close()
            else:
                self.number, self._claim = number, claim
                return
        raise OSError("Found no free loopback port")

    def release(self) -> None:
        self._claim.close()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
