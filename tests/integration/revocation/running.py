"""Letting a worker go through what is queued."""

from uuid import uuid4


def drain(site, generations=1):
    """Wait for a worker of one process to finish the queue, and so many rounds of offspring."""
    for _ in range(generations):
        marker = uuid4().hex
        site.client.send_task("note", marker)
        site.ledger.wait_for("note", value=marker)
    return site.ledger.values("sent")
