"""Every patch, and every private name of Celery, kombu and Django that we use."""
