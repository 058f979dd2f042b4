"""Virtual environments for the rivals, and for a newer Python than ours."""

import subprocess
import sys
import sysconfig
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tests.support import pythons
from tests.support.environment import ROOT
from tests.support.install import install_from_conda_forge

OUTPUT = ROOT / "build" / "benchmarks"
#: What a newer Python gets, in the versions that ours has.
SHARED = (
    "celery",
    "kombu",
    "billiard",
    "redis",
    "packaging",
    "Django",
    "psycopg",
    "psycopg-binary",
)


@cache
def python_with(name: str, requirements: tuple[str, ...], at_least: tuple[int, ...]) -> Path:
    """A rival's environment falls back on ours, so Celery, Django and drivers are the same."""
    python, packages = Path(sys.executable), Path(sysconfig.get_path("purelib"))
    if sys.version_info < at_least:
        wanted = ".".join(map(str, at_least))
        pins = tuple(f"{each}=={version(each)}" for each in SHARED)
        python, packages = _environment(f"python{wanted}", _find(wanted), pins)
    return _environment(name, python, requirements, packages)[0] if requirements else python


def _find(wanted: str) -> Path:
    if not pythons.find(wanted):
        install_from_conda_forge(f"python={wanted}")
    if not (found := pythons.find(wanted)):
        raise RuntimeError(f"A rival needs Python {wanted}: install it, or use --no-rivals.")
    return Path(found)


def _environment(
    name: str, base: Path, requirements: tuple[str, ...], fallback: Path | None = None
) -> tuple[Path, Path]:
    """Returns its Python and its folder of packages."""
    directory = OUTPUT / "environments" / name
    python, record = directory / "bin" / "python", directory / "installed.txt"
    wanted = "\n".join([str(base.resolve()), str(fallback), *requirements])
    is_stale = not record.exists() or record.read_text() != wanted
    if is_stale:
        print(f"Installing {' '.join(requirements)} into {directory}", file=sys.stderr)
        options = ["--clear", *(["--without-pip"] if fallback else [])]
        subprocess.run([base, "-m", "venv", *options, directory], check=True)
    packages = next(directory.glob("lib/*/site-packages"))
    if is_stale:
        if fallback:
            (packages / "shared.pth").write_text(str(fallback))
        options = ["--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
        subprocess.run([python, "-m", "pip", "install", *options, *requirements], check=True)
        record.write_text(wanted)
    return python, packages
