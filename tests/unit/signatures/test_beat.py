"""Beat's entries in the settings. `test_project.py` has those in a table."""

import pytest

SOURCE = "@safe_task\ndef report(day, *, copy=False): ...\n"
REPORT = "shop.tasks.report"


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"task": "shop.report"}, f"Correct the name (to {REPORT}?)"),
        ({"task": "gone"}, "'nightly' in the settings sends gone, and there is no such task"),
        ({"task": "shop.gone", "options": {"queue": "rare"}}, "there is no such task"),
        (REPORT, "sends a task with no name"),
        ({"task": "retired"}, "which is retired"),
        ({"task": REPORT}, "arguments that do not fit"),
        ({"task": "renamed", "args": [1], "kwargs": {"cc": 1}}, "arguments that do not fit"),
    ],
)
def test_a_wrong_entry_fails_also_after_a_write(releases, entry, words):
    options = {
        "beat_schedule": {"nightly": entry},
        "safeguards": {"RETIRED": ["retired"], "RENAMED": {"renamed": REPORT}},
    }
    assert "--check will fail" in releases.write(SOURCE, **options)
    out = releases.check(SOURCE, fails=True, **options)
    assert words in out
    assert "--write" not in out


def test_entries_that_work_or_are_another_services_pass(releases):
    schedule = {
        "ours": {"task": REPORT, "args": (1,), "kwargs": None},
        "renamed": {"task": "renamed", "kwargs": {"day": 1, "copy": True}},
        "built in": {"task": "celery.backend_cleanup"},
        "theirs": {"task": "search.reindex", "options": {"queue": "search"}},
    }
    releases.write(SOURCE)
    out = releases.check(
        SOURCE, beat_schedule=schedule, safeguards={"RENAMED": {"renamed": REPORT}}
    )
    assert "sends search.reindex to search, which no task of this project uses" in out
