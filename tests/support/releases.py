"""Earlier releases, as git has them."""

import subprocess
from pathlib import Path

from tests.support.environment import ROOT

RELEASE_0_1 = "297eebb"


def extract_release_0_1(folder: Path) -> None:
    """A process with that folder first on its path imports that release."""
    top = subprocess.check_output(["git", "rev-parse", "--show-toplevel"], cwd=ROOT, text=True)
    command = ["git", "archive", RELEASE_0_1, "celery_safeguards"]
    archive = subprocess.check_output(command, cwd=top.strip())
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "--extract"], input=archive, cwd=folder, check=True)
