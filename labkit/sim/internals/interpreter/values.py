"""Between a kernel's values and NumPy's."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from labkit.sim.internals.interpreter.numerics import numpy_dtype


def scalar(value: Any, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(np.array([value]).astype(numpy_dtype(dtype)), dtype), dtype)


def plain(value: Any) -> Any:
    """A block's array, or a constant's Python value."""
    return (
        value.handle.data if isinstance(value, tl.tensor) else tl.core._unwrap_if_constexpr(value)
    )
