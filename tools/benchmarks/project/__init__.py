"""What each contender runs inside `tests.project`. It imports only the contender it is given."""

from typing import Any


def run_job(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Run a function of `jobs`, or of the contender's adapter."""
    from tools.benchmarks.project import jobs  # It needs Django, which the driver has not set up.

    return jobs.find(name)(*arguments, **options)
