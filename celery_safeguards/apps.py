from importlib import import_module

from django.apps import AppConfig
from django.core.checks import register

from celery_safeguards import checks
from celery_safeguards.compat import patches
from celery_safeguards.producer import hooks
from celery_safeguards.revocation import by_id


class SafeguardsConfig(AppConfig):
    name = "celery_safeguards"
    verbose_name = "Celery safeguards"

    def ready(self) -> None:
        register(checks.check_settings)
        register(checks.check_bootstep)
        register(checks.check_tenants)
        register(checks.check_hooks)
        hooks.install()
        hooks.install_if_all_tasks()
        patches.REVOKE.install(by_id.revoke)
        import_module("celery_safeguards.tasks")
