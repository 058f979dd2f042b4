"""A worker that looks at unread queues every second."""

from celery_safeguards.relay.unread import UnreadQueues

note_if_due = UnreadQueues.note_if_due


def note_now(self):
    self._next_look = 0
    note_if_due(self)


UnreadQueues.note_if_due = note_now
