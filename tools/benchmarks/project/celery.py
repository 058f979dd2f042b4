from django.conf import settings
from django.utils.module_loading import import_string

app = import_string(settings.APP_CLASS)(
    "benchmarks", include=["tools.benchmarks.project.tasks", settings.ADAPTER]
)
app.config_from_object("django.conf:settings", namespace="CELERY")

if "celery_safeguards" in settings.INSTALLED_APPS:
    from celery_safeguards import SafeguardsStep

    app.steps["consumer"].add(SafeguardsStep)
