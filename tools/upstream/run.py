"""Fetching Celery's tests, and running them on private servers."""

import json
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from tests.support.environment import ROOT, child_environment
from tests.support.process import Process
from tests.support.servers import Postgres, RabbitMQ, Redis
from tools.upstream.allowed import LEFT_OUT
from tools.upstream.comparison import Results

SCRATCH = ROOT / ".upstream"
# The first two fail on a subscription or a scheduled task that the others leave behind.
MODULES = ("test_redis_backend", "test_inspect", "test_canvas", "test_group_chains", "test_tasks")
PLUGINS = ("celery.contrib.pytest", "pytest_rerunfailures", "pytest_timeout")
RUN_TIMEOUT = 3600


def fetch_tests() -> Path:
    """The folder with the installed Celery's tests, which is downloaded the first time."""
    release = version("celery")
    source = SCRATCH / f"celery-{release}"
    if not source.exists():
        SCRATCH.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=SCRATCH) as download:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            wanted = ["--no-binary=celery", f"--dest={download}", f"celery=={release}"]
            subprocess.run([*pip, *wanted], check=True)
            # Without its `celery` folder, which would hide the installed one.
            kept = (f"{source.name}/t/", f"{source.name}/pyproject.toml")
            with tarfile.open(next(Path(download).glob("*.tar.gz"))) as archive:
                members = [member for member in archive if member.name.startswith(kept)]
                archive.extractall(download, members, filter="data")
            Path(download, source.name).rename(source)
    return source


def run(
    source: Path, logs: Path, modes: list[str], broker: str, shards: int, keyword: str
) -> list[Results]:
    """Run every shard of every mode at once, each with its own database, broker and back end."""
    # Older releases of Celery lack some of the files.
    files = [path for name in MODULES for path in source.glob(f"t/integration/{name}.py")]
    command = [
        *(sys.executable, "-m", "pytest", *files, "-k", keyword, "--verbose", "--durations=10"),
        *(f"-p{name}" for name in (*PLUGINS, "tools.upstream.plugin", "no:cacheprovider")),
        *(f"--deselect={test}" for test in LEFT_OUT),
    ]
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres())
        rabbitmq = stack.enter_context(RabbitMQ()) if broker == "rabbitmq" else None
        postgres.create_database("migrated")
        subprocess.run(
            [sys.executable, "-m", "django", "migrate", "--verbosity=0", "--skip-checks"],
            env=_environment(postgres, "migrated", mode="all-tasks"),
            check=True,
        )

        def start(mode: str, shard: int) -> Process:
            name = f"{mode}-{shard}"
            postgres.create_database(name, template="migrated")
            # A whole server, since the tests use database 0 and count the server's channels.
            redis = stack.enter_context(Redis())
            broker_url = redis.url
            if rabbitmq:
                rabbitmq.create_vhost(name)
                broker_url = rabbitmq.url.removesuffix("/") + name
            records = logs / f"{name}.jsonl"
            records.touch()
            environment = _environment(
                postgres,
                name,
                mode=mode,
                shard=shard,
                shards=shards,
                records=str(records),
                addresses=[(each.host, each.port) for each in (postgres, redis, rabbitmq) if each],
            ) | {
                "PYTEST_ADDOPTS": "",
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "TEST_BROKER": broker_url,
                "TEST_BACKEND": redis.url,
                "REDIS_HOST": redis.host,
                "REDIS_PORT": str(redis.port),
                "WORKER_LOGLEVEL": "INFO",  # Some tests read the worker's log.
            }
            process = Process(command, logs / f"{name}.log", cwd=source, env=environment)
            stack.callback(process.kill)
            process.start()
            return process

        started = {mode: [start(mode, shard) for shard in range(shards)] for mode in modes}
        return [_wait_for(mode, processes) for mode, processes in started.items()]


def _environment(postgres: Postgres, database: str, **options: object) -> dict[str, str]:
    login = {"HOST": postgres.host, "PORT": postgres.port, "USER": postgres.user, "NAME": database}
    return child_environment() | {
        "DJANGO_SETTINGS_MODULE": "tools.upstream.settings",
        "UPSTREAM": json.dumps({"database": login, **options}),
    }


def _wait_for(mode: str, processes: list[Process]) -> Results:
    results = Results(mode)
    for process in processes:
        exit_code = process.wait(RUN_TIMEOUT)
        lines = process.log.with_suffix(".jsonl").read_text().splitlines()
        results.add_shard(process.name, map(json.loads, lines), exit_code)
    return results
