"""Turns on OpenTelemetry and Sentry, both in memory."""

import sentry_sdk
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from celery_safeguards import safe_task
from tests.project.probes import record


class InMemory(Transport):
    envelopes = []

    def capture_envelope(self, envelope):
        self.envelopes.append(envelope)


spans = InMemorySpanExporter()
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
tracer = provider.get_tracer(__name__)
CeleryInstrumentor().instrument(tracer_provider=provider)
sentry_sdk.init(
    dsn="http://key@127.0.0.1/1",
    transport=InMemory,
    traces_sample_rate=1,
    default_integrations=False,
    integrations=[CeleryIntegration()],
)


def trace_ids():
    sentry = sentry_sdk.get_traceparent().partition("-")[0]
    return [trace.get_current_span().get_span_context().trace_id, sentry]


@safe_task(scope="traced")
def report_trace():
    record("trace", trace_ids())
