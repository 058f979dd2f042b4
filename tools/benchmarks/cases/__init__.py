"""Every case, by name."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tools.benchmarks.cases import (
    costs,
    durable_queues,
    pausing,
    relaying,
    revoking,
    scripts,
    sending,
    steady,
    tracking,
    upkeep,
    working,
)
from tools.benchmarks.cases.relaying import OUR_RELAY
from tools.benchmarks.contenders import (
    CONTROL,
    FLOOR,
    JAIMINHO,
    OURS,
    OUTBOX,
    STOCK,
    TUNED_OUTBOX,
    Contender,
)
from tools.benchmarks.lab import Lab, Stack
from tools.benchmarks.report import Target


class Case(NamedTuple):
    description: str
    run: Callable[[Lab], None]


def case(description: str, run: Callable[..., None], **options: Any) -> Case:
    return Case(description, partial(run, **options))


def confirmed(contender: Contender, label: str = "") -> Contender:
    return contender.but(label, CELERY_BROKER_TRANSPORT_OPTIONS={"confirm_publish": True})


SCOPED = OURS.but("scoped", kind="scoped")
ALL_TASKS = OURS.but("ALL_TASKS", kind="undecorated", CELERY_SAFEGUARDS={"ALL_TASKS": True})
UNDECORATED = OURS.but("undecorated", kind="undecorated")
EVERYONE = [STOCK, OURS, OUTBOX, JAIMINHO]
WORKERS = [STOCK, CONTROL, OURS, SCOPED]
RABBITMQ = Stack(broker="rabbitmq")
RESULT_BACKEND = Stack(result_backend=True)


def on_stack(lab: Lab, stack: Stack) -> None:
    # django-celery-outbox needs SKIP LOCKED.
    outbox = [] if stack.database == "sqlite" else [OUTBOX]
    sending.single_and_bulk(lab, [STOCK, OURS, *outbox], stack)
    relaying.backlog(lab, [OUR_RELAY, *outbox], stack, rounds=3)


def on_rabbitmq(lab: Lab) -> None:
    # We always wait for confirms. Without them, a rival's row could be deleted and its task lost.
    stock, outbox = confirmed(STOCK, "confirm_publish"), confirmed(OUTBOX, "confirm_publish")
    against = [stock.label, STOCK.label]
    sending.single_and_bulk(lab, [STOCK, stock, OURS, outbox], RABBITMQ, against=against)
    relaying.backlog(lab, [OUR_RELAY, outbox], RABBITMQ, rounds=3)


def undecorated(lab: Lab) -> None:
    contenders = [STOCK, CONTROL, OURS.but("undecorated", kind="delay_on_commit")]
    sending.send(lab, contenders)
    sending.send(lab, [STOCK.but(kind="undecorated"), UNDECORATED], per_transaction=0, tasks=300)
    working.no_ops(lab, [STOCK, CONTROL, UNDECORATED])


def large_arguments(lab: Lab) -> None:
    sending.send(lab, EVERYONE, size=100_000, tasks=30, rounds=9)
    sending.send(lab, EVERYONE, size=100_000, tasks=100, per_transaction=100, rounds=5)


def groups(lab: Lab) -> None:
    contenders = [STOCK.but(kind="group"), OURS.but(kind="group")]
    sending.send(lab, contenders, per_transaction=10, tasks=300, rounds=12)
    sending.bulk(lab, contenders)


def floors(lab: Lab) -> None:
    sending.send(lab, [STOCK, FLOOR.but("a savepoint and an INSERT"), OURS])
    sending.bulk(lab, [STOCK, FLOOR.but("kombu's batch, and no row", kind="group"), OURS])
    working.no_ops(lab, [STOCK, FLOOR.but("one prepared UPDATE", kind="claimed"), OURS])


HEADLINE = {
    "single": case(
        "one UPDATE and one task per transaction",
        sending.send,
        contenders=[STOCK, CONTROL, OURS, OUTBOX, JAIMINHO],
        targets={OURS.label: Target(1.25)},
    ),
    "bulk": case(
        "1,000 calls in one transaction",
        sending.bulk,
        contenders=EVERYONE,
        targets={OURS.label: Target(0.5)},
    ),
    "latency": case(
        "commit to broker",
        sending.latency,
        contenders=EVERYONE,
        targets={OURS.label: Target(1.2)},
    ),
    "relay": case(
        "rows a second from a backlog",
        relaying.backlog,
        contenders=[OUR_RELAY, OUTBOX, TUNED_OUTBOX, JAIMINHO],
        targets={OURS.label: Target(10, is_floor=True)},
    ),
    "worker": case(
        "a worker's time per no-op task",
        working.no_ops,
        contenders=WORKERS,
        targets=dict.fromkeys([OURS.label, SCOPED.label], Target(1.3)),
    ),
    "revoke": case("`revoke` with a million tasks queued", revoking.with_tasks_queued),
}

#: Beside procrastinate, django-ox and Relier.
QUEUES = {
    "queues-speed": case(
        "the call, the worker, the whole task, and commit to start", durable_queues.speed
    ),
    "queues-cost": case("statements and bytes per task", durable_queues.cost),
    "queues-restart": case("from `kill -9` to the next start", durable_queues.restart),
}

WIDE = {
    "capacity": case("tasks a second on one PostgreSQL, and what each costs it", costs.capacity),
    "floors": case("stock Celery, with the least that durability adds", floors),
    "rabbitmq": case("send and relay on RabbitMQ", on_rabbitmq),
    "mysql": case("send and relay on MariaDB", on_stack, stack=Stack("mysql")),
    "sqlite": case("send and relay on SQLite", on_stack, stack=Stack("sqlite")),
    "psycopg2": case("send and relay with psycopg2", on_stack, stack=Stack("psycopg2")),
    "backend": case("send and relay with a Redis result backend", on_stack, stack=RESULT_BACKEND),
    "no-transaction": case(
        "a call outside a transaction",
        sending.send,
        contenders=[STOCK.but(kind="undecorated"), OURS, SCOPED],
        per_transaction=0,
        tasks=300,
        targets={OURS.label: Target(1.3)},
    ),
    "scoped": case("send scoped tasks", sending.single_and_bulk, contenders=[STOCK, OURS, SCOPED]),
    "groups": case("send a group in each transaction", groups),
    "all-tasks": case(
        "send undecorated tasks with ALL_TASKS",
        sending.single_and_bulk,
        contenders=[STOCK, ALL_TASKS],
    ),
    "undecorated": case("send and run undecorated tasks, with the plugin installed", undecorated),
    "large-arguments": case("100 KB of arguments", large_arguments),
    "producers": case(
        "8 producers at once: wall time over all their tasks",
        sending.send,
        contenders=EVERYONE,
        producers=8,
        tasks=40,
        rounds=9,
    ),
    "bulk-10k": case(
        "10,000 tasks in a transaction", sending.huge_transaction, tasks=10_000, rounds=3
    ),
    "bulk-100k": case(
        "100,000 tasks in a transaction", sending.huge_transaction, tasks=100_000, rounds=1
    ),
    "relay-20k": case(
        "a backlog of ten times the usual size",
        relaying.backlog,
        contenders=[OUR_RELAY],
        rows=20_000,
    ),
    "relay-failed": case("a relay beside a million failed rows", relaying.crowded, state="failed"),
    "relay-held": case("a relay beside a million held rows", relaying.crowded, state="held"),
    "ended": case("send, relay and run beside a million ended rows", tracking.beside_ended),
    "restart": case("from `kill -9` to the next start of an `acks_late` task", tracking.restart),
    "pause": case("pause and resume 1,000 and 5,000 queued tasks", pausing.pause_and_resume),
    "recovery": case("send 1,000 and 100,000 tasks again after Redis is emptied", upkeep.recovery),
    "pruning": case("prune 1,000 and 200,000 rows", upkeep.pruning),
    "signatures": case("`signatures` on 10 and 1,000 tasks", upkeep.signatures),
    "admin": case("the admin's pages beside a million ended rows", scripts.admin),
    "no-tasks": case("a transaction that sends nothing", sending.send_nothing),
    "idle": case("queries of an idle worker", working.idle),
    "parking": case("park 100,000 unknown messages", working.parking),
    "once": case(
        "once=True in the worker",
        working.no_ops,
        contenders=[STOCK, OURS, OURS.but("once", kind="once")],
    ),
    "worker-solo": case(
        "a worker with no pool to hide our cost", working.no_ops, contenders=WORKERS, pool="solo"
    ),
    "worker-rabbitmq": case(
        "a worker on RabbitMQ", working.no_ops, contenders=WORKERS, stack=RABBITMQ
    ),
    "worker-backend": case(
        "a worker that stores results in Redis",
        working.no_ops,
        contenders=WORKERS,
        stack=RESULT_BACKEND,
    ),
    "revoke-scopes": case("`revoke` with a million scopes stored", revoking.with_scopes_stored),
    "sweep": case("sweep a Redis queue of up to a million messages", scripts.sweep),
    "operations": case("the admin and each command, on up to a million rows", scripts.operations),
}

#: Not even in `all`.
LONG = {"steady": case("an hour at a steady load", steady.steady)}

CASES = {**HEADLINE, **QUEUES, **WIDE, **LONG}
SETS = {"headline": HEADLINE, "queues": QUEUES, "wide": WIDE, "all": {**HEADLINE, **QUEUES, **WIDE}}
