"""An errback that Celery calls as a function obeys cutoffs."""

import pytest
from celery import chord, shared_task

from celery_safeguards import revoke, safe_task
from celery_safeguards.testing import capture_tasks

pytestmark = [pytest.mark.corner, pytest.mark.django_db]
called = []


@shared_task
def fail(*_):
    raise ValueError


@safe_task(scope="shop:{shop}")
def on_error(request, exc, traceback, shop):
    called.append(shop)
    tidy(shop=0, reason="by hand")


@safe_task(scope="shop:{shop}")
def tidy(shop, reason):
    called.append(reason)


@pytest.mark.parametrize("is_in_chord", [False, True])
def test_it_counts_as_created_with_its_workflow(is_in_chord, caplog):
    def call(*errbacks):
        last = fail.s()
        for each in errbacks:
            last.link_error(each)
        (chord([fail.s(), tidy.si(9, "member")], last) if is_in_chord else last).delay()

    called.clear()
    with capture_tasks() as captured:
        call(on_error.s(shop=1), tidy.si(1, "immutable"), on_error.s(shop=2))
        revoke("shop:0", "shop:1", created_before=None)
        call(on_error.s(shop=1))
        captured.run(propagate=False)

    assert [each for each in called if each != "member"] == [2, "by hand", 1, "by hand"]
    assert f"Skipped task {on_error.name}" in caplog.text
