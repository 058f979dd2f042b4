"""The faults. Each is a context: it begins on entry, and is mended on exit."""

import json
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import psutil

from tests.support.proxy import Proxy
from tools.chaos.brokers import ChaosRedis
from tools.chaos.cluster import POOLS, Cluster, Node
from tools.chaos.timeline import Effect

#: Every so many faults, the next stall or freeze outlasts the plugin's leases.
LONG_EVERY, LONG_SECONDS = 40, 18
OVERLAP_CHANCE = 0.2
#: Seconds for which a kill waits for a task to be in its body.
AIM_FOR = 3
STOP_WITHIN = 10
SWITCHOVER = "switch over database"


class NoSuchFault(Exception):
    pass


class Fault(NamedTuple):
    name: str
    #: A node, "database" or "broker". Two faults of one target do not overlap.
    target: Node | str
    context: Callable[[], AbstractContextManager[None]]
    effects: tuple[Effect, ...] = ()
    lasts: bool = False


class Incident(NamedTuple):
    faults: list[Fault]
    seconds: float


def plan(cluster: Cluster) -> list[Incident]:
    """The seed decides it. The faults are dealt from a deck, so a short run has most kinds."""
    chance = random.Random(cluster.options.seed)
    incidents: list[Incident] = []
    deck: list[Fault] = []
    is_long_due = False
    for number in range(1, cluster.options.faults + 1):
        deck = deck or chance.sample(new := _deck(cluster, chance), len(new))
        fault = deck.pop()
        seconds = chance.uniform(0.3, 2.5) if fault.lasts else 0
        is_long_due |= number % LONG_EVERY == 0
        if is_long_due and fault.name.startswith(("stall", "freeze")):
            fault = fault._replace(name=f"{fault.name} for long")
            seconds, is_long_due = LONG_SECONDS, False
        last = incidents[-1] if incidents else None
        if last and _may_overlap(last, fault) and chance.random() < OVERLAP_CHANCE:
            incidents[-1] = Incident([*last.faults, fault], max(last.seconds, seconds))
        else:
            incidents.append(Incident([fault], seconds))
    return incidents


def stop_warmly(worker: Node) -> None:
    """It is killed if it takes too long, as in a deploy. Its log then says what it waited for."""
    process = worker.process
    for number, seconds in ((signal.SIGTERM, STOP_WITHIN), (signal.SIGABRT, 1)):
        process.send_signal(number)
        with suppress(AssertionError):
            process.wait(seconds)
    worker.kill()


def _may_overlap(incident: Incident, fault: Fault) -> bool:
    return all(other.lasts and other.target != fault.target for other in incident.faults)


def _deck(cluster: Cluster, chance: random.Random) -> list[Fault]:
    deck = [*_of_processes(cluster, chance), *_of_servers(cluster)]
    names = sorted({fault.name for fault in deck})
    for part in (only := cluster.options.only):
        if not any(part in name for name in names):
            raise NoSuchFault(f"No fault of this run matches {part!r}. It has: {', '.join(names)}.")
    return [fault for fault in deck if not only or any(part in fault.name for part in only)]


def _of_processes(cluster: Cluster, chance: random.Random) -> Iterator[Fault]:
    workers, drops = cluster.workers, (Effect.DROPS_MESSAGES,)
    forking = [each for each, (pool, _) in zip(workers, POOLS, strict=True) if pool == "prefork"]
    for name, nodes, count, context, effects in [
        ("kill -9 producer", cluster.producers, 3, _killed, ()),
        ("kill -9 worker", workers, 2, _killed, drops),
        ("kill -9 worker mid-task", workers, 2, partial(_killed_mid_task, cluster), drops),
        ("kill -9 pool process", forking, 3, partial(_pool_process_killed, cluster), drops),
        ("kill -9 foreign worker", cluster.foreign_workers, 1, _killed, drops),
        ("kill -9 relay", cluster.relays, 1, _killed, ()),
        ("freeze worker", workers, 2, _frozen, (Effect.FREEZES,)),
        ("restart worker", workers, 1, _restarted, drops),
        # One worker alone, so that some other always has every task.
        ("deploy", workers[:1], 1, partial(_restarted, other_release=True), drops),
    ]:
        for node in chance.choices(nodes, k=count) if nodes else ():
            yield Fault(name, node, partial(context, node), effects, lasts=context is _frozen)


def _of_servers(cluster: Cluster) -> Iterator[Fault]:
    def between(part: str, begin: str, mend: str | None) -> AbstractContextManager[None]:
        server = getattr(cluster, part)  # Only now, since a failover replaces it.
        return _between(getattr(server, begin), getattr(server, mend) if mend else lambda: None)

    away, drops = (Effect.DATABASE_AWAY,), (Effect.DROPS_MESSAGES,)
    restarts = (*away, Effect.DATABASE_RESTARTS)
    is_postgres, is_redis = (
        cluster.options.database == "postgres",
        cluster.options.broker == "redis",
    )
    # MySQL writes every commit before it answers.
    crashes = (*restarts, Effect.DATABASE_CRASHES) if is_postgres else restarts
    for part, when_cut, when_stopped, when_killed in [
        ("database", away, restarts, crashes),
        ("broker", *[(*drops, Effect.BROKER_AWAY)] * 3),
    ]:
        proxy = f"{part}_proxy"
        for verb, how, effects in [
            ("restart", (part, "stop", "start"), when_stopped),
            ("kill -9", (part, "kill", "start"), when_killed),
            ("refuse", (proxy, "refuse", "restore"), when_cut),
            ("stall", (proxy, "stall", "restore"), when_cut),
            *[("cut", (proxy, "cut", None), when_cut)] * 2,
        ]:
            yield Fault(f"{verb} {part}", part, partial(between, *how), effects, verb != "cut")
    if is_postgres:
        switch = partial(_between, cluster.switch_database, lambda: None)
        yield Fault(SWITCHOVER, "database", switch, restarts)
    if is_redis:
        yield Fault(
            "empty Redis by a flush", "broker", partial(between, "broker", "flush", None), drops
        )
        wipe = partial(between, "broker", "kill_and_wipe", "start")
        effects = (*drops, Effect.BROKER_AWAY)
        yield Fault("empty Redis by a restart", "broker", wipe, effects, True)
        yield Fault(
            "fail over to stale Redis", "broker", partial(_failover, cluster), effects, True
        )


@contextmanager
def _between(begin: Callable[[], None], mend: Callable[[], None]) -> Iterator[None]:
    begin()
    yield
    mend()


@contextmanager
def _failover(cluster: Cluster) -> Iterator[None]:
    """The replica lacks what is sent while this lasts, and still has what is consumed."""
    replica = cluster.cleanup.enter_context(ChaosRedis())
    with closing(Proxy(cluster.broker.port)) as link:
        replica.follow(link.port)
        link.refuse()
        yield
        cluster.broker.close()
        replica.promote()
    cluster.broker, cluster.broker_proxy.target_port = replica, replica.port


def _killed(node: Node) -> AbstractContextManager[None]:
    return _between(node.kill, node.start)


def _killed_mid_task(cluster: Cluster, worker: Node) -> AbstractContextManager[None]:
    _wait_for_slow_task(cluster, worker)
    return _killed(worker)


@contextmanager
def _pool_process_killed(cluster: Cluster, worker: Node) -> Iterator[None]:
    busy = _wait_for_slow_task(cluster, worker)
    with suppress(psutil.NoSuchProcess):
        pool = psutil.Process(worker.process.pid).children()
        for process in [each for each in pool if each.pid == busy] or pool[:1]:
            worker.note_gone(process.pid)
            process.kill()
    yield


def _wait_for_slow_task(cluster: Cluster, worker: Node) -> int | None:
    """The id of the process that has just begun one."""
    deadline = time.monotonic() + AIM_FOR
    with cluster.ledger.path.open("rb") as ledger:
        ledger.seek(0, os.SEEK_END)
        while time.monotonic() < deadline:
            for line in ledger.readlines():
                with suppress(ValueError):  # A part of a line.
                    if (
                        b'"lingering"' in line
                        and (entry := json.loads(line))["life"] == worker.life
                    ):
                        return entry["pid"]
            time.sleep(0.01)
    return None


def _frozen(worker: Node) -> AbstractContextManager[None]:
    def send(number: int) -> None:
        if worker.process.running:
            os.killpg(worker.process.pid, number)

    return _between(partial(send, signal.SIGSTOP), partial(send, signal.SIGCONT))


@contextmanager
def _restarted(worker: Node, other_release: bool = False) -> Iterator[None]:
    stop_warmly(worker)
    yield
    if other_release:
        was_new = worker.variables["CHAOS_RELEASE"] == "new"
        worker.variables["CHAOS_RELEASE"] = "old" if was_new else "new"
    worker.start()
