"""`make servers`: install what the tests need and this machine lacks, or say how to get it.

Servers go into the checkout, from conda-forge. Root and CI try Debian's packages first.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from tests.support.servers import MariaDB, PgBouncer, Postgres, RabbitMQ, Redis
from tests.support.servers.programs import CONDA_PREFIXES, UWSGI, find_program

SERVERS = [Postgres, Redis, RabbitMQ, MariaDB, PgBouncer]
MYSQLCLIENT_BUILD_PACKAGES = ["gcc", "libmariadb-dev", "pkg-config"]
#: Debian's packages ask this program whether they may start their service.
SERVICE_POLICY = Path("/usr/sbin/policy-rc.d")
REFUSAL = "#!/bin/sh\n# Only while `make servers` installs packages.\nexit 101\n"


def main() -> None:
    if os.geteuid() == 0 or os.environ.get("CI"):
        install_from_debian(missing_debian_packages())
    for server in SERVERS:
        if not server.is_installed():
            install_from_conda_forge(server.conda_package)
    for server in SERVERS:
        if reason := server.why_unavailable():
            print(f"Tests left out. {reason}")
    if not find_program("chromium"):
        print("Tests left out. Chromium is not installed: `sudo apt-get install chromium`")
    # These two have no wheels. As requirements, they would stop whoever cannot build them.
    if not UWSGI.exists() and not install_from_pypi("uwsgi"):
        print("Tests left out. `pip install uwsgi` needs a C compiler and Python's headers")
    if MariaDB.is_installed() and not find_spec("MySQLdb") and not install_from_pypi("mysqlclient"):
        packages = " ".join(MYSQLCLIENT_BUILD_PACKAGES)
        print(f"MySQL is tested through PyMySQL. For mysqlclient, install: {packages}")


def missing_debian_packages() -> list[str]:
    packages = [server.debian_package for server in SERVERS if not server.is_installed()]
    if not find_program("chromium"):
        packages.append("chromium")
    if not find_spec("MySQLdb"):
        packages += MYSQLCLIENT_BUILD_PACKAGES
    return packages


def install_from_debian(packages: list[str]) -> None:
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    if not packages or not shutil.which("apt-get") or not succeeds(*sudo, "true"):
        return
    print(f"Installing Debian packages: {' '.join(packages)}", flush=True)
    apt_get = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--yes"]
    succeeds(*apt_get, "update")
    with no_service_starts(sudo):
        # One at a time, so that a package which this distribution lacks does not block the rest.
        for package in packages:
            if not succeeds(*apt_get, "install", "--no-install-recommends", package):
                print(f"`apt-get install {package}` failed")


@contextlib.contextmanager
def no_service_starts(sudo: list[str]) -> Iterator[None]:
    """Forbid packages to start their services, and then put the machine's own policy back."""

    def run(*command: str | Path) -> None:
        subprocess.run([*sudo, *command], check=True)

    saved = SERVICE_POLICY.with_suffix(".saved-by-tests")
    with tempfile.NamedTemporaryFile("w") as refusal, contextlib.ExitStack() as restore:
        refusal.write(REFUSAL)
        refusal.flush()
        # A run that was killed leaves our refusal, which must not be kept as the machine's own.
        if SERVICE_POLICY.exists() and SERVICE_POLICY.read_bytes() != REFUSAL.encode():
            run("mv", SERVICE_POLICY, saved)
        if saved.exists():
            restore.callback(run, "mv", saved, SERVICE_POLICY)
        else:
            restore.callback(run, "rm", "-f", SERVICE_POLICY)
        run("install", "-m", "755", refusal.name, SERVICE_POLICY)
        yield


def install_from_conda_forge(package: str) -> None:
    if conda := next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None):
        print(f"Installing {package} from conda-forge into {CONDA_PREFIXES}", flush=True)
        options = ["--yes", "--override-channels", "--channel", "conda-forge"]
        if not succeeds(conda, "create", *options, "--prefix", CONDA_PREFIXES / package, package):
            print(f"`{conda} create {package}` failed")


def install_from_pypi(package: str) -> bool:
    print(f"Building {package}", flush=True)
    return succeeds(sys.executable, "-m", "pip", "install", package)


def succeeds(*command: str | os.PathLike[str]) -> bool:
    if not shutil.which(command[0]):
        return False
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


if __name__ == "__main__":
    main()
