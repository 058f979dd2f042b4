"""What is written today has the keys of the latest frozen samples.

If a change is meant, keep the old samples and freeze new ones beside them:

    FREEZE_AS=v3 pytest tests/formats/test_writing.py
"""

import json
import os

import pytest

from celery_safeguards.db.rows import State
from celery_safeguards.message import HEADER_KEYS
from tests.formats import frozen, writing


def kinds(fields):
    return {name: type(value).__name__ for name, value in fields.items()}


def outline(samples):
    """Our keys, with the types of their values. Those inside Celery's headers are Celery's."""
    found = {table: [kinds(row) for row in samples[table]] for table in frozen.TABLES[1:]}
    for row in samples["message"]:
        envelope, marks = json.loads(row["envelope"] or "{}"), json.loads(row["marks"])
        found[f"row {row['task_id']} {row['state']}"] = {
            "kind": (row["format"], marks["v"], row["state"], row["shape"]),
            "columns": kinds(row),
            "marks": kinds(marks),
            "routes": {task: kinds(route) for task, route in marks.get("routes", {}).items()},
            "envelope": kinds(envelope),
            "declare": [
                list(json.loads(declaration)) for declaration in envelope.get("declare", ())
            ],
            "companions": [kinds(companion) for companion in envelope.get("companions", ())],
        }
    for entry in samples["queued"]:
        headers = entry["headers"]
        found[f"header {headers['id']}"] = kinds(json.loads(headers["safeguards"]))
    abilities = json.loads(samples["heartbeat"][0]["abilities"])
    found["abilities"] = (kinds(abilities), abilities["tasks"]["novelty"])
    found["facts"] = kinds(json.loads(samples["worker"][0]["facts"]))
    found["revocation ids"] = {row["scope"]: row["id"] for row in samples["revocation"]}
    found["scope keys"] = sorted(row["scope_key"] for row in samples["scope"])
    return found


@pytest.mark.deployment(**writing.OPTIONS)
def test_todays_writers_have_not_drifted(site):
    samples = writing.write(site)
    if version := os.environ.get("FREEZE_AS"):
        frozen.save(samples, version)

    assert outline(samples) == outline(frozen.read(version or frozen.VERSIONS[-1])), __doc__


def test_every_state_and_every_key_of_the_header_has_a_sample():
    samples = frozen.read(frozen.VERSIONS[-1])
    headers = [row["marks"] for row in samples["message"]]
    headers += [entry["headers"]["safeguards"] for entry in samples["queued"]]

    assert {row["state"] for row in samples["message"]} == {*State.ALL, State.PASSED}
    keys = {*HEADER_KEYS, "v"}
    assert {key for header in headers for key in json.loads(header)} == keys
