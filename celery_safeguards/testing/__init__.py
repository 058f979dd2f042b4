"""Helpers for your own tests. They need no broker, no worker and no transactional test case."""

from celery_safeguards.testing.capture import CapturedTasks, CaptureTasksMixin, capture_tasks
from celery_safeguards.testing.enqueued import EnqueuedTask

__all__ = ["CaptureTasksMixin", "CapturedTasks", "EnqueuedTask", "capture_tasks"]
