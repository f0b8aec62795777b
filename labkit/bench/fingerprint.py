"""A digest of the code that decides a method's speed, by which a stale recording is noticed.

It follows the names that the method uses, through labkit, and covers the kernels that it finds, the
functions that choose their block sizes, and their constants. Comments, docstrings, annotations and
error messages do not count.
"""

import ast
import dis
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import triton.language as tl

_PLANNERS = ("_plan", "_choose", "choose")
_ELSEWHERE = ("labkit.sim", "labkit.reference", "labkit._checks")
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "ctx", "kind")


def fingerprint(function: Any) -> str:
    """An operation's backward counts only if `function` has the attribute `times_backward`."""
    links = ("__wrapped__", "gradient") if hasattr(function, "times_backward") else ("__wrapped__",)
    parts: set[str] = set()
    seen: dict[int, Any] = {}
    waiting = [function]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        waiting += _holds(value, links)
        jitted = isinstance(getattr(value, "fn", None), FunctionType) and hasattr(value, "src")
        inner = value.fn if jitted else value
        if isinstance(inner, FunctionType) and _is_ours(inner):
            used = list(_uses(inner))
            waiting += used
            if jitted or inner.__name__ in _PLANNERS:
                numbers = [v for v in used if isinstance(v, int | float | tl.constexpr)]
                parts.add(f"{_shape_of(inner.__code__)} {sorted(set(map(repr, numbers)))}")
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()[:12]


def _is_ours(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__", "")
    return bool(module.startswith("labkit.") and not module.startswith(_ELSEWHERE))


def _holds(value: Any, links: tuple[str, ...]) -> list[Any]:
    """What a partial, a decorated function or a class of kernel values has inside it."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, type) and getattr(value, "__triton_aggregate__", False):
        return list(vars(value).values())
    if callable(value) and not isinstance(value, type):
        return [getattr(value, name, None) for name in links]
    return []


def _uses(function: FunctionType) -> Iterator[Any]:
    yield from _globals_of(function.__code__, function.__globals__)
    yield from function.__defaults__ or ()
    yield from (cell.cell_contents for cell in function.__closure__ or ())


def _globals_of(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """The globals that some code reads, with `ll.signal` followed into its module."""
    value = None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            value = scope.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            value = vars(value).get(step.argval) if value.__name__.startswith("labkit") else None
        elif step.opname != "EXTENDED_ARG":
            value = None
        yield value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant, scope)


@cache
def _shape_of(code: CodeType) -> str:
    return " ".join(tokens(ast.parse(textwrap.dedent(inspect.getsource(code)))))


def tokens(node: Any) -> Iterator[str]:
    """A syntax tree, spelt the same on every version of Python, which `ast.dump` is not."""
    docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if isinstance(node, list):
        for item in node:
            yield from tokens(item)
    elif isinstance(node, ast.AST) and not docstring and not isinstance(node, ast.Raise):
        yield type(node).__name__
        for name, child in ast.iter_fields(node):
            if name not in _IGNORED_FIELDS:
                yield from tokens(child)
        yield ")"
    elif isinstance(node, str | int | float):
        yield repr(node)
