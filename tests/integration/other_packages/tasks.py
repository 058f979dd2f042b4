from celery_safeguards import safe_task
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
