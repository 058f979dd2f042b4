"""The installer, with scripts in place of sudo, apt-get and micromamba."""

import os
import shutil

import pytest

from tests.support import install
from tests.support.servers import Postgres, programs

ROOT_ID, USER_ID = 0, 1000


def write_program(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "SERVICE_POLICY", tmp_path / "policy-rc.d")
    return install.SERVICE_POLICY


@pytest.fixture
def run_installer(tmp_path, monkeypatch, policy):
    """Runs it on a machine with no servers, and returns the commands that it gave."""
    log, programs_path = tmp_path / "log", tmp_path / "bin"
    write_program(programs_path / "sudo", f'echo sudo >> {log}; shift; exec "$@"')
    write_program(programs_path / "micromamba", f'echo "micromamba $*" >> {log}')
    write_program(programs_path / "apt-get", f'{policy}; echo "apt-get $* policy=$?" >> {log}')
    for name in ("env", "install", "mv", "rm", "true"):
        (programs_path / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(programs_path))
    monkeypatch.setattr(install, "install_from_pypi", lambda package: True)
    for server in install.SERVERS:
        monkeypatch.setattr(server, "is_installed", lambda: False)

    def run(user, ci=""):
        monkeypatch.setattr(os, "geteuid", lambda: user)
        monkeypatch.setenv("CI", ci)
        install.main()
        return log.read_text().splitlines()

    return run


def test_a_laptop_gets_its_servers_from_conda_forge_alone(run_installer):
    commands = run_installer(USER_ID)

    assert {command.split()[0] for command in commands} == {"micromamba"}
    assert [command.split()[-1] for command in commands] == [
        *("postgresql", "redis-server", "rabbitmq-server", "mysql-server", "pgbouncer")
    ]


@pytest.mark.parametrize(("user", "ci"), [(ROOT_ID, ""), (USER_ID, "true")], ids=["root", "ci"])
@pytest.mark.parametrize("own_policy", [None, "exit 0"])
def test_apt_starts_no_service(run_installer, policy, user, ci, own_policy):
    if own_policy:
        write_program(policy, own_policy)

    commands = run_installer(user, ci)

    installs = [command for command in commands if command.startswith("apt-get --yes install")]
    assert len(installs) >= len(install.SERVERS)
    assert all(command.endswith("policy=101") for command in installs)
    assert ("sudo" in commands) == (user != ROOT_ID)
    left = [path.read_text() for path in policy.parent.glob("policy-rc*")]
    assert left == (["#!/bin/sh\nexit 0\n"] if own_policy else [])


def test_the_refusal_of_a_killed_run_is_removed(run_installer, policy):
    policy.write_text(install.REFUSAL)

    run_installer(ROOT_ID)

    assert list(policy.parent.glob("policy-rc*")) == []


def test_root_is_told_when_nobody_cannot_reach_a_server(tmp_path, monkeypatch):
    home = tmp_path / "home"
    write_program(home / ".servers/postgresql/bin/postgres")
    home.chmod(0o700)
    monkeypatch.setattr(programs, "CONDA_PREFIXES", home / ".servers")

    monkeypatch.setattr(os, "geteuid", lambda: USER_ID)
    assert Postgres.why_unavailable() is None
    monkeypatch.setattr(os, "geteuid", lambda: ROOT_ID)
    assert f"cannot enter {home}: set TEST_SERVERS_PREFIX" in Postgres.why_unavailable()
