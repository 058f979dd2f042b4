"""For development. With no CAMPAIGNS_* variable set, the project needs no server."""

import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from django.core.exceptions import ImproperlyConfigured

DATA_DIR = Path(os.environ.get("CAMPAIGNS_DATA_DIR") or Path(__file__).parent.parent)

DEBUG = True
SECRET_KEY = "only-for-the-example"
ROOT_URLCONF = "mysite.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "celery_safeguards",
    "campaigns",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

if database_url := os.environ.get("CAMPAIGNS_DATABASE_URL"):
    url = urlsplit(database_url)
    if url.scheme not in ("postgres", "postgresql"):
        raise ImproperlyConfigured(
            "CAMPAIGNS_DATABASE_URL must look like postgresql://user:password@host:5432/name."
        )
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": unquote(url.path.lstrip("/")),
        "USER": unquote(url.username or ""),
        "PASSWORD": unquote(url.password or ""),
        "HOST": url.hostname or "",
        "PORT": url.port or "",
    }
else:
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA_DIR / "db.sqlite3",
        # Several processes share the file: writers queue up, and readers never wait.
        "OPTIONS": {
            "init_command": "PRAGMA journal_mode=WAL",
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
        },
    }
DATABASES = {"default": database}

if broker_url := os.environ.get("CAMPAIGNS_BROKER_URL"):
    CELERY_BROKER_URL = broker_url
else:
    CELERY_BROKER_URL = f"sqla+sqlite:///{DATA_DIR / 'broker.sqlite3'}"
    CELERY_BROKER_TRANSPORT_OPTIONS = {"connect_args": {"timeout": 30}}

CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
# A task whose worker dies is delivered again.
CELERY_TASK_ACKS_LATE = True
CELERY_TASK_REJECT_ON_WORKER_LOST = True
CELERY_TASK_ROUTES = {
    "campaigns.tasks.send_*": {"queue": "fast"},
    "celery_safeguards.tasks.revoke_scope": {"queue": "slow"},
}
