"""Arithmetic that Triton's interpreter gets wrong or lacks.

The interpreter keeps bfloat16 and float8 as raw bits and adds those. Here they are real NumPy
types, from ml_dtypes, so every operation rounds as a GPU does.
"""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_FLOATS = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp64": np.float64,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}
# libdevice functions whose PyTorch name is another; the rest go by their own.
_TORCH_NAMES = {
    "fdivide": "div",
    "isfinited": "isfinite",
    "finite": "isfinite",
    "isinfd": "isinf",
    "isnand": "isnan",
    "nearbyint": "round",
    "normcdf": "ndtr",
    "powi": "pow",
    "rint": "round",
    "llrint": "round",
}
_LIBDEVICE = {
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "copysign", "cos",
    "cosh", "erf", "erfc", "erfcx", "erfinv", "exp", "exp2", "expm1", "floor", "fmod", "hypot",
    "isinf", "isnan", "lgamma", "log", "log10", "log1p", "log2", "pow", "rsqrt", "sin", "sinh",
    "sqrt", "tan", "tanh", "trunc",
}  # fmt: skip


class Unsupported(AttributeError):
    """The kernel used an operation that has no CPU version."""


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    scalar = dtype.scalar
    return _named_dtype("uint64" if isinstance(scalar, tl.pointer_type) else scalar.name)


@cache
def _named_dtype(name: str) -> np.dtype[Any]:
    if name.startswith("fp8") and name not in _FLOATS:
        raise Unsupported(f"the type {name}")
    dtype: np.dtype[Any] = np.dtype(_FLOATS.get(name, "bool" if name == "int1" else name))
    return dtype


def reduce_sum(self: Any, block: Any) -> Any:
    """A GPU sums as a tree. Summing 16-bit floats one by one would be far less accurate."""
    data = block.handle.data
    wide = np.float32 if block.dtype.is_floating() and data.itemsize < 4 else None
    total = data.sum(self.axis, wide, keepdims=bool(self.keep_dims))
    return self.to_tensor(total & 1 if data.dtype == bool else total, block.dtype)


def dot_scaled(*_: Any, **__: Any) -> Any:
    raise Unsupported("tl.dot_scaled")


class Arithmetic(InterpreterBuilder):
    def __getattr__(self, name: str) -> Any:
        raise Unsupported

    def get_bf16(self, value: float) -> Any:
        return TensorHandle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16)

    def get_all_ones_value(self, type: Any) -> Any:
        return TensorHandle(~np.zeros(1, numpy_dtype(type)), type.scalar)

    def cast_impl(self, src: Any, dst_type: Any) -> Any:
        data, dtype = src.data, numpy_dtype(dst_type)
        if dst_type.scalar.is_fp8():  # these casts saturate
            largest = float(ml_dtypes.finfo(dtype).max)
            data = data.astype(np.float64).clip(-largest, largest)
        elif dst_type.scalar.is_floating() and data.itemsize < 4:
            data = data.astype(np.float32)
        return TensorHandle(data.astype(dtype), dst_type.scalar)

    def create_fp_to_fp(self, src: Any, dst_type: Any, rounding_mode: Any) -> Any:
        result = self.cast_impl(src, dst_type)
        if getattr(rounding_mode, "name", None) == "RTZ":
            rounded_up = abs(result.data.astype(np.float64)) > abs(src.data.astype(np.float64))
            result.data.view(f"u{result.data.itemsize}")[rounded_up] -= 1
        return result

    def binary_op(self, lhs: Any, rhs: Any, op: Any) -> Any:
        left, right = lhs.data, rhs.data
        if left.dtype == bool and op in (np.add, np.subtract):  # one bit wraps; NumPy saturates
            op = np.not_equal
        result = op(left, right)
        if result.dtype == bool:
            return TensorHandle(result, tl.int1)
        return TensorHandle(result.astype(left.dtype, copy=False), lhs.dtype.scalar)

    def create_minnumf(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_clampf(self, x: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        if propagate_nan == tl.PropagateNan.ALL:
            return self.binary_op(self.binary_op(x, low, np.maximum), high, np.minimum)
        return self.create_minnumf(self.create_maxnumf(x, low), high)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        exact = x.data.astype(np.float64) * y.data.astype(np.float64) + z.data.astype(np.float64)
        return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    def create_dot(self, a: Any, b: Any, acc: Any, *_: Any) -> Any:
        wide = np.float32 if acc.data.itemsize < 4 else acc.data.dtype
        result = np.matmul(a.data.astype(wide), b.data.astype(wide)) + acc.data
        return TensorHandle(result.astype(acc.data.dtype), acc.dtype.scalar)

    def create_histogram(self, values: Any, bins: int, mask: Any) -> Any:
        counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
        counts = np.bincount(values.data[counted].astype(np.int64), minlength=bins)
        return TensorHandle(counts.astype(np.int32), tl.int32)

    def create_assume(self, condition: Any) -> None:
        if not condition.data.all():
            raise ValueError("tl.assume was given a condition that is false")

    def create_inline_asm(self, *_: Any) -> Any:
        raise Unsupported("inline PTX (tl.inline_asm_elementwise)")

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: list[Any], result_type: Any, pure: bool
    ) -> Any:
        name = symbol.removeprefix("__nv_").removeprefix("fast_")
        known = _LIBDEVICE | _TORCH_NAMES.keys()
        name = name if name in known else name.removesuffix("f")
        name = {"fabs": "abs", "llabs": "abs"}.get(name, name)
        if name not in known:
            raise Unsupported(f"libdevice's {name}")
        name = _TORCH_NAMES.get(name, name)
        function = getattr(torch, name, None) or getattr(torch.special, name)
        result = function(*(torch.tensor(np.array(arg.data)) for arg in args))
        return TensorHandle(result.numpy().astype(numpy_dtype(result_type)), result_type.scalar)
