import time

from celery import Task, chain, shared_task
from django.db import transaction

from celery_safeguards import is_revoked, revoke, safe_task
from tests.project.probes import RELEASE, pause_at, record

CAMPAIGN = "campaign:{campaign_id}"


@safe_task(scope=CAMPAIGN)
def send(campaign_id, name):
    record("sent", name)


@safe_task(scope=lambda scope: scope)
def send_in(scope, name):
    record("sent", name)


@safe_task(scope=[CAMPAIGN, "tenant:{tenant}"])
def send_for(tenant, campaign_id, name):
    record("sent", name)


@safe_task(scope=CAMPAIGN)
def send_after(result, campaign_id, name):
    record("sent", name)


@shared_task
def plain(value=None, gate="nowhere"):
    pause_at(gate)
    return value


@safe_task(scope=CAMPAIGN if RELEASE == "new" else None)
def newly_scoped(campaign_id, name):
    record("sent", name)


@safe_task(scope=CAMPAIGN)
def fan_out(campaign_id):
    send.delay(campaign_id, "child before the pause")
    pause_at("midway")
    send.delay(campaign_id, "child")
    with transaction.atomic():
        send.delay(campaign_id, "child in a transaction")
    chain(plain.si(), send.si(campaign_id, "child's step")).delay()
    send.apply((campaign_id, "applied"))
    call_send.apply((campaign_id, "child of an applied task"))
    call_send(campaign_id, "child of a called task")
    send.delay(-campaign_id, "child in another scope")
    record("fanned out")


@shared_task
def call_send(campaign_id, name):
    send.delay(campaign_id, name)


@safe_task(scope=CAMPAIGN, bind=True)
def retried(self, campaign_id):
    if self.request.retries:
        return record("sent", "retry")
    pause_at("midway")
    raise self.retry(countdown=0)


@safe_task(scope=CAMPAIGN, bind=True)
def replaced(self, campaign_id):
    pause_at("midway")
    raise self.replace(send.si(campaign_id, "replacement"))


@safe_task(scope=CAMPAIGN)
def restart(campaign_id):
    send.delay(campaign_id, "old work")
    with transaction.atomic():
        send.delay(campaign_id, "old work in a transaction")
        revoke(f"campaign:{campaign_id}")
        send.delay(campaign_id, "new work in a transaction")
    send.delay(campaign_id, "new work")
    record("is revoked", is_revoked())


@safe_task(scope=CAMPAIGN)
def fail_to_restart(campaign_id):
    pause_at("midway")
    with transaction.atomic():
        revoke(f"campaign:{campaign_id}")
        transaction.set_rollback(True)
    send.delay(campaign_id, "after a restart that rolled back")
    record("is revoked", is_revoked())


@shared_task
def restart_another(campaign_id):
    revoke(f"campaign:{campaign_id}")
    send.delay(campaign_id, "namesake of its callback")


@safe_task(scope=CAMPAIGN)
def watch(campaign_id):
    record("is revoked", is_revoked())
    pause_at("midway")
    record("is revoked", is_revoked())


@safe_task(scope=CAMPAIGN, bind=True, max_retries=0)
def describe_request(self, campaign_id, secret):
    request = self.request
    record("ran", [campaign_id, request.retries, request.get("tenant"), request.get("argsrepr")])


@safe_task(scope=CAMPAIGN)
def send_through_child(campaign_id, name):
    pause_at("midway")
    record("is revoked", is_revoked())
    send.delay(campaign_id, name)


@shared_task
def broken():
    raise KeyError


@safe_task(scope=CAMPAIGN)
def alert(campaign_id):
    record("sent", f"alert {campaign_id}")


@safe_task(bind=True)
def restart_by_replacing(self, campaign_id, is_scope_known):
    revoke(f"campaign:{campaign_id}", "campaign:tail")
    last = send.si(campaign_id, "new work") if is_scope_known else send.s("new work")
    return self.replace(plain.si(campaign_id) | last)


_owners = {"order": "tenant:1"}


@safe_task(scope=lambda name: _owners[name], bind=True)
def forget_own_scope(self, name):
    if self.request.retries:
        return record("sent", "retry")
    del _owners[name]
    raise self.retry(countdown=0)


@safe_task(scope="order:{order[id]}")
def process(order):
    record("sent", "step with no scope")


class Annotation:
    def annotate(self, task):
        if task.name.endswith(".send"):
            return {"before_start": lambda task, _, args, kwargs: record("annotated", args[-1])}
        return None


class Calling(Task):
    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)


@safe_task(scope=CAMPAIGN, base=Calling)
def send_by_own_call(campaign_id, name):
    record("sent", name)


@safe_task(scope=CAMPAIGN, base=send_by_own_call.__class__)
def send_as_subclass(campaign_id, name):
    record("sent", name)


@safe_task(time_limit=0.5)
def overruns():
    time.sleep(60)
