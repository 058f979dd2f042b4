import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_safeguards.operations.formatting import duration, parse_duration, parse_time
from celery_safeguards.utils.timestamps import SECOND


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("0", 0),
        ("90s", 90),
        (" 15 MIN ", 900),
        ("1h30m", 5400),
        ("1H30M", 5400),
        ("1.5 hours", 5400),
        ("1 day, 2 hrs", 93_600),
        ("2 weeks", 1_209_600),
    ],
)
def test_durations_are_read_as_typed(typed, seconds):
    assert parse_duration(typed) == seconds * SECOND


@pytest.mark.parametrize(
    "typed", ["", "30", "-1d", "1 month", "5ms", "nan s", "1h" * 10**6, "9999w"], ids=len
)
def test_a_doubtful_duration_is_refused(typed):
    with pytest.raises(ValueError, match=r"number with a unit|longer than"):
        parse_duration(typed)


@pytest.mark.parametrize("typed", ["6M", "6 M", "1M 2d"])
def test_what_may_be_months_is_refused(typed):
    with pytest.raises(ValueError, match="minutes or months"):
        parse_duration(typed)
    with pytest.raises(ValueError, match="minutes or months"):
        parse_time(f"{typed} ago", 0)


@given(st.integers(0, 10**15))
def test_a_printed_age_can_be_typed_back(age):
    assert 0 <= age - parse_duration(duration(age)) <= max(age / 24, SECOND)
