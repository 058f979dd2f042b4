"""What the workers really did, in files."""

import os
import signal
from collections import Counter

from celery import shared_task
from django.conf import settings
from django.core.mail.backends.base import BaseEmailBackend
from kombu.transport import sqlalchemy

MAIL_LOG = settings.DATA_DIR / "mail.log"
#: The worker that is about to mail the address in this file is killed.
LAST_MAIL = settings.DATA_DIR / "last-mail"

# This transport takes no option for it, and would sleep a second at each step of the demo.
sqlalchemy.Transport.polling_interval = 0.05


class MailLog(BaseEmailBackend):
    def send_messages(self, email_messages):
        if LAST_MAIL.exists() and LAST_MAIL.read_text() == email_messages[0].to[0]:
            LAST_MAIL.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        with MAIL_LOG.open("a") as log:
            log.writelines(f"{message.to[0]}\n" for message in email_messages)
        return len(email_messages)


def mail_by_address() -> Counter[str]:
    return Counter(MAIL_LOG.read_text().split() if MAIL_LOG.exists() else ())


@shared_task
def leave_mark(name: str) -> None:
    (settings.DATA_DIR / name).touch()
