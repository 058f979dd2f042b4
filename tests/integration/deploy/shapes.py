"""Workflows of every shape, written as data so that a failure can show one.

A name is a task, and ("chain", ...), ("group", ...) and ("chord", header..., body) hold others.
"""

from uuid import uuid4

from celery import chain, chord, group

OK, BAD = "step", "novelty"

HARD_CASES = [
    ("chain", OK, BAD, OK, OK),
    ("chain", BAD, ("chain", OK, ("chain", OK, OK))),
    ("chain", BAD, ("group", OK, OK)),
    ("chain", BAD, ("group", OK, ("chain", OK, OK)), OK, OK),
    ("chain", OK, ("group", BAD, OK), OK, ("group", OK, OK)),
    ("group", ("chain", BAD, OK), OK),
    ("chord", BAD, OK, OK),
    ("chord", BAD, BAD, OK),
    ("chord", OK, OK, BAD),
    ("chord", ("chain", BAD, OK, OK), OK, OK),
    ("chord", BAD, OK, ("chain", OK, OK)),
    ("chord", BAD, OK, ("group", OK, OK)),
    ("chord", OK, OK, ("chain", BAD, OK)),
    ("chord", ("chord", BAD, OK, OK), OK, OK),
    ("chord", ("chord", BAD, BAD, OK), OK, OK),
    ("chord", ("chord", OK, OK, BAD), OK, OK),
    ("chord", ("chord", ("chord", BAD, OK, OK), OK, OK), OK, OK),
    ("chord", ("chain", BAD, ("group", OK, OK)), OK, OK),
    ("chord", ("chain", BAD, ("group", OK, OK), OK), OK, OK),
    ("chord", ("chain", OK, ("group", BAD, OK), OK, OK), OK, OK),
    ("chain", ("chord", BAD, OK, OK), ("chord", OK, OK, OK), OK),
]


def build(app, shape, task_ids, bad=BAD):
    """The signature. Each task's id is added to `task_ids`."""
    if isinstance(shape, str):
        task_ids.append(str(uuid4()))
        return app.signature(bad if shape == BAD else shape, immutable=True, task_id=task_ids[-1])
    kind, *parts = shape
    parts = [build(app, part, task_ids, bad) for part in parts]
    if kind == "chord":
        return chord(parts[:-1], parts[-1], app=app)
    return chain(*parts, app=app) if kind == "chain" else group(parts, app=app)
