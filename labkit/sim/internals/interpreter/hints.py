"""Tests what `tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy` promise.

A false promise marks the lanes that break it. Matmuls often make one about rows that they later
drop, which does no harm.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import interpreter_builder

from labkit.sim.internals.interpreter.contract import Ints, Mask, Taint, marks_of, put_marks
from labkit.sim.internals.interpreter.numerics import as_tuple, plain

_WIDEST = 16  # no load or store takes more bytes, so a promise beyond this is seldom used
_ALIGNED = 64  # as the CPU's allocations are; a GPU's are more so

# Takes a block, the promise for each axis, and the step from one element to the next.
Test = Callable[[Ints, Sequence[int], int], Mask]


def _not_multiples(data: Ints, promised: Sequence[int], step: int) -> Mask:
    """The promise is about the first value of each run of consecutive ones."""
    steps = [(np.diff(data, axis=axis) == step).sum() for axis in range(data.ndim)]
    axis = max(reversed(range(data.ndim)), key=steps.__getitem__)
    rows = np.moveaxis(data, axis, -1)
    starts = np.diff(rows, prepend=rows[..., :1] + 1) != step
    start_of_run = np.maximum.accumulate(starts * np.arange(rows.shape[-1]), -1)
    false: Mask = np.take_along_axis(rows, start_of_run, -1) % promised[axis] != 0
    return np.moveaxis(false, -1, axis)


def _not_consecutive(data: Ints, promised: Sequence[int], step: int) -> Mask:
    false = np.zeros(data.shape, bool)
    for axis, group in enumerate(promised):
        rows = np.moveaxis(data, axis, -1)
        lane = np.arange(rows.shape[-1])
        wanted = rows[..., lane - lane % group] + lane % group * step
        false |= np.moveaxis(rows != wanted, -1, axis)
    return false


PROMISES: dict[str, tuple[Test, str]] = {
    "multiple_of": (_not_multiples, "each run of consecutive values starts at a multiple of {}"),
    "max_contiguous": (_not_consecutive, "the values are consecutive in groups of {}"),
    "max_constancy": (_not_consecutive, "the values are equal in groups of {}"),
}


def tested(name: str, original: Callable[[Any, Any], Any], input: Any, values: Any) -> Any:
    values = [*map(plain, as_tuple(values))]
    original(input, values)  # refuses the wrong number of them
    if (
        isinstance(input, tl.tensor)
        and input.handle.data.dtype.kind in "iu"
        and all(isinstance(value, int) and value > 0 for value in values)
        and interpreter_builder.machine.tracks_taint
    ):
        _mark(name, input, values)
    return input


def _mark(name: str, block: Any, values: list[int]) -> None:
    test, promise = PROMISES[name]
    data, step, promised = block.handle.data.astype(np.int64), 1, values
    if block.dtype.is_ptr():
        step = max(block.dtype.element_ty.primitive_bitwidth // 8, 1)
        if test is _not_multiples:
            promised = [math.gcd(value, _ALIGNED) for value in values]
    marks, step = marks_of(block.handle), 0 if name == "max_constancy" else step
    if not (false := test(data, promised, step) & (marks == 0)).any():
        return
    lane = tuple(np.argwhere(false)[0].tolist())
    held = f"holds {data[lane]}"
    if block.dtype.is_ptr():
        held = f"points {data[lane] % _ALIGNED} bytes past a multiple of {_ALIGNED}"
    who = f"lane {', '.join(map(str, lane))}" if block.type.is_block() else "it"
    what = f"tl.{name} that {promise.format(' by '.join(map(str, values)))}, but {who} {held}"
    grave = false & test(data, [math.gcd(value, _WIDEST) for value in promised], step)
    for taint, lanes in ((Taint.LOOSE_HINT, false), (Taint.HINT, grave)):
        marks = np.where(lanes, interpreter_builder.machine.taints.mark(taint, what), marks)
    put_marks(block.handle, marks)  # in place: the compiler applies a hint to each use
