"""Every Python sample runs, and every `manage.py safeguards` line parses."""

import re
import shlex
import subprocess
import sys

import pytest

from celery_safeguards.management.commands.safeguards import SUBCOMMANDS, Command
from tests.support.environment import child_environment
from tests.unit.manual.pages import PAGES, ROOT, samples

SHELLS = {"sh", "console"}
NOT_CODE = {"text", "{eval-rst}", "{literalinclude}", "{toctree}"}

#: Their samples are the files of a project, which these tests build and run.
PROJECTS = {
    "getting-started.md": "tests/integration/test_new_user.py",
    "testing.md": "tests/unit/testing/test_manual.py",
}
#: Calls for the samples that only define something.
AFTERWARDS = {
    "revocation.md": """
from celery_safeguards.testing import capture_tasks

with capture_tasks() as captured:
    schedule.delay(campaign.pk)
    captured.run(schedule)
    start_anew(campaign.pk)
    set_state(campaign.pk, "paused")
    assert [task.state for task in captured.run()] == ["REVOKED", "REVOKED", "PAUSED"]
    set_state(campaign.pk, "running")
    captured.run()
    assert campaign.sent == [1, 2], campaign.sent
    set_state(campaign.pk, "cancelled")
    schedule.delay(campaign.pk), send_message.delay(campaign.pk + 1, 1)
    assert [task.state for task in captured.run()] == ["REVOKED", "REVOKED"]
""",
    "monitoring.md": """
page_billing("billing.send_invoice", task_id="7", reason="why", queue="celery")
from django.test import RequestFactory

assert b"celery_safeguards_up 1" in urlpatterns[0].callback(RequestFactory().get("/")).content
""",
}


def blocks(page, languages):
    return [text for language, text in samples(page) if language in languages]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_these_tests(page):
    fences = re.findall(r"^[ >]*(?:```|~~~)", page.read_text(), re.MULTILINE)
    assert len(fences) == 2 * len(blocks(page, {"python", *SHELLS, *NOT_CODE}))
    if page.name in PROJECTS:
        assert f"docs/{page.name}" in (ROOT / PROJECTS[page.name]).read_text()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, {"python"}) and page.name not in PROJECTS],
    ids=lambda page: page.name,
)
def test_python_samples_run(page, tmp_path):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.unit.manual.prelude",
            page,
            AFTERWARDS.get(page.name, ""),
        ],
        cwd=tmp_path,
        env=child_environment(),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_commands_parse_and_each_subcommand_has_a_sample():
    parser = Command().create_parser("manage.py", "safeguards")
    shown = set()
    for page in PAGES:
        lines = re.findall(r"manage\.py safeguards (.+)", "".join(blocks(page, SHELLS)))
        for line in lines:
            shown.add(parser.parse_args(shlex.split(line, comments=True)).subcommand)

    assert shown == set(SUBCOMMANDS)
