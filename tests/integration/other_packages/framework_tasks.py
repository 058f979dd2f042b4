"""Tasks of `django.tasks`, or before Django 6.0 of its backport."""

import django

from tests.project.probes import RELEASE, record

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


@task
def job(value):
    record("ran", value)
    return value


if RELEASE == "new":

    @task
    def newer():
        record("newer")

    @task
    def changed(added): ...

else:

    @task
    def changed(): ...
