"""Speed beside stock Celery and other outboxes. `python -m benchmarks --help` says how."""
