"""A thread that repeats one job, and outlives its errors."""

import logging
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread

from celery import Celery
from django.db import Error, connections

from celery_safeguards.db.connections import keep_thread_off_django_pool
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe

RETRY_AFTER = 0.5


class Background:
    """`job` returns the seconds until its next turn, or None to wait for `wake`."""

    def __init__(
        self,
        app: Celery,
        name: str,
        job: Callable[[], float | None],
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._app, self._name, self._job, self._on_stop = app, name, job, on_stop
        self._woken, self._stopped = Event(), Event()
        self._thread = Thread(target=self._run, name=f"safeguards {name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def join(self, timeout: float) -> None:
        self._thread.join(max(timeout, 0))

    def _run(self) -> None:
        self._app.set_current()
        keep_thread_off_django_pool()
        while not self._stopped.is_set():
            self._woken.clear()
            try:
                pause = self._job()
            except (Exception, SystemExit) as error:  # Errbacks and receivers run here.
                template = "The %s is waiting to try again: %s"
                log.once(logging.ERROR, self._name, template, self._name, describe(error))
                self._stopped.wait(RETRY_AFTER)
                continue
            finally:
                # Errbacks, receivers and result backends may have opened Django's connections.
                with suppress(Error):
                    connections.close_all()
            if log.resolved(self._name):
                log.logger.info("The %s is working again.", self._name)
            if not self._stopped.is_set():
                self._woken.wait(pause)
        with suppress(Error):
            self._on_stop()
