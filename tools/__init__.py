"""Benchmarks, chaos runs and Celery's own tests. They share the harness of `tests/support`."""
