"""Arithmetic that Triton's interpreter gets wrong or lacks.

The interpreter keeps bfloat16 and float8 as raw bits and adds those. Here they are real NumPy
types, from ml_dtypes, so every operation rounds as a GPU does.
"""

from fractions import Fraction
from functools import cache
from types import SimpleNamespace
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


def running_sum(self: Any, block: Any) -> list[Any]:
    """As `reduce_sum`, for `tl.cumsum`."""
    data = block.handle.data
    wide = np.float32 if block.dtype.is_floating() and data.itemsize < 4 else None
    return [self.to_tensor(np.cumsum(data, self.axis, wide).astype(data.dtype), block.dtype)]


def _to_integers(data: Any, dtype: np.dtype[Any]) -> Any:
    """A GPU's conversion saturates, at 16 bits or more. A narrower result then wraps."""
    bounds = np.iinfo(dtype if dtype.itemsize > 1 else f"{dtype.kind}2")
    wide = data.astype(np.float64)
    result = np.where((wide > bounds.min) & (wide < bounds.max), wide, 0).astype(bounds.dtype)
    result[wide <= bounds.min], result[wide >= bounds.max] = bounds.min, bounds.max
    if 8 in (data.itemsize, dtype.itemsize):  # with 64 bits on either side, NaN sets the top bit
        result[np.isnan(wide)] = bounds.min or bounds.max // 2 + 1
    return result.astype(dtype)


def _quotient(a: Any, b: Any) -> Any:
    """As in C. Dividing by zero sets every bit, of 32 if a 64-bit `a` needs no more."""
    ones = ~np.zeros_like(a)
    if a.itemsize == 8:
        ones = np.where(a >> 32 == 0, 2**32 - 1, ones)
    return np.where(b == 0, ones, (a - np.fmod(a, b)) // b)


def _remainder(a: Any, b: Any) -> Any:
    return np.where(b == 0, a, np.fmod(a, b))


def _float_remainder(a: Any, b: Any) -> Any:
    """`a - trunc(a / b) * b`, with the quotient rounded first. A large one gives nonsense."""
    x, y = (side.astype(np.promote_types(f"f{side.itemsize}", "f4")) for side in (a, b))
    whole = np.trunc(x / y)
    rest = x.astype(np.float64) - whole.astype(np.float64) * y
    if x.itemsize == 8:  # the product is not rounded, and NumPy has nothing wider to keep it in
        for i in map(tuple, np.argwhere(np.isfinite(rest))):
            rest[i] = Fraction(x[i]) - Fraction(whole[i]) * Fraction(y[i])
    return np.where(np.isinf(y), x, rest.astype(x.dtype))


def _smaller(a: Any, b: Any) -> Any:
    """It passes over a NaN, and takes -0.0 to be below 0.0."""
    return np.where(a == b, np.where(np.signbit(a), a, b), np.fmin(a, b))


def _larger(a: Any, b: Any) -> Any:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b))


def as_tf32(block: Any) -> Any:
    """A tensor core ignores the last 13 bits of a float32."""
    kept = block.data.view(np.uint32) & np.uint32(0xFFFF_E000)
    return TensorHandle(kept.view(np.float32), block.dtype)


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
        elif src.dtype.scalar.is_floating() and dtype.kind in "iu":
            data = _to_integers(data, dtype)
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

    def create_sdiv(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, _quotient)

    def create_srem(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, _remainder)

    create_udiv, create_urem = create_sdiv, create_srem

    def create_frem(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, _float_remainder)

    def create_umulhi(self, lhs: Any, rhs: Any) -> Any:
        dtype = lhs.data.dtype
        left, right = (side.data.view(f"u{dtype.itemsize}").astype(object) for side in (lhs, rhs))
        high = (left * right >> 8 * dtype.itemsize).astype(f"u{dtype.itemsize}")
        return TensorHandle(high.view(dtype), lhs.dtype.scalar)

    def create_minnumf(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, _smaller)

    def create_maxnumf(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, _larger)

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

    def create_grid_dependency_wait(self) -> None:
        """Here a launch always ends before the next starts."""

    def create_grid_dependency_launch_dependents(self) -> None:
        """As above."""

    def create_inline_asm(self, asm: str, *_: Any) -> Any:
        if asm.startswith("griddepcontrol."):  # those two, before Triton 3.9
            return SimpleNamespace(get_result=lambda _: self.get_int32(0))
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
