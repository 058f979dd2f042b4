"""The far end of `tests.support.producer`."""

import faulthandler
import logging
import os
import pickle
import signal
import sys
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection

import django

from tests.project import app, time_outs
from tests.support import shipping


def main() -> None:
    connection = Connection(int(os.environ["TEST_PRODUCER_SOCKET"]))
    os.set_inheritable(connection.fileno(), False)
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s: %(levelname)s] %(message)s")
    faulthandler.register(signal.SIGUSR1)
    django.setup()
    # Not Celery's loader: it would run the system checks, which a web process does not.
    for module in ("tests.project.tasks", *app.conf.imports):
        import_module(module)
    time_outs.lengthen()
    while True:
        connection.send_bytes(answer(connection.recv_bytes()))


def answer(request: bytes) -> bytes:
    try:
        function, args, kwargs = pickle.loads(request)
        value = function(*args, **kwargs)
        let_notes_be_written()
        return shipping.dumps((value, None))
    except BaseException as error:  # pytest's failures are not Exceptions.
        return shipping.dumps((portable(error), traceback.format_exc()))


def let_notes_be_written() -> None:
    """A busy caller notes in batches what the broker has. Tests look at the table after that."""
    if records := sys.modules.get("celery_safeguards.relay.records"):
        deadline = time.monotonic() + 3  # The database may be away.
        while any(each._sent for each in records.of.all()) and time.monotonic() < deadline:
            time.sleep(0.005)


def portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(shipping.dumps(error))
    except Exception:
        return AssertionError(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
