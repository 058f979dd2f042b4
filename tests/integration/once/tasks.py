from celery_safeguards import safe_task
from tests.project.probes import pause_at, record


@safe_task(once=True, scope="order:{order}")
def charge(order):
    record("charged", order)
    pause_at("charge")


@safe_task
def unguarded(order):
    record("charged", order)


@safe_task(once=True, bind=True)
def retried(self):
    record("try", self.request.retries)
    if self.request.retries < 2:
        raise self.retry(countdown=0)


@safe_task(once=True, track_started=True)
def declined():
    pause_at("declined")
    raise ValueError("declined")


@safe_task(once=True, acks_late=True, reject_on_worker_lost=True)
def redelivered():
    record("began")
    pause_at("redelivered")
