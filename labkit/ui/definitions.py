"""Notices that a reader has redefined a kernel, or anything else that their functions use."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import triton.language as tl

_LIBRARIES = {"labkit", "numpy", "torch", "triton", *sys.stdlib_module_names}
_PLAIN = bool | int | float | str | torch.dtype | tl.dtype | tl.constexpr


def fingerprint(*functions: object) -> list[object]:
    """The code and the constants that these functions would use if they were called now.

    It changes when a name that they reach is given other code or another constant. Running an
    unchanged cell again leaves it as it was.
    """
    seen: set[int] = set()
    return [part for function in functions for part in _parts(function, (), seen)]


def _parts(value: Any, attributes: tuple[str, ...], seen: set[int]) -> Iterator[object]:
    """`attributes` are the names that the code which uses `value` may look up in it."""
    inside: list[Any] = []
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, ModuleType | type):
        if id(value) not in seen and not _is_a_librarys(value):
            seen.add(id(value))
            inside = [vars(value).get(name) for name in attributes]
    elif isinstance(value, tuple):
        inside = [*value]
    elif isinstance(value, list | dict):  # a launcher may well log numbers in one of these
        inside = [*filter(callable, value.values() if isinstance(value, dict) else value)]
    elif isinstance(value, partial):
        inside = [value.func, value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        if id(value) not in seen and not _is_a_librarys(value):
            seen.add(id(value))
            yield value.__code__, repr(value.__annotations__)
            codes = [*_with_nested(value.__code__)]
            attributes = tuple(name for code in codes for name in code.co_names)
            inside = [value.__defaults__, *_read_by(value, codes)]
    elif hasattr(value, "arg_names"):  # a kernel, or an autotuner round one
        inside = [value.fn, *map(str, getattr(value, "configs", ()))]
    for each in inside:
        yield from _parts(each, attributes, seen)


def _is_a_librarys(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    return module.partition(".")[0] in _LIBRARIES - {"__main__"}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _read_by(function: FunctionType, codes: list[CodeType]) -> Iterator[Any]:
    """The values of the outer names that a function reads, but for those that it also assigns."""
    steps = [step for code in codes for step in dis.get_instructions(code)]
    read = dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    yield from (function.__globals__.get(name) for name in read if name not in assigned)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the name has no value yet
            if name not in assigned:
                yield cell.cell_contents
