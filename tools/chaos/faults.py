"""The faults. Each is a context: it begins on entry, and is mended on exit."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tools.chaos.cluster import Cluster, Node

#: Every so many faults, one outlasts the plugin's leases.
LONG_EVERY, LONG_SECONDS = 50, 18
OVERLAP_CHANCE = 0.2


class Fault(NamedTuple):
    name: str
    #: Two faults of one target do not overlap.
    target: object
    context: Callable[[], AbstractContextManager[None]]
    lasts: bool = False


class Incident(NamedTuple):
    faults: list[Fault]
    seconds: float


def plan(cluster: Cluster) -> list[Incident]:
    """The seed decides it. The faults are dealt from a deck, so a short run has most kinds."""
    chance = random.Random(cluster.options.seed)
    incidents: list[Incident] = []
    deck: list[Fault] = []
    for number in range(1, cluster.options.faults + 1):
        deck = deck or chance.sample(new := _deck(cluster, chance), len(new))
        fault = deck.pop()
        seconds = chance.uniform(0.3, 2.5) if fault.lasts else 0
        if number % LONG_EVERY == 0:
            part = chance.choice(["database", "broker"])
            fault, seconds = _stall(cluster, part, "stall for long"), LONG_SECONDS
        last = incidents[-1] if incidents else None
        if last and _may_overlap(last, fault) and chance.random() < OVERLAP_CHANCE:
            incidents[-1] = Incident([*last.faults, fault], max(last.seconds, seconds))
        else:
            incidents.append(Incident([fault], seconds))
    return incidents


def stop_warmly(worker: Node) -> None:
    with suppress(AssertionError):  # It is killed if it takes too long, as a deploy would do.
        worker.process.stop(timeout=10)


def _may_overlap(incident: Incident, fault: Fault) -> bool:
    return all(other.lasts and other.target is not fault.target for other in incident.faults)


def _deck(cluster: Cluster, chance: random.Random) -> list[Fault]:
    deck = []
    for name, nodes, count, context in [
        ("kill -9 producer", cluster.producers, 4, _killed),
        ("kill -9 worker", cluster.workers, 2, _killed),
        ("kill -9 relay", cluster.relays, 2, _killed),
        ("restart worker", cluster.workers, 1, _restarted),
        ("deploy", cluster.workers, 2, partial(_restarted, other_release=True)),
    ]:
        for node in chance.choices(nodes, k=count) if nodes else ():
            deck.append(Fault(name, node, partial(context, node)))
    for part in ("database", "broker"):
        server, proxy = getattr(cluster, part), getattr(cluster, f"{part}_proxy")
        deck += [
            Fault(f"restart {part}", server, partial(_between, server.stop, server.start), True),
            Fault(f"kill -9 {part}", server, partial(_between, server.kill, server.start), True),
            Fault(f"refuse {part}", server, partial(_between, proxy.refuse, proxy.restore), True),
            *[Fault(f"cut {part}", server, partial(_between, proxy.cut, proxy.restore))] * 2,
            _stall(cluster, part, "stall"),
        ]
    return deck


def _stall(cluster: Cluster, part: str, name: str) -> Fault:
    proxy = getattr(cluster, f"{part}_proxy")
    context = partial(_between, proxy.stall, proxy.restore)
    return Fault(f"{name} {part}", getattr(cluster, part), context, True)


@contextmanager
def _between(begin: Callable[[], None], mend: Callable[[], None]) -> Iterator[None]:
    begin()
    yield
    mend()


def _killed(node: Node) -> AbstractContextManager[None]:
    return _between(node.kill, node.start)


@contextmanager
def _restarted(worker: Node, other_release: bool = False) -> Iterator[None]:
    stop_warmly(worker)
    yield
    if other_release:
        worker.release = "old" if worker.release == "new" else "new"
    worker.start()
