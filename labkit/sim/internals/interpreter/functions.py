"""Turns a `@triton.jit` function into Python that behaves as the compiled code would.

Triton's interpreter runs a kernel's source nearly as it stands, so `and`, `not`, `range` and
`assert` keep their Python meanings. Here they are rewritten to calls, which `syntax.py`
implements, and each `while` loop reports its trips. The kernel's own globals are never written.
"""

import ast
import builtins
import copy
import sys
import textwrap
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from labkit.sim.internals.interpreter.contract import Place, Route
from labkit.sim.source import Site

_SOURCE = "__labkit_source__"
_PURE = {"min", "max", *(f"tl.{name}" for name in ("min", "max", "sum", "abs", "cdiv"))}
_FOR_DEBUGGERS = {"__builtins__": builtins, "__name__": "kernel"}


def is_library(function: Any) -> bool:
    """Errors in Triton's and labkit's own functions are shown at the line that called them."""
    return (function.fn.__module__ or "").startswith(("triton.", "labkit.language"))


class Source:
    """One function's rewritten code."""

    def __init__(self, function: Any) -> None:
        self.raw_lines = function.raw_src
        self.is_library = is_library(function)
        self.is_block_pointers = function.fn.__qualname__.startswith("BlockPointer.")
        self._name = function.__name__
        self._file = function.fn.__code__.co_filename
        self._first_line = function.starting_line_number
        self._sites: dict[int, Site] = {}
        definition = ast.parse(textwrap.dedent("".join(self.raw_lines))).body[0]
        ast.increment_lineno(definition, self._first_line - 1)
        self.line_of_def = definition.lineno
        self._ends: dict[int, list[Any]] = {}
        self.names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
        rewritten = ast.fix_missing_locations(ast.Module([_Rewriter().visit(definition)], []))
        constants = compile(rewritten, self._file, "exec").co_consts
        self.code = next(c for c in constants if getattr(c, "co_name", None) == self._name)

    def site(self, line: int) -> Site:
        if line not in self._sites:
            text = self.raw_lines[line - self._first_line].strip()
            self._sites[line] = Site(self._name, self._file, line, text)
        return self._sites[line]

    def end_of_call(self, frame: FrameType) -> tuple[int, int]:
        """The line, counted from the `def`, and column at which a frame's current call ends."""
        if (key := id(frame.f_code)) not in self._ends:
            self._ends[key] = [
                ((line or 0) - self.line_of_def + 1, column)
                for _, line, _, column in frame.f_code.co_positions()
            ]
        end: tuple[int, int] = self._ends[key][frame.f_lasti // 2]
        return end


_sources: dict[CodeType, Source] = {}


def _source(function: Any) -> Source:
    source = _sources.get(function.fn.__code__)
    if source is None or source.raw_lines is not function.raw_src:
        source = _sources[function.fn.__code__] = Source(function)
    return source


def as_python(function: Any, syntax: dict[str, Any], adapt: Callable[[Any], Any]) -> Any:
    """`function`, rewritten, with its globals as they are now, each passed through `adapt`."""
    source, scope = _source(function), function.get_capture_scope()
    used = {name: adapt(scope[name]) for name in source.names if name in scope}
    python = FunctionType(source.code, {**syntax, **used, **_FOR_DEBUGGERS, _SOURCE: source})
    python.__defaults__ = function.fn.__defaults__
    python.__kwdefaults__ = function.fn.__kwdefaults__
    return python


def source_of(frame: FrameType) -> Source | None:
    """None if the frame is not running a jitted function."""
    return frame.f_globals.get(_SOURCE)


def in_library() -> bool:
    """Whether the running program is in a function of Triton's or labkit's own."""
    sources = (source_of(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(filter(None, sources)).is_library


def whereabouts(route: Route) -> tuple[Site, Place]:
    """The line that the running program has reached, and its place in the compiled kernel."""
    site, settled, nested, calls = None, False, False, []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if source := frame.f_globals.get(_SOURCE):
            if not settled:
                site, settled = source.site(frame.f_lineno), not source.is_library
            if not nested:
                calls.append(source.end_of_call(frame))
            # A lambda or a comprehension has a frame of its own, and has spoken for the next.
            nested = frame.f_code is not source.code
        frame = frame.f_back
    assert site, "called outside a kernel"
    return site, Place(tuple(calls[::-1]), route.unrolled)


def way_to_memory() -> str:
    """How the running program's access was spelt."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name, source = frame.f_code.co_qualname, frame.f_globals.get(_SOURCE)
        if source:
            return "block pointer" if source.is_block_pointers else "plain pointer"
        if "create_tensor_pointer" in name or name.startswith("_block_ptr."):
            return "block pointer"
        if "create_descriptor" in name:
            return "tensor descriptor"
    raise AssertionError("called outside a kernel")


def first_line(function: Any, down: int = 0) -> Site:
    """A jitted function's `def`, or a line so far down from it."""
    source = _source(function)
    return source.site(source.line_of_def + down)


def _call(helper: str, at: ast.AST, *args: ast.expr) -> ast.Call:
    """A call of one of `syntax.py`'s helpers, which stands in the source where `at` does."""
    return ast.copy_location(ast.Call(ast.Name(f"__{helper}__", ast.Load()), [*args], []), at)


def _lazy(value: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [*map(ast.arg, parameters)], None, [], [], None, []), value)


def _link(op: ast.cmpop, operand: ast.expr) -> ast.Tuple:
    """One link of a chain of comparisons, such as `(lambda a, b: a < b, lambda: operand)`."""
    body = ast.Compare(ast.Name("a", ast.Load()), [op], [ast.Name("b", ast.Load())])
    return ast.Tuple([_lazy(body, "a", "b"), _lazy(operand)], ast.Load())


def _names(node: ast.AST, context: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is context}


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._constants: set[str] = set()  # declared `name: tl.constexpr`, and assigned later

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Rewrite what a node holds, and then the node itself."""
        is_dropped = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        name = ast.Constant(ast.unparse(node.value.func) if is_dropped else "")  # type: ignore[attr-defined]
        match super().generic_visit(node):
            case ast.AnnAssign(target, annotation, value) if "constexpr" in ast.unparse(annotation):
                self._constants |= set() if value else _names(target, ast.Store)
            case ast.Assign([target, *_]) if self._constants & _names(target, ast.Store):
                pass
            case ast.Assign(value=value) | ast.AnnAssign(value=value) as statement if value:
                statement.value = _call("assigned", node, value)
            case ast.Expr(ast.Call(function) as call) if is_dropped:
                call.func = _call("unused", function, function, name)
            case ast.For(iter=items) as loop if not isinstance(items, ast.Call):
                loop.iter = _call("not_a_range", items, ast.Constant(ast.unparse(items)))
            case ast.If(test) as statement:
                statement.test = _call("branch", test, test)
            case ast.Attribute(value, "value" | "type", ast.Load()) as attribute:
                attribute.value = _call("boxed", node, value, ast.Constant(attribute.attr))
            case ast.ListComp(_, [first, *_]) as comprehension:
                first.iter = _call("unrolled", node, first.iter)
                return _call("tuple", node, comprehension)
            case ast.List(items, context):
                return ast.copy_location(ast.Tuple(items, context), node)
            case ast.BoolOp(op, operands):
                is_and = ast.Constant(isinstance(op, ast.And))
                return _call("logical", node, is_and, *map(_lazy, operands))
            case ast.Compare(left, ops, operands) if len(ops) > 1:
                return _call("chained", node, left, *map(_link, ops, operands))
            case ast.IfExp(test, first, second):
                return _call("choose", test, test, _lazy(first), _lazy(second))
            case ast.UnaryOp(ast.Not(), operand):
                return _call("negated", node, operand)
            case ast.Assert(test, message):
                check = _call("check", node, test, message or ast.Constant(""))
                return ast.copy_location(ast.Expr(check), node)
        return node

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        names = ast.Tuple([ast.Constant(name) for name in _loop_state(node)], ast.Load())
        fixed = ast.Constant(_fixed_condition(node))
        counting = [_lazy(self.visit(found))] if (found := _counting(node)) else []
        self.generic_visit(node)
        test, watch = node.test, f"loop_{node.lineno}"
        new = _call("Watch", test, names, fixed, *counting)
        start = ast.Assign([ast.Name(f"__{watch}__", ast.Store())], new)
        trip = _call(watch, test, _call("locals", test))
        both = ast.BoolOp(ast.And(), [trip, _call("goes_on", test, test)])
        node.test = ast.copy_location(both, test)
        end = ast.Expr(_call("end", node, trip.func))
        return [ast.copy_location(start, node), node, ast.copy_location(end, node)]


def _fixed_condition(loop: ast.While) -> str | None:
    """Why the condition can never change, if it reads no memory and the loop leaves it alone."""
    called = [node.func for node in ast.walk(loop.test) if isinstance(node, ast.Call)]
    if any(ast.unparse(function) not in _PURE for function in called):
        return None
    tested = _names(loop.test, ast.Load).difference(*(_names(f, ast.Load) for f in called))
    if tested & _names(loop, ast.Store):
        return None
    return f"it never assigns to {' or '.join(sorted(tested))}" if tested else "that is a constant"


def _counting(loop: ast.While) -> ast.expr | None:
    """`(k, n, step)` for a loop like `while k < n`, if it changes them only by `k += step`."""
    match loop.test:
        case ast.Compare(ast.Name(name), [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [stop]):
            changes = [each for each in loop.body if name in _names(each, ast.Store)]
        case _:
            return None
    match changes:
        case [ast.AugAssign(_, ast.Add() | ast.Sub() as op, step)]:
            if not (_names(stop, ast.Load) | _names(step, ast.Load)) & _names(loop, ast.Store):
                signed = ast.BinOp(ast.Constant(0), op, step)
                return copy.deepcopy(ast.Tuple([loop.test.left, stop, signed], ast.Load()))
    return None


def _loop_state(loop: ast.While) -> list[str]:
    """The variables that the loop changes and that can steer it.

    One that only feeds itself, such as a count of polls, cannot end a wait and is left out.
    """
    steering = _names(loop.test, ast.Load)
    arithmetic = []
    for statement in loop.body:
        assigns = isinstance(statement, ast.Assign | ast.AugAssign)
        if assigns and not any(isinstance(node, ast.Call) for node in ast.walk(statement)):
            arithmetic.append((_names(statement, ast.Store), _names(statement, ast.Load)))
        else:
            steering |= _names(statement, ast.Load)
    for _ in arithmetic:
        steering = steering.union(*(inputs for outputs, inputs in arithmetic if outputs & steering))
    return sorted(steering & _names(loop, ast.Store))
