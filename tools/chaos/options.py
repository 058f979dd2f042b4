from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    seed: int = 1
    broker: str = "redis"
    #: "safeguards", "once" (every task of the app has once=True) or "stock".
    mode: str = "safeguards"
    database: str = "postgres"
    tasks: int = 100_000
    faults: int = 200
    #: If given, only the faults whose names contain one of these.
    only: tuple[str, ...] = ()
    #: Tasks a second, from all producers together.
    rate: int = 125
    #: If given, the load is this many rounds of stop and start, in place of `tasks` and `rate`.
    rounds: int = 0

    @property
    def has_plugin(self) -> bool:
        return self.mode != "stock"

    @property
    def is_mixed(self) -> bool:
        """Whether a stock worker and one of release 0.1 share a queue with ours."""
        return self.has_plugin and not self.rounds
