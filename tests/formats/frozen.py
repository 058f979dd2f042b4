"""The frozen samples: a directory for each layout, and in it a file for each table."""

import json
from base64 import b64decode, b64encode
from pathlib import Path

from django.db import connection

HERE = Path(__file__).parent
VERSIONS = sorted((path.name for path in HERE.glob("v[0-9]*")), key=lambda name: int(name[1:]))
TABLES = (
    "message",
    "revocation",
    "heartbeat",
    "worker",
    "observation",
    "pause",
    "scope",
    "history",
)


def read(version):
    return {path.stem: json.loads(path.read_text()) for path in (HERE / version).glob("*.json")}


def save(samples, version):
    (HERE / version).mkdir()  # What is frozen is never written again.
    for name, content in samples.items():
        (HERE / version / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")


def select(table):
    """In a producer: a table's rows, with `body` in base64."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM celery_safeguards_{table}")
        columns = [column[0] for column in cursor.description]
        rows = [dict(zip(columns, values, strict=True)) for values in cursor.fetchall()]
    return [
        row | {"body": b64encode(row["body"]).decode()} if "body" in row else row for row in rows
    ]


def insert(table, rows):
    """In a producer: write rows with none of the plugin's code."""
    with connection.cursor() as cursor:
        for row in rows:
            cursor.execute(
                f"INSERT INTO celery_safeguards_{table} ({', '.join(row)}) "
                f"VALUES ({', '.join(['%s'] * len(row))})",
                [b64decode(value) if name == "body" else value for name, value in row.items()],
            )
