import random

import pytest

from celery_safeguards.utils.text import printable, readable, readable_stored

PERSIAN = "\u0645\u06cc\u200c\u0631\u0648\u0645"
FAMILY = "\U0001f468\u200d\U0001f469\u200d\U0001f467"
SCOTLAND = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"


@pytest.mark.parametrize(
    "text", [PERSIAN, "PDF\u200c\u0647\u0627", FAMILY, SCOTLAND, "\U0001fae9", ""]
)
def test_words_and_emoji_are_shown_as_they_are(text):
    assert readable(f"shop:{text}") == f"shop:{text}"
    assert readable_stored(printable(text)) == text


@pytest.mark.parametrize("hidden", "\x00\n\x1b\x9b\u202e\u2066\u200b\u200c\u200d\ud800\U000e0067")
def test_controls_overrides_and_joiners_that_join_nothing_are_escaped(hidden):
    text = f"a{hidden}b"
    assert readable(text) == readable_stored(printable(text)) == ascii(text)[1:-1]


def test_an_escape_that_somebody_typed_stays_as_typed():
    assert readable(printable(PERSIAN)) == printable(PERSIAN) != PERSIAN


def test_long_names_keep_both_ends_and_differ_wherever_they_differed():
    names = [f"shop.{'x' * 200}{middle}{'x' * 200}.send" for middle in "ab"]
    first, second = (readable(name, 60) for name in names)
    assert first != second
    assert first.startswith("shop.x")
    assert first.endswith("x.send")
    assert "…" in first


def test_any_text_fits_its_limit_and_holds_no_control():
    rng = random.Random(1)
    for _ in range(2000):
        text = "".join(rng.choices("aب\u200c\u202e\x1b\n\U0001f468", k=rng.randrange(80)))
        limit = rng.randrange(60)
        shown = readable(text, limit)
        assert len(shown) <= limit
        assert shown.replace("\u200c", "").isprintable()
        assert shown == readable(text, 1000) or "…" in shown or not limit
