from celery_safeguards.testing.fixtures import captured_tasks

__all__ = ["captured_tasks"]
