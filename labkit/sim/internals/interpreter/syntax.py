"""Python's own constructs, with the meaning that Triton's compiler gives them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton import knobs
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

from labkit.sim.internals.interpreter.contract import Place, is_unknown, on_trip
from labkit.sim.internals.interpreter.functions import whereabouts
from labkit.sim.internals.interpreter.numerics import as_tuple, plain, scalar


def assigned(value: Any) -> Any:
    """A number becomes a run-time value when it is assigned to a name, in a tuple too."""
    if type(value) is tl.tensor:
        return value
    if isinstance(value, tuple):
        items = map(assigned, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return interpreter_semantic.to_tensor(value, False)


def boxed(value: Any, attribute: str) -> Any:
    """Constants are plain Python values here, but `tl.constexpr`'s attributes must still work."""
    return value if hasattr(value, attribute) else tl.constexpr(value)


def of_dtype(constant: Any, attribute: str) -> Any:
    """A dtype that is still in a `tl.constexpr`, as an aggregate's is, shows its own attributes."""
    if attribute[0] == "_" or not isinstance(vars(constant).get("value"), tl.dtype):
        raise AttributeError(f"'constexpr' object has no attribute {attribute!r}")
    return getattr(constant.value, attribute)


def reflected(name: str) -> Callable[[Any, Any], Any]:
    """The compiler makes every literal a `tl.constexpr`, so that class lacks these operators."""
    return lambda self, left: getattr(tl.constexpr(left), f"__{name}__")(self)


def truth(value: Any) -> bool:
    if isinstance(value, tl.condition):
        value = value.condition
    if not isinstance(value, tl.tensor):
        return bool(value)
    if value.handle.data.size > 1:
        raise ValueError(
            f"a condition must be one value, not a block of {value.handle.data.size}. "
            "Use tl.where to choose per lane, or reduce the block first"
        )
    _steers(value)
    return bool(value.handle.data)


def goes_on(condition: Any) -> bool:
    """The test of a `while` loop, which unlike that of an `if` must be a boolean already."""
    if isinstance(condition, tl.tensor) and condition.dtype != tl.int1:
        problem = "has a `while` on a number, which the compiler refuses. Write `while n != 0:`."
        raise interpreter_builder.machine.fault("invalid-code", problem)
    return truth(condition)


def _steers(value: Any) -> None:
    if interpreter_builder.machine.tape is not None:
        interpreter_builder.record(None, "steer", [value.handle])
    if value.handle.marks is not None:
        interpreter_builder.machine.taints.reach(value.handle.marks, "branch")


def branch(condition: Any) -> bool:
    taken = truth(condition)
    if isinstance(condition, tl.tensor):
        route = interpreter_builder.machine.route
        route.turns[whereabouts(route)[1], route.trips] = taken
    return taken


def choose(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`first() if condition else second()`. A choice at run time gives a run-time value."""
    value = first() if branch(condition) else second()
    return assigned(value) if isinstance(condition, tl.tensor) else value


def not_a_range(name: str) -> NoReturn:
    raise interpreter_builder.machine.fault(
        "invalid-code",
        f"loops over {name}, but a kernel's loop must run over a range. For a tuple, write "
        f"`for j in tl.static_range(len({name}))`, and use `{name}[j]`.",
    )


def unused(function: Any, name: str) -> Any:
    """The function of a call whose result is dropped, unless the compiler refuses that."""
    if advice := getattr(function, "_must_use_result", False):
        hint = "" if advice is True else f" {advice}"
        problem = f"does not use the result of {name}.{hint}"
        raise interpreter_builder.machine.fault("invalid-code", problem)
    return function


def subscript(original: Callable[[Any, Any], Any], block: Any, index: Any) -> Any:
    for item in as_tuple(index):
        whole_axis = all(getattr(item, end, 0) is None for end in ("start", "stop", "step"))
        if not whole_axis and getattr(item, "value", item) is not None:
            refuse_indexing(block)
    return original(block, index)


def refuse_indexing(block: Any, *_: Any) -> NoReturn:
    if block.dtype.is_ptr():
        raise TypeError(
            "a pointer cannot be indexed. Use tl.load(ptr + i) and tl.store(ptr + i, x)"
        )
    raise TypeError(
        "a block cannot be indexed, sliced or assigned to. Build a new one with tl.where"
    )


def logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` stop early only on constants. Run-time values combine lane by lane."""
    blocks = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            blocks.append(value)
        elif bool(value) != is_and:
            return value
    combine = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    return functools.reduce(combine, blocks) if blocks else value


def chained(left: Any, *links: tuple[Callable[[Any, Any], Any], Callable[[], Any]]) -> Any:
    """`a <= b < c` is `a <= b and b < c`, with one `b`. The compiler takes it from Triton 3.9."""

    def holds(compare: Callable[[Any, Any], Any], operand: Callable[[], Any]) -> Any:
        nonlocal left
        before, left = left, operand()
        return compare(before, left)

    return logical(True, *(functools.partial(holds, *link) for link in links))


def negated(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def check(condition: Any, msg: str = "", mask: Any = None) -> None:
    """`assert` and `tl.device_assert`. A GPU checks them only in debug mode."""
    value, on = assigned(condition).handle, assigned(True if mask is None else mask).handle
    fails = ~value.data.astype(bool) & on.data & ~is_unknown(value) & ~is_unknown(on)
    if fails.any():
        problem = f"fails an assertion: {msg}" if msg else "fails an assertion"
        raise interpreter_builder.machine.fault("assertion", problem)


def run_time_range(arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[Any]:
    """The loop variable of `range` is a run-time integer, which wraps and divides as in C."""
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [assigned(bound) for bound in (start, stop, 1 if step is None else step)]
    if not all(bound.dtype.is_int() for bound in bounds):
        raise TypeError("the bounds and step of a range must be integers")
    for bound in bounds:
        _steers(bound)
    dtype = functools.reduce(interpreter_semantic.integer_promote_impl, (b.dtype for b in bounds))
    machine, values = interpreter_builder.machine, range(*bounds)
    if isinstance(step, tl.tensor) and values.step < 0:
        machine.warn(
            "negative-step",
            "has a range whose step is negative, and known only at run time. The compiler takes "
            "such a step to be positive, so counting down makes no trips. Make it a tl.constexpr.",
        )
        values = range(0)
    return _trips(
        whereabouts(machine.route)[1], values, dtype, [bounds[0].handle, bounds[2].handle]
    )


def _trips(loop: Place, values: range, dtype: Any, start_and_step: list[Any]) -> Iterator[Any]:
    machine = interpreter_builder.machine
    route, outer = machine.route, machine.route.trips
    route.turns[loop, outer] = 0
    for trip, value in enumerate(machine.for_loop(values)):
        route.trips, route.turns[loop, outer] = on_trip(outer, loop, trip), trip + 1
        variable = scalar(value, dtype)
        if machine.tape is not None:
            interpreter_builder.record(variable.handle, "loop", start_and_step)
        yield variable
    route.trips = outer


def static_range(arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[int]:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return unrolled(range(start, stop, 1 if step is None else step))


def unrolled(items: Iterable[Any]) -> Iterator[Any]:
    route = interpreter_builder.machine.route
    outer = route.unrolled
    try:
        for copy, item in enumerate(items):
            route.unrolled = (*outer, copy)
            yield item
    finally:  # a helper may return from inside the loop
        route.unrolled = outer


def map_elementwise(scalar_fn: Callable[..., Any], *args: Any, pack: int = 1) -> Any:
    """Call `scalar_fn` on `pack` lanes of each block at a time."""
    blocks = np.broadcast_arrays(*(arg.handle.data for arg in args))
    calls = []
    for start in range(0, blocks[0].size, pack):
        pairs = zip(args, blocks, strict=True)
        lanes = [scalar(x, a.dtype) for a, block in pairs for x in block.flat[start : start + pack]]
        calls.append([*map(assigned, as_tuple(scalar_fn(*lanes)))])
    shape = list(blocks[0].shape) if any(arg.type.is_block() for arg in args) else None
    results = []
    for first in range(0, len(calls[0]), pack):
        dtype = calls[0][first].dtype
        data = np.array([x.handle.data for call in calls for x in call[first : first + pack]])
        handle = TensorHandle(data.reshape(blocks[0].shape), dtype)
        results.append(tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype))
    return tuple(results) if len(results) > 1 else results[0]


def dot(original: Callable[..., Any], input: Any, *args: Any, **named: Any) -> Any:
    result, machine = original(input, *args, **named), interpreter_builder.machine
    said = *args[2:4], *map(named.get, ("input_precision", "allow_tf32"))
    unsaid = all(plain(value) is None for value in (*said, knobs.language.fp32_default))
    if unsaid and input.dtype == tl.float32 and machine.has_tf32:
        machine.warn(
            "tf32",
            "multiplies float32 blocks with tl.dot and names no precision, so it gets TF32, "
            'which keeps about 3 decimal digits. Pass input_precision="ieee" for all 7, or '
            '"tf32" if 3 will do.',
        )
    return result


def descriptor(original: Any, base: Any, shape: Any, strides: Any, *args: Any, **named: Any) -> Any:
    """The compiler makes a constant of an argument that is 1, and the last stride must be one."""
    *outer, last = strides
    if isinstance(last, tl.tensor):
        last = tl.constexpr(last.handle.data.item())
    return original(base, shape, [*outer, last], *args, **named)


def _extreme(python: Callable[..., Any], name: str, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return functools.reduce(getattr(tl, name), values)
    if isinstance(values[0], tuple) and any(isinstance(v, tl.tensor) for v in values[0]):
        raise interpreter_builder.machine.fault(
            "invalid-code",
            f"gives {python.__name__} a tuple of blocks, which the compiler refuses. Combine "
            f"them with tl.{name}, in a loop over tl.static_range.",
        )
    return python(*values)


def same(a: Any, b: Any) -> bool:
    """Whether two values of a kernel's variable are certainly equal."""
    if a is b:
        return True
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, tl.tensor) and isinstance(b, tl.tensor):
        plain = isinstance(a.handle, TensorHandle) and isinstance(b.handle, TensorHandle)
        return plain and bool(a.handle.data.tobytes() == b.handle.data.tobytes())
    return isinstance(a, int | float) and isinstance(b, int | float) and a == b


def _count_trips(counting: Callable[[], Any]) -> int:
    start, stop, step = (assigned(value).handle.data.item(0) for value in counting())
    trips = (stop - start) / step if step else 0
    return math.ceil(trips) if math.isfinite(trips) else 0


class Watch:
    """One run of a `while` loop. It is called with the kernel's variables before each test."""

    def __init__(
        self, names: tuple[str, ...], fixed: str | None, counting: Callable[[], Any] | None = None
    ) -> None:
        self._fixed = fixed
        machine = interpreter_builder.machine
        trips = functools.partial(_count_trips, counting) if counting else None
        self._names, self._loop = names, machine.while_loop(same, trips)
        self._route, self._outer = machine.route, machine.route.trips
        self._place, self._tests = whereabouts(machine.route)[1], 0

    def __call__(self, variables: dict[str, Any]) -> bool:
        if self._fixed and self._tests:
            raise interpreter_builder.machine.fault(
                "endless-loop",
                f"is in an endless loop: nothing in it changes its condition, since {self._fixed}."
                " Advance the counter, or read the flag again, inside the loop.",
            )
        self._route.trips = on_trip(self._outer, self._place, self._tests)
        self._tests += 1
        self._route.turns[self._place, self._outer] = self._tests
        return bool(self._loop.trip(tuple(map(variables.get, self._names))))

    def end(self) -> None:
        self._route.trips = self._outer


# A rewritten kernel calls these by their own names, between double underscores.
_HELPERS = (
    assigned, boxed, branch, chained, check, choose, goes_on, locals, logical, negated, not_a_range,
    tuple, unrolled, unused, Watch, Watch.end,
)  # fmt: skip
NAMES: dict[str, Any] = {f"__{helper.__name__}__": helper for helper in _HELPERS} | {
    "max": functools.partial(_extreme, max, "maximum"),
    "min": functools.partial(_extreme, min, "minimum"),
    "range": run_time_range,
}
