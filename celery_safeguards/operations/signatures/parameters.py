"""A task's parameters, as text, and the changes to them that break a call which used to fit."""

from collections.abc import Callable, Iterator
from inspect import Parameter, Signature, ismethod
from typing import NamedTuple

from celery_safeguards.compat.consumer import has_own_strategy
from celery_safeguards.utils.protocols import Task
from celery_safeguards.utils.signatures import signature

_ARGS, _KWARGS = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Break(NamedTuple):
    change: str
    #: The calls of the recorded release that it breaks.
    calls: str
    #: What such a call does in place of failing, if it still fits.
    silently: str | None
    remedy: str


def declared(task: Task) -> Signature:
    """What a message has to fit: no `self`, no annotations, and `...` for every default."""
    if has_own_strategy(task):  # Its function is not given a message's arguments.
        return load("*args, **kwargs")
    function: Callable[..., object] = task.run
    is_bound, of_wrappers = False, list[Parameter]()
    while True:
        if ismethod(function):
            function, is_bound = function.__func__, True
        found = list(signature(function, follow_wrapped=False).parameters.values())
        # A wrapper that takes everything passes it on, but for the keywords that it names.
        wrapped = getattr(function, "__wrapped__", None)
        if wrapped is None or not {_ARGS, _KWARGS} <= {p.kind for p in found}:
            break
        function = wrapped
        of_wrappers += [p for p in found if p.kind is p.KEYWORD_ONLY]
    if is_bound and found and found[0].kind in _POSITIONAL:
        del found[0]
    found += {p.name: p for p in of_wrappers if all(p.name != q.name for q in found)}.values()
    found.sort(key=lambda p: (p.kind, p.name if p.kind is p.KEYWORD_ONLY else ""))
    return Signature(
        [Parameter(p.name, p.kind, default=p.empty if _is_required(p) else ...) for p in found]
    )


def dump(parameters: Signature) -> str:
    return str(parameters)[1:-1].replace("=Ellipsis", "=...")


def load(text: str) -> Signature:
    """Raises ValueError for text that `dump` could not have made."""
    found: list[Parameter] = []
    is_past_star = False
    for word in map(str.strip, text.split(",") if text.strip() else ()):
        if word == "/":
            found = [p.replace(kind=p.POSITIONAL_ONLY) for p in found]
        elif word.startswith("*"):
            is_past_star = True
            if name := word.lstrip("*"):
                found.append(Parameter(name, _KWARGS if word.startswith("**") else _ARGS))
        else:
            name, equals, _ = word.partition("=")
            kind = Parameter.KEYWORD_ONLY if is_past_star else Parameter.POSITIONAL_OR_KEYWORD
            default = ... if equals else Parameter.empty
            # An empty name would be an IndexError.
            found.append(Parameter(name.strip() or "?", kind, default=default))
    return Signature(found)


def renames(old: Signature, new: Signature) -> dict[str, str]:
    """Each name that has gone, with the new name in its position."""
    return {
        before: after
        for before, after in zip(_positions(old), _positions(new), strict=False)
        if before not in _named(new) and after not in _named(old)
    }


def breaks(old: Signature, new: Signature) -> Iterator[Break]:
    """Any call that fits `old` may be in a queue, by position or by keyword."""
    was, now, renamed = _named(old), _named(new), renames(old, new)
    yield from _shifts(old, new)
    for name, before in was.items():
        after = now.get(renamed.get(name, name))
        if after is None:
            yield from _dropped(before, old, new)
        else:
            yield from _changed(before, after, new)
    for name, added in now.items():
        if name not in was and name not in renamed.values() and _is_required(added):
            yield Break(
                f"{name} is a new required parameter",
                "Calls without it",
                None,
                "Give it a default for one release.",
            )
    for kind, stars, what in ((_ARGS, "*", "positional arguments"), (_KWARGS, "**", "keywords")):
        if (variadic := _variadic(old, kind)) and not _variadic(new, kind):
            yield Break(
                f"{stars}{variadic} was dropped",
                f"Calls with further {what}",
                None,
                "Keep it for one release.",
            )


def _shifts(old: Signature, new: Signature) -> Iterator[Break]:
    renamed, rest = renames(old, new), _variadic(old, _ARGS)
    before, after = _positions(old), _positions(new)
    if rest:
        before += [f"*{rest}"] * (len(after) - len(before))
    moves = [
        (position, was, now)
        for position, (was, now) in enumerate(zip(before, after, strict=False), 1)
        if renamed.get(was, was) != now
    ]
    if moves:
        position, was, now = moves[0]
        yield Break(
            f"positions have shifted, from ({dump(old)}) to ({dump(new)})",
            f"Calls with {position} or more positional arguments",
            f"give {now} the value that was meant for {was}",
            "Keep the old order, and make a new parameter keyword-only or put it last.",
        )


def _dropped(before: Parameter, old: Signature, new: Signature) -> Iterator[Break]:
    kinds = [_ARGS] * (before.kind in _POSITIONAL) + [_KWARGS] * (before.kind in _KEYWORD)
    refused = [kind for kind in kinds if not _variadic(new, kind)]
    # To add `**kwargs` in its place is to accept and ignore it. One that was there hides a slip.
    if refused or all(_variadic(old, kind) for kind in kinds):
        how = "" if len(refused) != 1 else " by position" if refused == [_ARGS] else " by keyword"
        yield Break(
            f"{before.name} was dropped",
            f"Calls that pass it{how}",
            None if refused else "run with its value among the further arguments",
            "Accept and ignore it for one release.",
        )


def _changed(before: Parameter, after: Parameter, new: Signature) -> Iterator[Break]:
    name = before.name
    if before.kind in _KEYWORD and (after.name != name or after.kind not in _KEYWORD):
        is_hidden = _variadic(new, _KWARGS) and not _is_required(after)
        is_renamed = after.name != name
        yield Break(
            f"{name} was renamed to {after.name}" if is_renamed else f"{name} is positional-only",
            "Calls that pass it by keyword",
            f"run with the default of {after.name}" if is_hidden else None,
            f"Accept {name}= too for one release."
            + (f" A call by position gives its value to {after.name}." if is_renamed else ""),
        )
    if before.kind in _POSITIONAL and after.kind not in _POSITIONAL:
        is_hidden = _variadic(new, _ARGS) and not _is_required(after)
        yield Break(
            f"{name} is keyword-only",
            "Calls that pass it by position",
            f"run with the default of {name}" if is_hidden else None,
            "First release callers that pass it by keyword.",
        )
    if _is_required(after) and not _is_required(before):
        yield Break(
            f"{name} has lost its default",
            "Calls without it",
            None,
            "Keep the default until a release in which every caller passes it.",
        )


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is parameter.empty


def _named(parameters: Signature) -> dict[str, Parameter]:
    return {name: p for name, p in parameters.parameters.items() if p.kind not in (_ARGS, _KWARGS)}


def _positions(parameters: Signature) -> list[str]:
    return [name for name, p in parameters.parameters.items() if p.kind in _POSITIONAL]


def _variadic(parameters: Signature, kind: int) -> str | None:
    return next((name for name, p in parameters.parameters.items() if p.kind == kind), None)
