"""Arithmetic that Triton's interpreter gets wrong or lacks.

The interpreter keeps bfloat16 and float8 as raw bits and adds those. Here they are real NumPy
types, from ml_dtypes, so every operation rounds as a GPU does.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from labkit.sim.internals.interpreter import libdevice
from labkit.sim.internals.interpreter.contract import Unsupported, marks_of, put_marks
from labkit.sim.ptx.arithmetic import high_product, larger, quotient, smaller
from labkit.sim.ptx.formats import to_integers, unsigned

_FLOATS = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp64": np.float64,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    scalar = dtype.scalar
    return _named_dtype("uint64" if isinstance(scalar, tl.pointer_type) else scalar.name)


@cache
def _named_dtype(name: str) -> np.dtype[Any]:
    if name.startswith("fp8") and name not in _FLOATS:
        raise Unsupported(f"the type {name}")
    dtype: np.dtype[Any] = np.dtype(_FLOATS.get(name, "bool" if name == "int1" else name))
    return dtype


def scalar(value: Any, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(np.array([value]).astype(numpy_dtype(dtype)), dtype), dtype)


def plain(value: Any) -> Any:
    """A block's array, or a constant's Python value."""
    is_block = isinstance(value, tl.tensor)
    return value.handle.data if is_block else tl.core._unwrap_if_constexpr(value)


def as_tuple(values: Any) -> tuple[Any, ...]:
    """For the places where Triton takes or gives either one value or several."""
    return tuple(values) if isinstance(values, list | tuple | tl.tuple) else (values,)


def reduce_sum(self: Any, block: Any) -> Any:
    """A GPU sums as a tree. Summing 16-bit floats one by one would be far less accurate."""
    data = block.handle.data
    wide = np.float32 if block.dtype.is_floating() and data.itemsize < 4 else None
    total = data.sum(self.axis, wide, keepdims=bool(self.keep_dims))
    return self.to_tensor(total & 1 if data.dtype == bool else total, block.dtype)


def running_sum(self: Any, block: Any) -> list[Any]:
    """`tl.cumsum`, with 16-bit floats summed in float32, which is nearer to a GPU's tree."""
    data = block.handle.data
    wide = np.float32 if block.dtype.is_floating() and data.itemsize < 4 else None
    return [self.to_tensor(np.cumsum(data, self.axis, wide).astype(data.dtype), block.dtype)]


def _to_integers(data: Any, dtype: np.dtype[Any]) -> Any:
    """A GPU's conversion saturates, at 16 bits or more. A narrower result then wraps."""
    wide = dtype if dtype.itemsize > 1 else np.dtype(f"{dtype.kind}2")
    return to_integers(data.astype(np.float64), wide, data.itemsize == 8).astype(dtype)


def _quotient(a: Any, b: Any) -> Any:
    """The compiler divides in 32 bits if a 64-bit `a` needs no more, which shows if `b` is zero."""
    result = quotient(a, b)
    return np.where((b == 0) & (a >> 32 == 0), 2**32 - 1, result) if a.itemsize == 8 else result


def remainder(a: Any, b: Any) -> Any:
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


def as_tf32(block: Any) -> Any:
    """A tensor core ignores the last 13 bits of a float32."""
    kept = block.data.view(np.uint32) & np.uint32(0xFFFF_E000)
    return TensorHandle(kept.view(np.float32), block.dtype)


def dot_scaled(original: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Triton expects the names of the formats as the compiler gives them."""

    def boxed(value: Any) -> Any:
        return tl.constexpr(value) if isinstance(value, str) else value

    return original(*map(boxed, args), **{name: boxed(value) for name, value in named.items()})


def _scaled(operand: tuple[Any, ...], axis: int, k_pack: bool, dtype: Any) -> Any:
    """An operand of `tl.dot_scaled`, whose `axis` is summed over, as it enters the product."""
    block, scales, format = operand
    values, marks = block.data, np.zeros(block.data.shape, np.int32) + marks_of(block)
    if format.name == "E2M1":  # two in a byte, with the first in its low half
        packed = axis if k_pack else -3 - axis
        marks = marks.repeat(2, packed)
        values = np.stack([values & 15, values >> 4], packed).reshape(marks.shape)
        values = values.view(ml_dtypes.float4_e2m1fn)
    values = values.astype(np.float32)
    if scales is not None:  # the last axis of the scales is K, for both operands
        factors = scales.data
        if factors.dtype.kind in "iu":
            factors = factors.view(ml_dtypes.float8_e8m0fnu)
        factors, scale_marks = (
            np.broadcast_to(each, factors.shape)
            .swapaxes(-1, axis)
            .repeat(values.shape[axis] // factors.shape[-1], axis)
            for each in (factors.astype(np.float32), marks_of(scales))
        )
        values = values * factors
        marks = np.maximum(marks, scale_marks * (values != 0))
    return put_marks(TensorHandle(values.astype(numpy_dtype(dtype)), dtype), marks)


def _binary(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, lhs, rhs: self.binary_op(lhs, rhs, op)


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

    create_sdiv = create_udiv = _binary(_quotient)
    create_srem = create_urem = _binary(remainder)
    create_frem = _binary(_float_remainder)
    create_minnumf, create_maxnumf = _binary(smaller), _binary(larger)
    create_umulhi = _binary(lambda a, b: high_product(unsigned(a), unsigned(b)))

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

    def create_dot_scaled(self, *args: Any) -> Any:
        """Cards with no instruction for it scale each operand in 16 bits, and then multiply."""
        a, b, (_, a_k_pack, b_k_pack, acc) = args[:3], args[3:6], args[6:]
        dtype = tl.float16 if "FP16" in (a[2].name, b[2].name) else tl.bfloat16
        left, right = _scaled(a, -1, a_k_pack, dtype), _scaled(b, -2, b_k_pack, dtype)
        return self.create_dot(left, right, acc, ir.INPUT_PRECISION.IEEE)

    def create_histogram(self, values: Any, bins: int, mask: Any) -> Any:
        counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
        counts = np.bincount(values.data[counted].astype(np.int64), minlength=bins)
        return TensorHandle(counts.astype(np.int32), tl.int32)

    def create_grid_dependency_wait(self) -> None:
        """Here a launch always ends before the next starts."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: list[Any], result_type: Any, pure: bool
    ) -> Any:
        if not (function := libdevice.function(symbol)):
            raise Unsupported(f"libdevice's {symbol.removeprefix('__nv_').removesuffix('f')}")
        result, dtype = function(*(arg.data for arg in args)), numpy_dtype(result_type)
        as_bits = result.dtype.kind == "u" and dtype.kind == "f"
        data = result.view(dtype) if as_bits else result.astype(dtype)
        return TensorHandle(data, result_type.scalar)
