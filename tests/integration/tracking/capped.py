import os

from celery_safeguards.worker import retention

retention.MAX_ROWS = int(os.environ["CAP"])
