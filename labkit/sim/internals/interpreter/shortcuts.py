"""Quicker ways to do two things on which Triton's interpreter spends most of a kernel's time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_TAKE_INTEGERS = ("int32", "int64", "fp32")  # a small Python integer takes on such a type
_NEVER_PROMOTED = (*_TAKE_INTEGERS, "int1", "uint32", "uint64")


def matching_operands(original: Any, lhs: Any, rhs: Any, *args: Any, **named: Any) -> Any:
    """Gives two operands one type and shape, if the left one's will plainly do."""
    if type(lhs) is tl.tensor and (name := lhs.dtype.name) in _NEVER_PROMOTED:
        if type(rhs) is int and abs(rhs) < 2**24 and name in _TAKE_INTEGERS:
            full = TensorHandle(np.full_like(lhs.handle.data, rhs), lhs.dtype)
            return lhs, tl.tensor(full, lhs.type)
        if type(rhs) is tl.tensor and rhs.dtype.name == name:
            if rhs.shape is lhs.shape:
                return lhs, rhs
            if lhs.type.is_block() and not rhs.type.is_block():
                splat = interpreter_builder.create_splat(lhs.type, rhs.handle)
                return lhs, tl.tensor(splat, lhs.type)
    return original(lhs, rhs, *args, **named)


def sharing_shapes(original: Callable[..., None]) -> Callable[..., None]:
    """Makes a `tl.tensor`. All those of one shape share the objects that describe it."""
    described: dict[tuple[int, ...], dict[str, Any]] = {}

    def make(self: Any, handle: Any, type: Any) -> None:
        if (shape := tuple(type.shape) if type.is_block() else ()) not in described:
            original(self, handle, type)
            described[shape] = vars(self) | {"handle": None}
        vars(self).update(described[shape], handle=handle, type=type, dtype=type.scalar)

    return make
