"""Rows, heartbeats and commands, for pytest's own process and for producers."""

import io
import json
import uuid
from dataclasses import dataclass

from django.core.management import CommandError, call_command
from django.db import connections

from celery_safeguards import lifecycle
from celery_safeguards.db import heartbeats, sql
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.rows import Row, random_id
from celery_safeguards.db.schema import MESSAGES
from celery_safeguards.message import Header, Message
from celery_safeguards.utils.timestamps import span

DAY = 86_400
HOSTILE = "<script>alert(1)</script>\x1b[2J\x07"


def now():
    return sql.clock(connections["default"])


def store(
    state="failed",
    task="shop.bill",
    *,
    task_id=None,
    queue="celery",
    age=0,
    due_in=600,
    args=(),
    marks=None,
    alias="default",
    namespace="project",
    reason=None,
    message=None,
    **columns,
):
    """Write a row, and return its task id. `message` and `columns` overwrite what they name."""
    task_id = task_id or str(uuid.uuid4())
    fields = {
        "body": json.dumps([args, {}, {}]),
        "content_type": "application/json",
        "content_encoding": "utf-8",
        "headers": {"task": task, "id": task_id},
        "properties": {},
        "priority": None,
        "exchange": "",
        "routing_key": queue,
        "declare": [],
        **(message or {}),
    }
    built = Message(task, task_id, queue, header=Header(**(marks or {})), **fields)
    row = Row(
        random_id(),
        state,
        built,
        built.envelope(),
        delay=None if state == "failed" else due_in,
        reason=reason or ("its name is not registered" if state in ("failed", "parked") else ""),
        created_at=now() - span(age),
    )
    lifecycle.store(connections[alias], namespace, "", [row])
    for column, value in columns.items():
        statement = f"UPDATE {MESSAGES} SET {column} = %s WHERE id = %s"
        sql.execute(connections[alias], statement, [value, row.id])
    return task_id


def track(state, *scopes, marks=None, **options):
    """`store`, for a tracked task in any state."""
    columns = {"format": 2} | ({} if state in ("waiting", "held", "parked") else {"due_at": None})
    return store(state, marks={"scopes": list(scopes), **(marks or {})}, **columns | options)


def column(name, alias="default"):
    """One column of every row, by task id."""
    return dict(sql.fetch(connections[alias], f"SELECT task_id, {name} FROM {MESSAGES}"))


def fail_parked():
    """As when their patience ends. Each keeps the time at which it was first stored."""
    statement = f"UPDATE {MESSAGES} SET state = 'failed', due_at = NULL WHERE state = 'parked'"
    sql.execute(connections["default"], statement)


def beat(hostname="worker@host", tasks=(), queues=("celery",), namespace="project", **more):
    """`tasks` are names, or names with their parameters."""
    tasks = tasks if isinstance(tasks, dict) else dict.fromkeys(tasks)
    abilities = Capabilities(list(queues), tasks, **more).dump()
    heartbeats.beat(connections["default"], random_id(), namespace, "", hostname, abilities)


@dataclass
class Ran:
    out: str
    err: str
    #: What a non-zero exit says.
    error: str

    @property
    def lines(self):
        return [line.split() for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)


def safeguards(*arguments, fails=False):
    __tracebackhide__ = True
    out, err, error = io.StringIO(), io.StringIO(), ""
    try:
        call_command("safeguards", *arguments, stdout=out, stderr=err)
    except CommandError as raised:
        error = str(raised)
    assert bool(error) == fails, error or out.getvalue()
    return Ran(out.getvalue(), err.getvalue(), error)


def listed(*filters):
    return [row["id"] for row in json.loads(safeguards("list", "--json", *filters).out)]


class Bomb:
    """Loading its pickle leaves a trace."""

    loaded = []

    def __reduce__(self):
        return _explode, ()


def _explode():
    Bomb.loaded.append(True)


class ElsewhereRouter:
    """Sends the ORM's queries of our models to a database that does not exist."""

    def db_for_read(self, model, **hints):
        return "nowhere" if model._meta.app_label == "celery_safeguards" else None

    db_for_write = db_for_read
