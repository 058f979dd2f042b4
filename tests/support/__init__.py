"""The test harness. Only `fixtures`, `nodes` and `skips` depend on pytest."""
