from django.conf import settings
from procrastinate.contrib.django import app
from procrastinate.contrib.django.models import ProcrastinateJob

from tools.benchmarks.project import starts

noted = app.task(name="noted")(starts.note)
hanging = app.task(name="hanging")(starts.note_and_hang)


@app.periodic(cron=settings.RETRY_STALLED_CRON)
@app.task(name="retry_stalled", queueing_lock="retry_stalled")
async def retry_stalled(timestamp: int) -> None:
    """Without such a task, which its manual advises, a dead worker's jobs never run again."""
    for job in await app.job_manager.get_stalled_jobs():
        await app.job_manager.retry_job(job)


SENDERS = {
    "noted": lambda serial: noted.defer(serial=serial),
    "hanging": lambda serial: hanging.defer(serial=serial),
}


def unfinished() -> int:
    return ProcrastinateJob.objects.exclude(status="succeeded").count()
