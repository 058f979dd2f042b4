"""`make servers`: install what the tests need and this machine lacks, or say how to get it."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

from tests.support.servers import MariaDB, PgBouncer, Postgres, RabbitMQ, Redis
from tests.support.servers.programs import CONDA_PREFIXES, find_program

SERVERS = [Postgres, Redis, RabbitMQ, MariaDB, PgBouncer]
MYSQLCLIENT_BUILD_PACKAGES = ["gcc", "libmariadb-dev", "pkg-config"]


def main() -> None:
    install_from_debian(missing_debian_packages())
    for server in SERVERS:
        if server.conda_package and not server.is_installed():
            install_from_conda_forge(server.conda_package)
    for server in SERVERS:
        if not server.is_installed():
            print(f"Tests left out. {server.how_to_install()}")
    if not find_program("chromium"):
        print("Tests left out. Chromium is not installed: `sudo apt-get install chromium`")
    if MariaDB.is_installed() and not find_spec("MySQLdb") and not install_mysqlclient():
        packages = " ".join(MYSQLCLIENT_BUILD_PACKAGES)
        print(f"MariaDB is tested through PyMySQL. For mysqlclient, install: {packages}")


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
    # One at a time, so that a package which this distribution lacks does not block the rest.
    for package in packages:
        if not succeeds(*apt_get, "install", "--no-install-recommends", package):
            print(f"`apt-get install {package}` failed")


def install_from_conda_forge(package: str) -> None:
    if conda := next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None):
        print(f"Installing {package} from conda-forge into {CONDA_PREFIXES}", flush=True)
        options = ["--yes", "--override-channels", "--channel", "conda-forge"]
        if not succeeds(conda, "create", *options, "--prefix", CONDA_PREFIXES / package, package):
            print(f"`{conda} create {package}` failed")


def install_mysqlclient() -> bool:
    return succeeds(sys.executable, "-m", "pip", "install", "mysqlclient")


def succeeds(*command: str | os.PathLike[str]) -> bool:
    if not shutil.which(command[0]):
        return False
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


if __name__ == "__main__":
    main()
