"""Importing this turns Sentry's Celery integration on, with nowhere to report to."""

import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport


class Discard(Transport):
    def capture_envelope(self, envelope):
        pass


sentry_sdk.init(
    dsn="http://key@127.0.0.1/1",
    transport=Discard,
    traces_sample_rate=1,
    default_integrations=False,
    integrations=[CeleryIntegration()],
)
