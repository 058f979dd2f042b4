"""Celery's own integration tests, with and without the plugin."""
