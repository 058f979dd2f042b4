from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    seed: int = 1
    broker: str = "redis"
    #: "safeguards", "once" (every task of the app has once=True) or "stock".
    mode: str = "safeguards"
    tasks: int = 100_000
    faults: int = 200
    #: Tasks a second, from all producers together.
    rate: int = 100
    #: If given, the load is this many rounds of stop and start, in place of `tasks` and `rate`.
    rounds: int = 0
