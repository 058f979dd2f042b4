"""Scopes: exact text, made from a task's arguments."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from inspect import Parameter, isfunction
from string import Formatter
from typing import Any, TypeAlias

from kombu.utils import json

from celery_safeguards.utils.signatures import signature
from celery_safeguards.utils.text import describe, suggest

ScopeSpec: TypeAlias = str | Callable[..., Any]

MAX_SCOPE_LENGTH = 500
#: Of one task. Past these, the message's headers could outgrow a frame of RabbitMQ's.
MAX_SCOPES = 1000
MAX_SCOPES_BYTES = 50_000
#: Stands for a scope that cannot be known yet. No real scope is empty.
ANY_SCOPE = ""

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def validated(scope: object) -> str:
    if not isinstance(scope, str):
        raise TypeError(f"A scope must be text, like 'campaign:7', not {type(scope).__name__}.")
    if not scope.strip():
        raise ValueError("A scope must not be empty.")
    if len(scope) > MAX_SCOPE_LENGTH:
        raise ValueError(f"A scope has at most {MAX_SCOPE_LENGTH} characters, not {len(scope)}.")
    if _UNSTORABLE.search(scope):
        raise ValueError("A scope must not contain a NUL or a lone surrogate.")
    return str.__str__(scope)


def within_limits(scopes: list[str], task: str) -> list[str]:
    if len(scopes) > MAX_SCOPES:
        raise ValueError(
            f"A task has at most {MAX_SCOPES:,} scopes, and this {task} has {len(scopes):,}."
        )
    if len(scopes) > 1 and (size := len(json.dumps(scopes))) > MAX_SCOPES_BYTES:
        raise ValueError(
            f"A task's scopes take at most {MAX_SCOPES_BYTES:,} bytes as JSON, and those of this "
            f"call of {task} take {size:,}."
        )
    return scopes


def _as_delivered(value: Any) -> Any:
    """An argument as the worker will see it, so that both ends make the same scope."""
    if type(value) in (str, int):
        return value
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return value.value if isinstance(value, Enum) else value


def _positional_as_called(function: Any, names: Sequence[str], bind: bool) -> list[str] | None:
    """A decorator may supply an argument. If its wrapper names the others, those count."""
    while isfunction(function) and hasattr(function, "__wrapped__"):
        parameters = signature(function, follow_wrapped=False).parameters.values()
        own = [p.name for p in parameters if p.kind in _POSITIONAL][1 if bind else 0 :]
        if all(p.kind is not Parameter.VAR_POSITIONAL for p in parameters):
            return own if set(own) <= set(names) else None
        function = function.__wrapped__
    return None


@dataclass(frozen=True)
class _Rule:
    fields: frozenset[str]
    fill: Callable[[Mapping[str, Any]], Any]
    #: What it takes if it is given, and can do without.
    optional: frozenset[str] = frozenset()


class Scopes:
    """The scope rules of one task, checked against its parameters."""

    def __init__(
        self, specs: ScopeSpec | Sequence[ScopeSpec], function: Callable[..., Any], bind: bool
    ) -> None:
        parameters = list(signature(function).parameters.values())[1 if bind else 0 :]
        self.task = function.__name__
        self._names = [p.name for p in parameters if p.kind not in _VARIADIC]
        self._positional = _positional_as_called(function, self._names, bind) or [
            p.name for p in parameters if p.kind in _POSITIONAL
        ]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.specs: Sequence[Any] = specs if isinstance(specs, list | tuple) else [specs]
        self._rules = [self._rule(spec) for spec in self.specs]

    def of(self, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> list[str]:
        values = self._values(args or (), kwargs)
        scopes = [scope for rule in self._rules for scope in self._fill(rule, values)]
        return list(dict.fromkeys(scopes))

    def after_result(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[str]:
        """`of`, for a workflow's step that will get the previous result as its first argument."""
        if any((rule.fields | rule.optional) & set(self._positional[:1]) for rule in self._rules):
            return [ANY_SCOPE]
        return self.of([None, *args], kwargs)

    def filled_by(self, fields: Mapping[str, Any]) -> str:
        self._require_parameters(fields, "scope_for")
        values = {**self._defaults, **fields}
        fillable = [rule for rule in self._rules if rule.fields <= values.keys()]
        exact = [rule for rule in fillable if rule.fields == fields.keys()]
        covering = [rule for rule in fillable if rule.fields >= fields.keys()]
        scopes = {s for rule in exact or covering or fillable for s in self._fill(rule, values)}
        if len(scopes) != 1:
            wanted = " or ".join(f"({', '.join(sorted(rule.fields))})" for rule in self._rules)
            raise TypeError(
                f"scope_for({', '.join(fields)}) fills {len(scopes)} scopes of {self.task}, "
                f"and must fill one. Its scopes take {wanted or 'nothing: it has none'}."
            )
        return scopes.pop()

    def _values(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        by_position = dict(zip(self._positional, args, strict=False))
        return {**self._defaults, **by_position, **(kwargs or {})}

    def _fill(self, rule: _Rule, values: Mapping[str, Any]) -> list[str]:
        if missing := rule.fields - values.keys():
            raise TypeError(f"The scope of {self.task} needs {', '.join(sorted(missing))}.")
        names = rule.fields | (rule.optional & values.keys())
        filled = rule.fill({name: _as_delivered(values[name]) for name in names})
        if isinstance(filled, list | tuple | set | frozenset | Iterator):
            return [validated(scope) for scope in filled]
        return [] if filled is None else [validated(filled)]

    def _rule(self, spec: object) -> _Rule:
        if isinstance(spec, str):
            return self._template_rule(validated(spec))
        if callable(spec):
            return self._callable_rule(spec)
        raise TypeError(
            f"The scope of {self.task} must be a template, a callable or a list of those, "
            f"not {spec!r}."
        )

    def _template_rule(self, template: str) -> _Rule:
        try:
            paths = [path for _, path, _, _ in Formatter().parse(template) if path is not None]
        except ValueError as error:
            raise ValueError(f"Scope {template!r} of {self.task}: {error}.") from None
        fields = frozenset(re.split(r"[.\[]", path)[0] for path in paths)
        self._require_parameters(fields, f"Scope {template!r}")

        def fill(values: Mapping[str, Any]) -> str:
            try:
                return template.format_map(values)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise ValueError(
                    f"The arguments of {self.task} do not fill its scope {template!r}: "
                    f"{describe(error)}"
                ) from None

        return _Rule(fields, fill)

    def _callable_rule(self, function: Callable[..., Any]) -> _Rule:
        parameters = signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in _VARIADIC]
        required = {p.name for p in named if p.default is p.empty}
        kinds = {p.kind for p in parameters}
        if required <= set(self._names) and not kinds & {Parameter.POSITIONAL_ONLY, _VARIADIC[0]}:
            fields = frozenset(p.name for p in named).intersection(self._names)
            optional = frozenset(self._names if Parameter.VAR_KEYWORD in kinds else ())
            return _Rule(fields, lambda values: function(**values), optional)
        # By position, a parameter with the name of another would get the wrong value.
        for ours, theirs in zip(self._positional, named, strict=False):
            if theirs.name != ours and theirs.name in self._names:
                self._require_parameters(required, "The scope callable")
        try:
            signature(function).bind(*self._positional)
        except TypeError:
            self._require_parameters(required, "The scope callable")
            raise
        return _Rule(
            frozenset(self._positional),
            lambda values: function(*(values[name] for name in self._positional)),
        )

    def _require_parameters(self, fields: Any, subject: str) -> None:
        for name in sorted(fields):
            if name not in self._names:
                raise ValueError(
                    f"{subject} names {name!r}, which is not a parameter of {self.task}. "
                    f"{suggest(name, self._names)}"
                )
