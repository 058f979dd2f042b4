"""Mistakes that `manage.py check` can find."""

from celery import current_app
from django.conf import settings
from django.core import checks
from django.db import connections

from celery_safeguards import conf, discovery
from celery_safeguards.compat import selftest
from celery_safeguards.db.sql import VENDORS


def check_settings(**_: object) -> list[checks.CheckMessage]:
    parsed, problems = conf.parse()
    vendor = connections[parsed.database].vendor
    if vendor not in VENDORS:
        message = (
            f"Database {parsed.database!r} is {vendor}, and celery_safeguards needs PostgreSQL, "
            f"MySQL, MariaDB or SQLite. Name one in {conf.SETTING}['DATABASE']."
        )
        problems.append(conf.Problem("E008", message))
    return [checks.Error(message, id=f"celery_safeguards.{check}") for check, message in problems]


def check_bootstep(**_: object) -> list[checks.CheckMessage]:
    if conf.has_step(current_app):
        return []
    has_app = discovery.has_app()  # It imports the URLconf, which may enable the step.
    if conf.has_step(current_app):
        return []
    if not (modules := discovery.modules_with_step()):
        return [
            checks.Warning(
                "SafeguardsStep is not enabled: workers will throw unknown tasks away, "
                "and will not send what a producer could not.",
                hint='Add app.steps["consumer"].add(SafeguardsStep) to your celery.py, '
                "and import that module in your project's __init__.py.",
                id="celery_safeguards.W001",
            )
        ]
    if has_app:
        return []
    return [
        checks.Warning(
            "Django has not imported your Celery app, so this process has neither its settings "
            "nor its namespace: tasks can go to the wrong broker, and revocations can miss.",
            hint=f"Import {' or '.join(modules)} in your project's __init__.py.",
            id="celery_safeguards.W003",
        )
    ]


def check_tenants(**_: object) -> list[checks.CheckMessage]:
    if not any(app.startswith("celery_safeguards") for app in getattr(settings, "TENANT_APPS", ())):
        return []
    return [
        checks.Error(
            "celery_safeguards is in TENANT_APPS, but workers read only the public schema.",
            hint="List it in SHARED_APPS alone.",
            id="celery_safeguards.E007",
        )
    ]


def check_hooks(**_: object) -> list[checks.CheckMessage]:
    failures = selftest.failures(current_app)
    if not failures:
        return []
    return [checks.Warning(selftest.describe(failures), id="celery_safeguards.W002")]
