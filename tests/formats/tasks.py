"""The tasks that the frozen messages name. Their names and parameters must not change."""

from celery_singleton import Singleton

from celery_safeguards import safe_task
from tests.project.probes import RELEASE, pause_at, record


@safe_task(name="echo", bind=True)
def echo(self, *args, **kwargs):
    record("ran", repr((args, kwargs)), eta=self.request.eta, tenant=self.request.get("tenant"))
    return "echoed"


@safe_task(name="scoped", scope=["campaign:{campaign}", "tenant:Ünï"])
def scoped(campaign):
    record("ran", repr(campaign))


@safe_task(name="locking", scope="campaign:{campaign}", base=Singleton)
def locking(campaign):
    record("ran", repr(campaign))


@safe_task(name="once", once=True)
def once(value):
    record("ran", repr(value))


@safe_task(name="eventful", bind=True, max_retries=1)
def eventful(self, fate):
    pause_at(fate)
    if fate == "errored":
        raise ValueError
    if fate == "passed":
        raise self.retry(countdown=0, queue="unread")


if RELEASE == "new":

    @safe_task(name="novelty")
    def novelty(value, *, flag=False):
        record("ran", repr((value, flag)))
