"""A long-lived Django process that runs the functions of `jobs`, or of its adapter, on request."""

import sys
import traceback
from multiprocessing.connection import Connection

import django

from tools.benchmarks.project import celery  # noqa: F401


def serve(driver: Connection) -> None:
    django.setup()
    from tools.benchmarks.project import jobs

    while True:
        name, arguments, options = driver.recv()
        try:
            job = getattr(jobs, name, None) or getattr(jobs.adapter, name)
            driver.send((job(*arguments, **options), None))
        except Exception:
            driver.send((None, traceback.format_exc()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
