"""The two ways to run something on a thread: once (`Job`), or again and again (`Background`).

`threading` and `time` are looked up at each use, since gevent may patch them after our import.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import copy_context
from typing import Generic, TypeVar, cast

from django.db import Error, connections

from celery_safeguards.compat.django import keep_thread_off_pools
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import describe

R = TypeVar("R", covariant=True)

#: Seconds for which a thread waits for another job.
KEEP_IDLE_FOR = 2
#: Seconds before a loop's next try, after its first failure. Each further failure doubles them.
FIRST_BACK_OFF = 0.5
MAX_BACK_OFF = 4

# No outage raises these.
_MISTAKES = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)


class PerProcess(Generic[R]):
    """One value for each process and key. It goes by the process id, as uWSGI runs no fork hooks.

    A parent's values are kept: closing or collecting its connections would end its sessions.
    """

    def __init__(self, make: Callable[..., R]) -> None:
        self._make = make
        self._made: dict[tuple[Hashable, ...], R] = {}

    def __call__(self, *key: Hashable) -> R:
        in_process = (os.getpid(), *key)
        if in_process not in self._made:
            self._made.setdefault(in_process, self._make(*key))
        return self._made[in_process]

    def all(self) -> list[R]:
        return [value for (pid, *_), value in self._made.copy().items() if pid == os.getpid()]


def are_available() -> bool:
    """Not while Python exits, nor in uWSGI's master, where a thread can hang later workers."""
    uwsgi = sys.modules.get("uwsgi")
    is_master = uwsgi is not None and hasattr(uwsgi, "worker_id") and not uwsgi.worker_id()
    return threading.main_thread().is_alive() and not is_master


class Job(Generic[R]):
    """One call on another thread. Its caller can stop waiting, and no signal interrupts it.

    Where threads are not available, `start` makes the call itself.
    """

    def __init__(self, work: Callable[[], R]) -> None:
        self._work, self._context = work, copy_context()
        self._value: R | None = None
        self._error: BaseException | None = None
        self.is_started = self.is_done = False
        # Not an Event, whose Python code a signal handler's exception can leave locked.
        self._running = threading.Lock()
        self._running.acquire()

    def start(self, *, delays_exit: bool = False) -> "Job[R]":
        if not are_available():
            self._run()
            self._running.release()
        elif delays_exit or not _hand_to_idle_thread(self):
            _JobThread(self, is_reused=not delays_exit)
        return self

    @property
    def is_running(self) -> bool:
        return self.is_started and not self.is_done

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it is done. One thread at a time may wait."""
        if not self.is_done:
            self._running.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        return self.is_done

    def result(self) -> R:
        self.wait()
        if self._error:
            raise self._error
        return cast(R, self._value)

    def _run(self) -> None:
        self.is_started = True
        try:
            self._value = self._context.run(self._work)
        except BaseException as error:
            self._error = error
        del self._work
        self.is_done = True


class _JobThread:
    def __init__(self, job: Job[object], is_reused: bool) -> None:
        self.next_job: Job[object] | None = job
        self.woken = threading.Lock()
        self._is_reused = is_reused
        threading.Thread(target=self._run, name="safeguards-job", daemon=is_reused).start()

    def _run(self) -> None:
        idle = _idle_threads()
        self.woken.acquire()
        while job := self.next_job:
            self.next_job = None
            job._run()
            if self._is_reused:
                idle.append(self)  # First, so that the caller's next job finds this thread.
            job._running.release()
            del job
            if self._is_reused and not self.woken.acquire(timeout=KEEP_IDLE_FOR):
                try:
                    idle.remove(self)
                except ValueError:  # It was taken at the last moment.
                    self.woken.acquire()


_idle_threads: PerProcess[list[_JobThread]] = PerProcess(list)


def _hand_to_idle_thread(job: Job[object]) -> bool:
    try:
        thread = _idle_threads().pop()
    except IndexError:
        return False
    thread.next_job, job.is_started = job, True
    thread.woken.release()
    return True


class Background:
    """A thread that repeats one step, and outlives its errors.

    `step` returns the seconds until its next call, or None to wait for `wake`.
    """

    def __init__(
        self,
        app: App,
        name: str,
        step: Callable[[], float | None],
        on_stop: Callable[[], None] = lambda: None,
        max_back_off: float = MAX_BACK_OFF,
    ) -> None:
        self._app, self._name, self._step, self._on_stop = app, name, step, on_stop
        self._max_back_off = max_back_off
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"safeguards {name}", daemon=True)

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
        keep_thread_off_pools()
        back_off = FIRST_BACK_OFF
        while not self._stopped.is_set():
            self._woken.clear()
            try:
                pause = self._call_step()
            except (Exception, SystemExit) as error:  # Errbacks and receivers run here.
                template = "The %s is waiting to try again: %s"
                log.once(logging.ERROR, self._name, template, self._name, describe(error))
                if isinstance(error, _MISTAKES):
                    log.unexpected(f"the {self._name}", error)
                self._stopped.wait(back_off)
                back_off = min(2 * back_off, self._max_back_off)
                continue
            back_off = FIRST_BACK_OFF
            if log.resolved(self._name):
                log.logger.info("The %s is working again.", self._name)
            if not self._stopped.is_set():
                self._woken.wait(pause)
        with suppress(Error):
            self._on_stop()

    def _call_step(self) -> float | None:
        try:
            return self._step()
        finally:
            # Errbacks, receivers and result backends may have opened Django's connections.
            with suppress(Error):
                connections.close_all()
