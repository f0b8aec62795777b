"""PTX's types, and how a number is rounded to one.

A register holds a float as its bits. Arithmetic is done on float64, and rounded once at the end.
"""

import math
import re
from collections.abc import Callable, Container
from fractions import Fraction
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from labkit.sim.internals.interpreter.contract import Array

FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# Each takes a number to a whole one: to the nearest, towards zero, down, up, or with ties away.
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x) + np.copysign(abs(x - np.trunc(x)) >= 0.5, x),
}


def is_float(type: str) -> bool:
    return type.removesuffix("x2") in FLOATS


def is_type(word: str) -> bool:
    return is_float(word) or bool(re.fullmatch(r"pred|[bsu](8|16|32|64)", word))


@cache
def storage(type: str) -> np.dtype[Any]:
    """The dtype in which an instruction of this type reads its registers."""
    if is_float(type):
        bits = ml_dtypes.finfo(FLOATS[type.removesuffix("x2")]).bits * (1 + type.endswith("x2"))
        return np.dtype(f"u{max(bits // 8, 1)}")
    return np.dtype(bool if type == "pred" else f"{'ui'[type[0] == 's']}{int(type[1:]) // 8}")


def unsigned(values: Array) -> Array:
    """The same bytes as unsigned integers, so that NaN equals itself and -0.0 is not 0.0."""
    return values.view(_UNSIGNED[values.itemsize])


def decode(bits: Array, type: str, flush: bool = False) -> Array:
    """The numbers, as float64. A pair such as `f16x2` gains a first axis: low, then high."""
    if type.endswith("x2"):
        half = 4 * bits.itemsize
        pair = np.stack([bits & (1 << half) - 1, bits >> half])
        return decode(pair.astype(storage(type[:-2])), type[:-2], flush)
    values = bits.view(FLOATS[type]).astype(np.float64)
    return _flushed(values, type) if flush else values


def encode(values: Array, type: str, mode: str = "rn", modifiers: Container[str] = ()) -> Array:
    """The bits of float64 `values`, rounded to a type."""
    if type.endswith("x2"):
        low, high = encode(values, type[:-2], mode, modifiers).astype(storage(type))
        pair: Array = low | high << 4 * low.itemsize
        return pair
    if "relu" in modifiers:
        values = np.where(values <= 0, 0.0, values)
    if "sat" in modifiers:
        values = np.where(values > 0, np.minimum(values, 1), 0.0)
    if type == "f64":
        return unsigned(values)
    values = _rounded(values, type, mode, modifiers)
    if "ftz" in modifiers:
        values = _flushed(values, type)
    if type == "ue8m0":  # it has no sign, and no zero
        values = np.maximum(abs(values), 2.0**-127)
    nan = {"e2m1": 7, "ue8m0": 255, "tf32": 0x7FFF_E000}.get(type)
    bits = unsigned(values.astype(FLOATS[type]))
    return np.where(np.isnan(values), nan or np.iinfo(bits.dtype).max >> 1, bits)


def _flushed(values: Array, type: str) -> Array:
    return np.where(abs(values) < float(ml_dtypes.finfo(FLOATS[type]).tiny), values * 0, values)


def _rounded(values: Array, type: str, mode: str, modifiers: Container[str]) -> Array:
    info = ml_dtypes.finfo(FLOATS[type])
    digits, largest = (10, 2047 * 2.0**117) if type == "tf32" else (info.nmant, float(info.max))
    least = info.minexp - ("ftz" in modifiers)  # a number just too small to keep is not rounded up
    last_place = np.maximum(np.frexp(values)[1] - 1, least) - digits
    result = np.ldexp(ROUNDINGS[mode](np.ldexp(values, -last_place)), last_place)
    result = np.where(np.isinf(values), values, result)
    inwards = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
    limit = np.where(("satfinite" in modifiers) | inwards & np.isfinite(values), largest, np.inf)
    return np.where(abs(result) > largest, np.copysign(limit, values), result)


def sum_to_round(a: Array, b: Array, mode: str) -> Array:
    """`a + b`, with its last bit set if it is inexact. Rounding that again does no harm."""
    if mode == "rm":  # here x - x is -0.0
        return -sum_to_round(-a, -b, "rp")
    total = a + b
    lost = (a - (total - (total - a))) + (b - (total - a))
    is_even = (unsigned(total) & 1 == 0) & (abs(lost) > 0)
    return np.where(is_even, np.nextafter(total, lost * np.inf), total)


def exactly(function: Callable[..., Fraction], rough: Array, args: list[Array], mode: str) -> Array:
    """A float64 result, worked out in fractions. The `rough` one is right for inf and NaN."""
    result, args = rough.copy(), list(np.broadcast_arrays(*args))
    for i in map(tuple, np.argwhere(np.isfinite(args).all(axis=0))):
        try:
            exact = function(*(Fraction(each[i].item()) for each in args))
        except (ZeroDivisionError, ValueError):
            continue
        sign = 1 if exact > 0 else -1
        nearest = float(exact) if abs(exact) < 2**1024 - 2**970 else sign * math.inf
        way = {"rz": -sign, "rm": -1, "rp": 1}.get(mode, 0)
        if (way < 0 and nearest > exact) or (way > 0 and nearest < exact):
            nearest = math.nextafter(nearest, way * math.inf)
        result[i] = nearest if exact else result[i]
    return result


def to_integers(whole: Array, dtype: np.dtype[Any], from_64_bits: bool) -> Array:
    """A GPU's conversion saturates. NaN gives 0, or with 64 bits on either side, the top bit."""
    bounds = np.iinfo(dtype)
    result = np.where((whole > bounds.min) & (whole < bounds.max), whole, 0).astype(dtype)
    result[whole <= bounds.min], result[whole >= bounds.max] = bounds.min, bounds.max
    if from_64_bits or dtype.itemsize == 8:
        result[np.isnan(whole)] = bounds.min or bounds.max // 2 + 1
    return result
