from celery.signals import task_prerun

from tests.project.probes import pause_at


@task_prerun.connect
def pause_before_the_check(**_):
    pause_at("prerun")
