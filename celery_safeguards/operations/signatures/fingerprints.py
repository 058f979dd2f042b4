"""A scope as text that changes when the scopes that it makes may have.

A callable is never called, since it may need a database. Its source is read, and not its
bytecode, which differs from one Python to the next.
"""

import ast
import linecache
import re
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, EnumMeta
from functools import lru_cache, partial
from inspect import getattr_static, isclass, ismodule
from string import Formatter
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeAlias

from celery.local import Proxy
from django.utils.functional import LazyObject

from celery_safeguards.scopes import ScopeSpec
from celery_safeguards.utils.text import digest

Definition: TypeAlias = ast.Lambda | ast.FunctionDef

_CALLABLE = re.compile(r"<callable .* (\w+)>")
#: Code that changes with an upgrade, and not with the project.
_LIBRARIES = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_NOT_BEHAVIOUR = {"annotation", "ctx", "kind", "returns", "type_comment", "type_params"}


def of_scope(spec: ScopeSpec, parameters: Collection[str], module: str) -> str:
    """`parameters` and `module` are the task's."""
    if isinstance(spec, str):
        return spec
    if template := _as_template(spec, parameters):
        return template
    name = getattr(spec, "__name__", type(spec).__name__).strip("<>")
    return f"<callable {name} {_Reader(module.partition('.')[0]).describe(spec) or digest(name)}>"


def is_callable(fingerprint: str) -> bool:
    return bool(_CALLABLE.fullmatch(fingerprint))


def identity(fingerprint: str, renamed: Mapping[str, str]) -> object:
    """Equal for two that make the same scopes, once these parameters have their new names."""
    if match := _CALLABLE.fullmatch(fingerprint):
        return match[1]
    parts: list[object] = []
    try:
        for text, field, form, conversion in Formatter().parse(fingerprint):
            parts += text
            if field is not None:
                name, *path = re.split(r"(?=[.\[])", field)
                parts.append((renamed.get(name, name), *path, form, conversion))
    except ValueError:  # The file was edited.
        return fingerprint
    return tuple(parts)


def _as_template(function: object, parameters: Collection[str]) -> str | None:
    """The template that equals a function which only returns an f-string of parameters."""
    if not isinstance(function, FunctionType):
        return None
    match [_body(node) for node in _definitions(function.__code__)]:
        case [[ast.Return(value=ast.JoinedStr(values=parts))]]:
            code = function.__code__
            own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        case _:
            return None
    template = ""
    for part in parts:
        match part:
            case ast.Constant(value=str(text)):
                template += text.replace("{", "{{").replace("}", "}}")
            case ast.FormattedValue(value=ast.Name(id=name), conversion=-1, format_spec=None) if (
                name in own and name in parameters
            ):
                template += f"{{{name}}}"
            case _:
                return None
    return template


class _Reader:
    """Describes a callable, with the constants and the project's functions that it uses."""

    def __init__(self, package: str) -> None:
        self._package = package
        #: By id, each with the object itself so that its id is not used again.
        self._seen: dict[int, tuple[object, str | None]] = {}

    def describe(self, value: object) -> object:
        """None for what is not followed."""
        if _is_lazy(value) or isclass(value):
            return None
        if isinstance(value, Enum):
            return self.describe(value.value)
        if isinstance(value, str | bytes | int | float):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, None  # It may refer to itself.
            parts = self._parts(value)
            self._seen[id(value)] = value, None if parts is None else digest(*parts)
        return self._seen[id(value)][1]

    def _parts(self, value: object) -> Iterable[object] | None:
        match value:
            case re.Pattern():
                return [value.pattern]
            case tuple():  # Not a list or a dict, which may be a cache.
                return map(self.describe, value)
            case partial():
                return map(self.describe, (value.func, value.args, *value.keywords.items()))
            case MethodType():
                return [self.describe(value.__func__), _text_attributes(value.__self__)]
            case FunctionType() if self._is_the_projects(value):
                return list(self._function(value)) or [value.__qualname__]
        for name in ("__wrapped__", "__call__"):
            inner = getattr_static(value, name, None)
            if isinstance(inner, FunctionType) and (described := self.describe(inner)):
                return [described, _text_attributes(value)]
        return None

    def _is_the_projects(self, function: FunctionType) -> bool:
        # The project may be installed among the libraries too.
        package = function.__globals__.get("__name__", "").partition(".")[0]
        return package == self._package or not function.__code__.co_filename.startswith(_LIBRARIES)

    def _function(self, function: FunctionType) -> Iterator[object]:
        code = function.__code__
        outer = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                outer[name] = cell.cell_contents
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for node in _definitions(code):
            arguments = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
            variables = dict.fromkeys(
                each.id
                for each in ast.walk(node)
                if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
            )
            # Its own names hide the outer ones, and to rename a variable changes nothing.
            own = {name: f"variable {number}" for number, name in enumerate(variables)}
            yield arguments, self.describe(defaults)
            yield from self._tokens(_body(node), outer | own | dict.fromkeys(arguments))

    def _tokens(self, node: object, names: Mapping[str, object]) -> Iterator[object]:
        """A syntax tree, alike on each Python, with what its names stand for."""
        if isinstance(node, list):
            for each in node:
                yield from self._tokens(each, names)
        elif not isinstance(node, ast.AST):
            yield node
        elif (described := self.describe(_resolve(node, names))) is not None:
            yield described
        elif not (isinstance(node, ast.Constant) and node.value == ""):  # 3.12 pads f-strings.
            yield type(node).__name__
            for name, value in sorted(ast.iter_fields(node)):
                if name not in _NOT_BEHAVIOUR and value not in (None, []):
                    yield name
                    yield from self._tokens(value, names)


def _is_lazy(value: object) -> bool:
    """Even `isinstance` would set it up, which may take a query."""
    return issubclass(type(value), LazyObject | Proxy)


def _text_attributes(owner: object) -> list[tuple[str, str]]:
    attributes = sorted(getattr(owner, "__dict__", {}).items())
    return [(name, value) for name, value in attributes if type(value) is str and name[:2] != "__"]


def _resolve(node: ast.AST, names: Mapping[str, object]) -> object:
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Attribute) and not _is_lazy(owner := _resolve(node.value, names)):
        if isinstance(owner, EnumMeta):
            return owner.__members__.get(node.attr)
        if ismodule(owner) or isclass(owner):
            found: Any = getattr_static(owner, node.attr, None)
            return found.__func__ if type(found) in (staticmethod, classmethod) else found
    return None


def _body(node: Definition) -> list[ast.stmt]:
    if isinstance(node, ast.Lambda):
        return [ast.Return(node.body)]
    return node.body[1:] if ast.get_docstring(node) else node.body


def _definitions(code: CodeType) -> list[Definition]:
    """The function's source. There is none if only bytecode is installed."""
    source = "".join(linecache.getlines(code.co_filename))
    found = _definitions_by_line(source).get((code.co_firstlineno, code.co_name), [])
    if len(found) > 1:  # Lambdas that share a line.
        return [node for node in found if _vocabulary(_compile(node)) == _vocabulary(code)] or found
    return found


@lru_cache(maxsize=32)
def _definitions_by_line(source: str) -> dict[tuple[int, str], list[Definition]]:
    found: dict[tuple[int, str], list[Definition]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found[line, node.name] = [node]
    return found


def _compile(node: Definition) -> CodeType:
    assert isinstance(node, ast.Lambda)
    outer = compile(ast.Expression(node), "<scope>", "eval")
    return [each for each in outer.co_consts if isinstance(each, CodeType)][-1]


def _vocabulary(code: CodeType) -> object:
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    return code.co_varnames, {*code.co_names, *code.co_freevars}, constants
