"""A value's `marks`: None, or for each lane 0 or the mark of the line where its taint arose."""

from typing import Any

import numpy as np

from labkit.sim.internals.interpreter.contract import TAINT_SHIFT, Array, Mask, Taint


def marks_of(value: Any) -> Array:
    marks: Array | None = value.marks
    return np.zeros(value.data.shape, np.int32) if marks is None else marks


def put_marks(value: Any, marks: Array) -> Any:
    value.marks = marks.astype(np.int32, copy=False) if marks.any() else None
    return value


def has_taint(marks: Array, first: Taint, last: Taint | None = None) -> Mask:
    taints = marks >> TAINT_SHIFT
    return (taints >= first) & (taints <= (last or first))


def is_unknown(value: Any) -> Mask:
    return has_taint(marks_of(value), Taint.UNKNOWN)
