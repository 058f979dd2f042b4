import json

import pytest

from tests.support.operations import safeguards

pytestmark = pytest.mark.filterwarnings(r"ignore:\s+The .* task attribute is deprecated")

SOURCE = """
@safe_task(bind=True, queue="mail", scope="größe:{order_id}")
def send(self, order_id, /, copy="secret", *more, urgent, **options): ...

@app.task(shared=False)
def clean(): ...
"""
FILE = """{
  "celery_safeguards_signatures": 1,
  "namespace": "shop",
  "tasks": {
    "shop.tasks.clean": {"parameters": "", "queue": "celery"},
    "shop.tasks.send": {"parameters": "order_id, /, copy=..., *more, urgent, **options", \
"queue": "mail", "scopes": ["gr\\u00f6\\u00dfe:{order_id}"]}
  }
}
"""
CLEAN = FILE.splitlines(keepends=True)[4]
CONFLICT = FILE.replace(CLEAN, f"<<<<<<< HEAD\n{CLEAN}=======\n>>>>>>> other\n")


def test_it_is_sorted_with_one_line_for_each_task(releases):
    assert "Wrote 2 tasks to task-signatures.json" in releases.write(SOURCE)
    assert releases.path.read_bytes() == FILE.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_it_is_read_as_an_editor_may_have_saved_it(releases, encoding):
    text = json.dumps(json.loads(FILE), indent="\t", sort_keys=True, ensure_ascii=False)
    saved = f"{text}\n\n".replace("\n", "\r\n").encode(encoding)
    releases.path.write_bytes(saved)

    assert "is up to date" in releases.check(SOURCE)
    assert "is up to date" in releases.write(SOURCE)
    assert releases.path.read_bytes() == saved


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "task-signatures.json. Make it with --write"),
        ("\n", "is empty"),
        (CONFLICT, "has a merge conflict at line 5"),
        (CONFLICT.replace("\n", "\r\n"), "has a merge conflict at line 5"),
        (FILE[:100], "line 5"),
        (FILE.replace(CLEAN, CLEAN + CLEAN.replace('""', '"a"')), "has shop.tasks.clean twice"),
        (FILE.replace('"tasks"', '"task"'), "it has no 'tasks'"),
        (FILE.replace('"mail"', "7"), "shop.tasks.send needs its parameters"),
        (FILE.replace('{"parameters": "", "queue": "celery"}', "1"), "shop.tasks.clean needs"),
        (FILE.replace("urgent", "two words"), "the parameters of shop.tasks.send"),
        (FILE.replace("urgent", ""), "the parameters of shop.tasks.send"),
    ],
)
def test_a_file_that_is_missing_or_damaged_fails_and_can_be_written(releases, text, words):
    if text is not None:
        releases.path.write_bytes(text.encode())
    assert words in releases.check(SOURCE, fails=True)

    releases.write(SOURCE)
    assert releases.path.read_text() == FILE


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"DEBUG = True\n", "is not a file of task signatures"),
        (b"\x89PNG\xff\x00", "is not a file of task signatures"),
        (FILE.replace(": 1,", ": 2,").encode(), "has format 2: upgrade"),
    ],
)
def test_any_other_file_is_never_overwritten(releases, data, words):
    releases.load(SOURCE)
    releases.path.write_bytes(data)
    for action in ("--check", "--write"):
        assert words in safeguards("signatures", action, fails=True).error
    assert releases.path.read_bytes() == data


def test_another_path(releases, tmp_path):
    releases.load(SOURCE)
    write = ("signatures", "--write", "--file", "ci/my tasks")

    assert "Cannot write" in safeguards(*write, fails=True).error
    (tmp_path / "ci").mkdir()
    safeguards(*write)
    assert (tmp_path / "ci" / "my tasks").read_text() == FILE
    assert "Cannot read ci" in safeguards("signatures", "--check", "--file=ci", fails=True).error


def test_a_check_changes_nothing_and_prints_names_as_text(releases):
    edited = FILE.replace("shop.tasks.clean", "\\u001b[2J")
    releases.path.write_text(edited)

    assert "! \\x1b[2J: there is no such task" in releases.check(SOURCE, fails=True)
    assert releases.path.read_text() == edited
