from celery import shared_task
from celery.signals import task_revoked
from celery_singleton import Singleton

from celery_safeguards import safe_task, signals
from tests.project.config import config
from tests.project.probes import pause_at, record


@safe_task(scope="campaign:{campaign}")
def send(campaign, label=None, *_):
    record("sent", label)


@safe_task(scope="campaign:{campaign}")
def routed(campaign):
    pass


@safe_task(scope="campaign:{campaign}", once=True)
def charge(campaign):
    raise ValueError("declined")


@safe_task(scope="campaign:{campaign}", base=Singleton)
def single(campaign):
    pass


@shared_task
def plain(*args):
    pass


def _scope_at_a_gate(campaign, label):
    """A sweep calls this for each unstamped message, and so can be held in mid-copy."""
    if label == "gate":
        pause_at("judging")
    return f"campaign:{campaign}"


@safe_task(scope=_scope_at_a_gate)
def gated(campaign, label):
    pass


class Trap:
    def __reduce__(self):
        return record, ("unpickled",)


def note_skip(sender, task_id, queue, cause, **_):
    record("skipped", str(task_id), queue=queue, cause=cause)


def note_revoked(request, **_):
    if "gate" in (request.args or ()):
        pause_at("ending")
    record("revoked", str(request.id))


if config.directory:  # Not in pytest's own process.
    signals.skipped.connect(note_skip)
    task_revoked.connect(note_revoked)
