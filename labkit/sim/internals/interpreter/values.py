"""Between a kernel's values and NumPy's, for Python that takes the place of a jitted function."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from labkit.sim.internals.interpreter.contract import Array, Order
from labkit.sim.internals.interpreter.numerics import numpy_dtype


def running_machine() -> Any:
    return interpreter_builder.machine


def scalar(value: Any, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(np.array([value]).astype(numpy_dtype(dtype)), dtype), dtype)


def holding(data: Array, like: Any) -> Any:
    return tl.tensor(TensorHandle(data.reshape(array(like).shape), like.dtype), like.type)


def array(block: Any) -> Array:
    data: Array = block.handle.data
    return data


def ordered_load(pointers: Any, mask: Any, order: Order) -> Any:
    """An atomic load, which Triton has only from 3.9."""
    loaded = interpreter_builder.load(pointers.handle, mask.handle, None, order)
    dtype = pointers.dtype.element_ty
    return tl.tensor(loaded, tl.block_type(dtype, pointers.type.shape) if pointers.shape else dtype)
