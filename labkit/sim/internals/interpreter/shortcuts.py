"""Triton matches the types of two operands so carefully that it takes half of a kernel's time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_NEVER_PROMOTED = ("int32", "int64", "fp32")


def matching_operands(original: Callable[..., Any]) -> Callable[..., Any]:
    """The same, but quick if the right one needs no more than the left one's shape."""

    def match(lhs: Any, rhs: Any, *args: Any, **named: Any) -> Any:
        if type(lhs) is tl.tensor and (name := lhs.dtype.name) in _NEVER_PROMOTED:
            data = lhs.handle.data
            if type(rhs) is int and abs(rhs) < 2**24 and "arithmetic_check" not in named:
                return lhs, _like(lhs, TensorHandle(np.full_like(data, rhs), lhs.dtype))
            if type(rhs) is tl.tensor and rhs.dtype.name == name:
                if not rhs.type.is_block() and lhs.type.is_block():
                    return lhs, _like(lhs, interpreter_builder.create_splat(lhs.type, rhs.handle))
                if (
                    rhs.type.is_block() == lhs.type.is_block()
                    and rhs.handle.data.shape == data.shape
                ):
                    return lhs, rhs
        return original(lhs, rhs, *args, **named)

    return match


def _like(block: Any, handle: Any) -> Any:
    twin = object.__new__(tl.tensor)
    vars(twin).update(vars(block), handle=handle)
    return twin
