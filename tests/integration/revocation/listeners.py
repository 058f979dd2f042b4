from celery.signals import task_revoked

from celery_safeguards import signals
from tests.project.probes import record


@task_revoked.connect
def note_celerys_signal(sender, request, terminated, expired, **_):
    record("task_revoked", [sender.name, request.id, terminated, expired])


def note_our_signal(sender, task_id, cause, reason, **_):
    record("skipped", [sender, task_id, cause], reason=reason)


def note_revocation(scope, cutoff, **_):
    record("revoked", [scope, cutoff.isoformat()])


signals.skipped.connect(note_our_signal)
signals.revoked.connect(note_revocation)
