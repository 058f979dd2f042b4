from contextlib import suppress
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_safeguards.operations.signatures import parameters


def task(text, options=""):
    return f"@safe_task({options})\ndef send({text}): ...\n"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("a", "a, b", "b is a new required parameter.\n  Calls without it would be parked"),
        ("a, **kw", "a, *, b, **kw", "b is a new required parameter"),
        ("a, b=1", "a, b", "b has lost its default"),
        ("a, b=1", "a", "b was dropped.\n  Calls that pass it would be parked"),
        ("a, b=1, **kw", "a, **kw", "Calls that pass it by position would be parked"),
        ("a, *, b=1, **kw", "a, **kw", "among the further arguments. Nothing notices"),
        ("a, b", "b, a", "would give b the value that was meant for a. Nothing notices"),
        ("a, b=1", "a, c=1, b=1", "Calls with 2 or more positional arguments would give c"),
        ("a, *rest", "a, b=1, *rest", "give b the value that was meant for *rest"),
        ("a", "b", "a was renamed to b.\n  Calls that pass it by keyword would be parked"),
        ("a=1, **kw", "b=1, **kw", "would run with the default of b. Nothing notices"),
        ("a, b", "a, *, b", "b is keyword-only.\n  Calls that pass it by position"),
        ("a", "a, /", "a is positional-only.\n  Calls that pass it by keyword would fail"),
        ("a, *rest", "a", "*rest was dropped"),
        ("a, **kw", "a", "**kw was dropped"),
    ],
)
def test_a_change_that_breaks_a_call(releases, old, new, words):
    releases.write(task(old))
    assert words in releases.check(task(new), fails=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a", "a, b=1"),
        ("a", "a=1"),
        ("a, *rest", "a, *rest, b=1"),
        ("a, /", "b, /"),
        ("a, /", "a"),
        ("a, *, b", "a, b"),
        ("a, *, b", "a, **ignored"),
        ("a, b", "a, *args, **kwargs"),
        ("*args, **kwargs", "*rest, **options"),
    ],
)
def test_a_safe_change_only_dates_the_file(releases, old, new):
    releases.write(task(old))
    assert "is out of date" in releases.check(task(new))


WRAPPER = """
def logged(function):
    @wraps(function)
    def wrapper(*args, quiet=False, **kwargs): ...
    return wrapper

def by_id(function):
    @wraps(function)
    def wrapper(order_id): ...
    return wrapper
"""


@pytest.mark.parametrize(
    "source",
    [
        task("a: int, *, quiet=True, b: str = 'x'"),
        task("self, a, *, b=1, quiet=1", "bind=True"),
        task("self, a, *, b=1, quiet=1", "bind=True, autoretry_for=[OSError]"),
        task("a, *, b=1, quiet=1", "autoretry_for=[OSError], typing=False"),
        WRAPPER + "@safe_task\n@logged\ndef send(a, *, b=1): ...",
        WRAPPER + "@safe_task(bind=True)\n@logged\n@logged\ndef send(self, a, *, b=1): ...",
        """
        class Send(app.Task):
            name = "shop.tasks.send"
            def run(self, a, *, b=1, quiet=1): ...
        app.register_task(Send())
        """,
    ],
)
def test_what_no_message_can_tell_is_no_change(releases, source):
    releases.write(task("a, *, b=1, quiet=False"))
    assert "is up to date" in releases.check(source)


def test_a_wrapper_with_parameters_of_its_own_is_what_messages_must_fit(releases):
    releases.write(WRAPPER + "@safe_task\n@by_id\ndef send(order, customer): ...")
    assert '"parameters": "order_id"' in releases.path.read_text()


def test_tasks_that_hide_changes_from_the_worker_are_listed_and_still_checked(releases):
    others = """
@safe_task
def plain(a, *rest): ...
@safe_task
def takes_all(a, **kwargs): ...
@safe_task(typing=False)
def untyped(a): ...
"""
    releases.write(WRAPPER + others + "@safe_task\n@logged\ndef wrapped(a): ...")

    out = releases.check(WRAPPER + others + "@safe_task\n@logged\ndef wrapped(a, b): ...", True)

    assert "In 3 of 4 tasks, **kwargs" in out
    assert ":\n  shop.tasks.takes_all\n  shop.tasks.untyped\n  shop.tasks.wrapped\n\n" in out
    assert "Calls without it would fail with a TypeError" in out


@st.composite
def signatures(draw):
    names = draw(st.lists(st.sampled_from("abcd"), unique=True, max_size=3))
    slash, star = sorted(draw(st.integers(0, len(names))) for _ in range(2))
    required = draw(st.integers(0, star))
    words = [name if at < required else f"{name}=..." for at, name in enumerate(names[:star])]
    words[slash:slash] = ["/"] * bool(slash)
    words += ["*args"] if draw(st.booleans()) else ["*"] * bool(names[star:])
    words += [name + draw(st.sampled_from(["", "=..."])) for name in names[star:]]
    return ", ".join(words + ["**kwargs"] * draw(st.booleans()))


def outcomes(text, calls):
    """By Python itself: each call that fits, with the parameter that each value lands in."""
    function, fitting = eval(f"lambda {text}: locals()"), {}
    for count, keywords in calls:
        with suppress(TypeError):
            bound = function(*range(count), **{name: name for name in keywords})
            fitting[count, keywords] = {
                value: name for name, value in bound.items() if isinstance(value, int | str)
            }
    return fitting


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(signatures(), signatures())
def test_a_break_is_reported_if_and_only_if_a_call_goes_wrong(old_text, new_text):
    old, new = parameters.load(old_text), parameters.load(new_text)
    assert parameters.dump(old) == old_text
    unnamed = {name for name, p in old.parameters.items() if p.kind is p.POSITIONAL_ONLY}
    names = [name for name in "abcd" if name in old.parameters.keys() - unnamed] + ["other"]
    calls = [(n, each) for n in range(5) for size in range(5) for each in combinations(names, size)]
    before, after = outcomes(old_text, calls), outcomes(new_text, calls)

    def goes_wrong(call):
        if call not in after:
            return True
        for value in [*range(call[0]), *call[1]]:
            was, now = before[call].get(value), after[call].get(value)
            is_renamed = was in unnamed - new.parameters.keys() and now not in old.parameters
            is_ignored = now is None and was not in new.parameters
            if was != now and not (is_renamed or is_ignored):
                return True
        return False

    # A value that an old `**kwargs` swallows does not go wrong here, but is reported.
    found = list(parameters.breaks(old, new))
    certain = [each for each in found if not (each.silently and "dropped" in each.change)]
    assert bool(certain) == any(map(goes_wrong, before)), found
