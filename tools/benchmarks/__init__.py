"""Speed beside stock Celery and other outboxes. `python -m tools.benchmarks --help` says how."""
