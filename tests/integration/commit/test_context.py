"""A task has its caller's context, and a project's own classes keep working."""

import contextlib

import pytest
from django.db import connection, transaction

from tests.integration.commit.helpers import (
    commit_call,
    left_to_the_relay,
    queued,
    rolled_back,
    rows,
)

pytestmark = pytest.mark.corner


@pytest.mark.deployment(tasks=["tests.integration.commit.traced"])
def test_traces_continue_from_the_call(site):
    @site.run
    def expected():
        import sentry_sdk

        from tests.integration.commit import traced

        expected = []
        for path in (contextlib.nullcontext, left_to_the_relay):
            # The commit comes after the trace has ended, as with ATOMIC_REQUESTS.
            with path(), transaction.atomic(), sentry_sdk.isolation_scope():
                sentry_sdk.new_trace()
                with (
                    sentry_sdk.start_span(name="view"),
                    traced.tracer.start_as_current_span("view"),
                ):
                    traced.report_trace.delay()
                    expected.append(traced.trace_ids())
        with rolled_back():
            traced.report_trace.delay()
        names = [span.name for span in traced.spans.get_finished_spans()]
        assert names.count(f"apply_async/{traced.report_trace.name}") == 3
        return expected

    assert all(ours != theirs for ours, theirs in zip(*expected, strict=True))
    site.start_worker(pool="solo")
    site.ledger.wait_for("trace", 2)
    assert site.ledger.values("trace") == expected


@pytest.mark.deployment(
    tasks=["tests.integration.commit.tenancy.tasks"],
    database_settings={"ENGINE": "django_tenants.postgresql_backend"},
    settings={
        "INSTALLED_APPS": [
            *("django_tenants", "tests.integration.commit.tenancy", "celery_safeguards"),
            *("django.contrib.contenttypes", "tests.project"),
        ],
        "SHARED_APPS": ["django_tenants", "tests.integration.commit.tenancy", "celery_safeguards"],
        "TENANT_APPS": ["tests.project"],
        "TENANT_MODEL": "tenancy.Tenant",
        "TENANT_DOMAIN_MODEL": "tenancy.Domain",
        "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
    },
)
def test_a_task_has_the_tenant_of_its_call(site):
    for schema in ("ada", "bob"):
        site.database.execute(f"CREATE SCHEMA {schema}")

    @site.run
    def _():
        from django_tenants.utils import schema_context

        from tests.integration.commit.tenancy.tasks import report_schema

        with transaction.atomic():
            for schema in ("ada", "bob"):
                with schema_context(schema):
                    report_schema.delay("direct")
        with schema_context("ada"), left_to_the_relay(), transaction.atomic():
            connection.cursor().execute("SELECT 1")  # Sets the search path.
            report_schema.delay("relayed")

    assert rows(site) == ["waiting"]
    site.start_worker()
    site.ledger.wait_for("schema", 3)
    assert site.ledger.values("schema") == [
        ["direct", "ada"],
        ["direct", "bob"],
        ["relayed", "ada"],
    ]


@pytest.mark.deployment(
    tasks=["tests.integration.commit.customized"],
    app_options={
        "task_cls": "tests.integration.commit.own_classes:Labelling",
        "amqp": "tests.integration.commit.own_classes:Auditing",
    },
)
def test_a_projects_own_classes_keep_working(site):
    @site.run
    def _():
        from tests.integration.commit.customized import with_base, with_task_cls

        with rolled_back():
            with_base.delay("rolled back")
        commit_call(with_base, "swallowed")
        commit_call(with_task_cls, "sent")
        commit_call(with_base, "sent")

    assert queued(site, "audit") == ["with_task_cls", "with_base"]
    site.start_worker(pool="solo")
    site.ledger.wait_for("headers", 2)
    assert site.ledger.values("headers") == [["task_cls", "seen"], ["base", "seen"]]
    assert site.ledger.values("before_start") == ["task_cls", "base"]
