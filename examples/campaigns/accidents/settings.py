from accidents import variants
from mysite.settings import *  # noqa: F403
from mysite.settings import INSTALLED_APPS

DEBUG = False
INSTALLED_APPS = [name for name in INSTALLED_APPS if not name.startswith("django.")]
MIDDLEWARE = []
ROOT_URLCONF = None
EMAIL_BACKEND = "accidents.witness.MailLog"
CELERY_IMPORTS = ["accidents.witness", "campaigns.actions"]

variants.apply(INSTALLED_APPS)
