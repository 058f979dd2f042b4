"""Cutoffs and scopes as people give them to `revoke`."""

from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_safeguards import now, revoke
from celery_safeguards.models import Revocation
from celery_safeguards.scopes import MAX_SCOPE_LENGTH

pytestmark = pytest.mark.django_db

MOMENT = datetime(2020, 1, 31, 9, 30, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    "cutoff",
    [
        MOMENT.astimezone(timezone(timedelta(hours=5, minutes=30))),
        "2020-01-31T09:30:00Z",
        " 2020-01-31t09:30z\n",
        "2020-01-31 09:30:00 UTC",
        "2020-01-31 10:30:00 +0100",
        "2020-01-31T04:30:00.000-05:00",
        1580463000,
        1580463000.0,
        "1580463000",
        Decimal("1580463000.000000"),
    ],
)
def test_each_form_names_the_same_moment(cutoff):
    assert revoke("campaign:1", created_before=cutoff) == MOMENT
    assert Revocation.objects.get().cutoff == 1580463000 * 10**6


@given(st.datetimes(datetime(1971, 1, 1), datetime(2024, 1, 1), timezones=st.just(timezone.utc)))
def test_no_form_loses_a_microsecond(moment):
    for cutoff in (moment, moment.isoformat(), str(moment), moment.timestamp()):
        assert revoke("campaign:1", created_before=cutoff) == moment


@pytest.mark.parametrize(
    ("cutoff", "error", "reason"),
    [
        (datetime(2020, 1, 31), ValueError, "naive"),
        ("2020-01-31T09:30:00", ValueError, "naive"),
        ("2020-01-31", ValueError, "naive"),
        ("20200131", ValueError, "naive|ISO 8601"),
        ("2020-13-45T09:30:00Z", ValueError, "ISO 8601"),
        ("1530", ValueError, "ISO 8601"),
        ("yesterday", ValueError, "ISO 8601"),
        ("", ValueError, "ISO 8601"),
        (float("nan"), ValueError, "epoch seconds"),
        (float("inf"), ValueError, "epoch seconds"),
        (1580463000_000, ValueError, "ahead"),
        (datetime.max.replace(tzinfo=timezone.utc), ValueError, "silence the scope"),
        (date(2020, 1, 31), TypeError, "not date"),
        (timedelta(hours=1), TypeError, "not timedelta"),
        (True, TypeError, "not bool"),
    ],
)
def test_a_doubtful_cutoff_is_refused_with_the_reason(cutoff, error, reason):
    with pytest.raises(error, match=reason):
        revoke("campaign:1", created_before=cutoff)
    assert not Revocation.objects.exists()


def test_a_cutoff_slightly_ahead_counts_as_now():
    before = now()
    assert before < revoke("campaign:1", created_before=before + timedelta(seconds=4)) < now()
    with pytest.raises(ValueError, match="seconds ahead"):
        revoke("campaign:1", created_before=now() + timedelta(seconds=60))


@pytest.mark.parametrize(
    ("scopes", "error", "reason"),
    [
        ([], TypeError, "at least one scope"),
        (["good", ""], ValueError, "empty"),
        ([" "], ValueError, "empty"),
        (["x" * (MAX_SCOPE_LENGTH + 1)], ValueError, "at most 500 characters"),
        (["a\0"], ValueError, "NUL"),
        (["\ud800"], ValueError, "surrogate"),
        ([7], TypeError, "not int"),
        ([["a", "b"]], TypeError, "not list"),
    ],
)
def test_a_bad_scope_is_refused_and_nothing_is_revoked(scopes, error, reason):
    with pytest.raises(error, match=reason):
        revoke(*scopes)
    assert not Revocation.objects.exists()
