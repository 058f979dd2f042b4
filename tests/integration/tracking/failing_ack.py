"""Imported by a worker, this has its first ack raise, as one may just after a reconnect."""

from celery.worker.request import Request

_acknowledge = Request.acknowledge


def acknowledge(request):
    Request.acknowledge = _acknowledge
    _acknowledge(request)
    raise TimeoutError


Request.acknowledge = acknowledge
