"""Pickling for calls to a producer. Lambdas and nested functions travel as their code."""

import builtins
import io
import marshal
import pickle
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any

from celery.result import AsyncResult, GroupResult


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return import_module, (value.__name__,)
        if isinstance(value, AsyncResult | GroupResult):
            # A result object would attach itself to the wrong app on the other side.
            return str, (value.id,)
        if type(value) is FunctionType and "<" in value.__qualname__:
            code, module = marshal.dumps(value.__code__), value.__globals__["__name__"]
            state = value.__defaults__, value.__kwdefaults__, _closure_of(value)
            return _new_function, (code, module), state, None, None, _fill_function
        return NotImplemented


def _closure_of(function: FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _new_function(marshalled_code: bytes, module: str) -> FunctionType:
    code = marshal.loads(marshalled_code)
    namespace = vars(import_module(module))
    if b"@pytest_ar" in marshalled_code:
        # pytest's rewritten `assert` statements look these up.
        namespace["@pytest_ar"] = import_module("_pytest.assertion.rewrite")
        namespace["@py_builtins"] = builtins
    return FunctionType(code, namespace, closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, state: tuple[Any, Any, list[Any]]) -> None:
    function.__defaults__, function.__kwdefaults__, closure = state
    for cell, contents in zip(function.__closure__ or (), closure, strict=True):
        cell.cell_contents = contents
