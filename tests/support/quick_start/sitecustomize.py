"""Starting processes is most of the suite's time, so each one skips two kinds of idle work."""

import gc
import sys
from types import SimpleNamespace

#: About as many objects as the imports make. They are no garbage.
IMPORTED = 150_000
USUAL = gc.get_threshold()


def collect_as_usual(phase, info):
    gc.callbacks.remove(collect_as_usual)
    gc.set_threshold(*USUAL)


gc.set_threshold(IMPORTED)
gc.callbacks.append(collect_as_usual)

# Every `celery` command imports the prompt of `celery amqp repl`.
sys.modules["click_repl"] = SimpleNamespace(register_repl=lambda group: None)
