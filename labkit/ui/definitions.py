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

Path = tuple[object, ...]  # the names and keys by which a value is reached


class Definitions:
    """The code and the constants that some functions reach by name, as they were at first."""

    def __init__(self, *functions: object) -> None:
        self._functions = functions
        self._first = self._now()

    def have_changed(self) -> bool:
        """Running an unchanged cell again is no change, and nor is a new entry in some cache."""
        return any(self._first.get(path, part) != part for path, part in self._now().items())

    def _now(self) -> dict[Path, object]:
        return dict(_parts(self._functions, (), (), set()))


def _parts(
    value: Any, path: Path, attributes: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[Path, object]]:
    """`attributes` are the names that the code which uses `value` may look up in it."""
    part: object = type(value).__name__
    inside: dict[Any, Any] = {}
    if isinstance(value, _PLAIN):
        part = repr(value)
    elif isinstance(value, torch.Tensor):
        part = id(value)
    elif isinstance(value, tuple):
        inside = dict(enumerate(value))
    elif isinstance(value, list | dict):  # a launcher may well count its calls in one of these
        items = value.items() if isinstance(value, dict) else enumerate(value)
        inside = {key: item for key, item in items if callable(item)}
    elif isinstance(value, partial):
        inside = {0: value.func, 1: value.args, **value.keywords}
    elif hasattr(value, "arg_names"):  # a kernel, or its autotuner
        part, inside = [*map(str, getattr(value, "configs", ()))], {0: value.fn}
    elif isinstance(value, FunctionType | ModuleType | type):
        if id(value) in seen:
            return
        seen.add(id(value))
        if _is_a_librarys(value):
            part = value.__name__
        elif isinstance(value, FunctionType):
            codes = [*_with_nested(value.__code__)]
            attributes = tuple(name for code in codes for name in code.co_names)
            part = value.__code__, repr(value.__annotations__)
            inside = {0: value.__defaults__, **dict(_read_by(value, codes))}
        else:
            inside = {name: vars(value).get(name) for name in attributes}
    yield path, part
    for key, item in inside.items():
        yield from _parts(item, (*path, key), attributes, seen)


def _is_a_librarys(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    return module.partition(".")[0] in _LIBRARIES


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _read_by(function: FunctionType, codes: list[CodeType]) -> Iterator[tuple[str, Any]]:
    """The outer names that a function reads and never assigns, with their values."""
    steps = [step for code in codes for step in dis.get_instructions(code)]
    read = dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    yield from ((name, function.__globals__.get(name)) for name in read if name not in assigned)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the name has no value yet
            if name not in assigned:
                yield name, cell.cell_contents
