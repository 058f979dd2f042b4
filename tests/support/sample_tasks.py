"""The task module of the harness's own tests."""

from celery import shared_task

from tests.project.probes import RELEASE, record

if RELEASE == "new":

    @shared_task
    def added_in_new_release():
        record("added")
