import django
from django_ox.models import OxTask

from tools.benchmarks.project import starts

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


# A worker imports a task by its function's path.
@task
def noted(serial: int) -> None:
    starts.note(serial)


@task
def hanging(serial: int) -> None:
    starts.note_and_hang(serial)


SENDERS = {"noted": noted.enqueue, "hanging": hanging.enqueue}


def unfinished() -> int:
    return OxTask.objects.exclude(status="SUCCESSFUL").count()
