"""A gate in the audit, once it has read which workers there are."""

from celery.signals import worker_init

from tests.project.probes import pause_at, record


@worker_init.connect
def add_gate(**_):
    from celery_safeguards.worker import census

    holdings = census.holdings

    def paused(*args):
        record("census")
        pause_at("census")
        return holdings(*args)

    census.holdings = paused
