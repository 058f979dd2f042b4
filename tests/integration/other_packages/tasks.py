from celery_safeguards import safe_task
from tests.project.config import config
from tests.project.probes import RELEASE, pause_at, record


@safe_task(name="job", scope="order:{value}")
def job(value):
    record("started", value)
    pause_at(value)
    return value


@safe_task(name="gather")
def gather(values):
    return values


if RELEASE == "new":

    @safe_task(name="newer")
    def newer():
        record("newer")


@safe_task(name="breaks_once")
def breaks_once():
    if not (config.directory / "broke").exists():
        (config.directory / "broke").touch()
        raise ValueError
    return "mended"
