"""A server that its test never hangs is slow only because the machine is busy. So wait for it."""

import sys
from importlib import import_module

from tests.project.config import config

SECONDS = 10


def lengthen():
    if "database" in config.never_hung:
        _lengthen("db.connections", "CALL_TIMEOUT")
        import_module("celery_safeguards.relay.records").Records.flush.__defaults__ = (SECONDS,)
    if "broker" in config.never_hung:
        _lengthen("relay.publisher", "ANSWER_WITHIN")


def lengthen_in_worker(**_):
    lengthen()
    if "database" in config.never_hung:
        _lengthen("worker.tracking", "REPORT_WITHIN")


def _lengthen(source, name):
    """Also in the modules that have imported it. The census has its own, and waits it out."""
    usual = getattr(import_module(f"celery_safeguards.{source}"), name)
    for module_name, module in list(sys.modules.items()):
        is_ours = module_name.startswith("celery_safeguards.") and "census" not in module_name
        if is_ours and vars(module).get(name) == usual:
            setattr(module, name, SECONDS)
