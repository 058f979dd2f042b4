"""Prints an interpreter for each version given, for tox. Installs those that are missing."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from tests.support.install import install_from_conda_forge, succeeds
from tests.support.servers.programs import CONDA_PREFIXES


def find(version: str) -> str | None:
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [
        shutil.which(name) or name,  # A pyenv shim is found, and then refuses to run.
        *pyenv.glob(f"versions/{version}.*/bin/{name}"),
        CONDA_PREFIXES / f"python={version}" / "bin" / name,
    ]
    return next((str(path) for path in candidates if succeeds(path, "--version")), None)


def main() -> None:
    for version in sys.argv[1:]:
        if not find(version):
            with contextlib.redirect_stdout(sys.stderr):
                install_from_conda_forge(f"python={version}")
        print(find(version) or sys.exit(f"Python {version} is not installed."))


if __name__ == "__main__":
    main()
