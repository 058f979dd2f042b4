import re
import subprocess
import sys

from tests.support.environment import child_environment
from tests.unit.manual.pages import ROOT, samples


def test_the_samples_of_the_testing_page_pass(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").touch()
    for language, text in samples(ROOT / "docs/testing.md"):
        if language == "python":
            (tmp_path / re.match(r"# (\S+)", text)[1]).write_text(text)

    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pytest_django.plugin"],
        cwd=tmp_path,
        env={**child_environment(), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 passed" in done.stdout
