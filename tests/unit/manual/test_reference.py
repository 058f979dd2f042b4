"""The manual builds, and its tables name all that the code has."""

import dataclasses
import re
import subprocess
import sys

import celery_safeguards
from celery_safeguards.compat import patches
from celery_safeguards.conf import Settings
from celery_safeguards.message import HEADER_KEYS
from tests.support.environment import child_environment
from tests.unit.manual.pages import ROOT

DOCS = ROOT / "docs"


def names_in_first_columns(page):
    cells = re.findall(r"^\|([^|]+)\|", (DOCS / page).read_text(), re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def test_sphinx_builds_it_with_no_warning(tmp_path):
    environment = child_environment()
    del environment["DJANGO_SETTINGS_MODULE"]  # `make docs` has none.

    done = subprocess.run(
        [sys.executable, "-m", "sphinx", "-q", "-W", "--keep-going", DOCS, tmp_path],
        env=environment,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    api = (tmp_path / "reference.html").read_text()
    for name in celery_safeguards.__all__:
        assert f'id="celery_safeguards.{name}"' in api


def test_every_setting_is_listed():
    settings = {field.name.upper() for field in dataclasses.fields(Settings)}
    assert settings <= names_in_first_columns("reference.md")


def test_every_key_of_the_header_is_listed():
    assert HEADER_KEYS.keys() <= names_in_first_columns("architecture.md")


def test_every_patch_is_listed():
    page = (DOCS / "architecture.md").read_text()
    for owner, name in (method for patch in patches.ALL for method in patch.methods):
        assert f"`{owner.__name__}.{name}`" in page
