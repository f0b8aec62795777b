"""The instructions that only compute. To add one, give it a row here and in tools/ptx_sweep.py."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.ptx import formats
from labkit.sim.ptx.formats import ROUNDINGS, decode, encode, is_float, storage, unsigned


class Operation(NamedTuple):
    sources: list[str]  # the type of each
    function: Callable[..., Any]  # gives an array, or for `setp`, one for each of two predicates


def smaller(a: Array, b: Array) -> Array:
    """It passes over a NaN, and takes -0.0 to be below 0.0."""
    return np.where(a == b, np.where(np.signbit(a), a, b), np.fmin(a, b))


def larger(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b))


def quotient(a: Array, b: Array) -> Array:
    """As in C. Dividing by zero sets every bit."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def high_product(a: Array, b: Array) -> Array:
    product: Array = a.astype(object) * b.astype(object) >> 8 * a.itemsize
    return product.astype(a.dtype)


def _wide(a: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _saturated(a: Array, dtype: Any) -> Array:
    ours, theirs = np.iinfo(a.dtype), np.iinfo(dtype)
    return a.clip(max(ours.min, theirs.min), min(ours.max, theirs.max)).astype(dtype)


def _bit_length(a: Array) -> Array:
    for step in (1, 2, 4, 8, 16, 32):
        a = a | a >> step
    length: Array = np.bitwise_count(a).astype(np.uint32)
    return length


def _reversed_bits(a: Array) -> Array:
    bits = np.unpackbits(a.byteswap().ravel().view(np.uint8))
    return np.packbits(bits, bitorder="little").view(a.dtype).reshape(a.shape)


def _shifted(shift: np.ufunc, a: Array, by: Array) -> Array:
    """Shifting by the whole width, or more, leaves nothing but the sign."""
    result: Array = shift(a, np.minimum(by, 64).astype(a.dtype))
    return result


def _field(like: Array, length: Array) -> Array:
    return ~_shifted(np.left_shift, ~np.zeros_like(like), length & 255)


def _extract(a: Array, start: Array, length: Array) -> Array:
    mask = _field(a, length)
    value: Array = _shifted(np.right_shift, a, start & 255) & mask
    if a.dtype.kind == "u":
        return value
    sign = mask & ~(unsigned(mask) >> 1).view(a.dtype)
    return np.where(value & sign, value | ~mask, value)


def _insert(a: Array, b: Array, start: Array, length: Array) -> Array:
    a, mask = (_shifted(np.left_shift, each, start & 255) for each in (a, _field(b, length)))
    return np.asarray(a & mask | b & ~mask)


def _joined(low: Array, high: Array) -> Array:
    return np.asarray(_wide(low) | _wide(high) << 32)


def _permute(a: Array, b: Array, selectors: Array) -> Array:
    """Each of four hex digits picks a byte. With its top bit set, it takes only the byte's sign."""
    result = np.zeros_like(selectors)
    for position in range(4):
        digit = selectors >> 4 * position
        byte = (_joined(a, b) >> 8 * (digit & 7)).astype(np.uint32) & 255
        result = result | np.where(digit & 8, 255 * (byte >> 7), byte) << 8 * position
    return result


def _truth_table(a: Array, b: Array, c: Array, table: Array) -> Array:
    terms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)
    )
    return reduce(operator.or_, (term * (table >> row & 1) for row, term in enumerate(terms)))


def _dot_of_bytes(a: Array, b: Array, c: Array) -> Array:
    left, right = (each[..., None].copy().view(f"{each.dtype.kind}1") for each in (a, b))
    return np.asarray((left.astype(np.int64) * right).sum(axis=-1) + c).astype(np.uint32)


# By the instruction without its types: the types of its sources, and what it computes. T is its
# own type, W is twice as wide, and S is its second type.
_INTEGERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("T T", np.add),
    "sub": ("T T", np.subtract),
    "add.sat": ("T T", lambda a, b: _saturated(_wide(a) + b, a.dtype)),
    "sub.sat": ("T T", lambda a, b: _saturated(_wide(a) - b, a.dtype)),
    "mul.lo": ("T T", np.multiply),
    "mul.hi": ("T T", high_product),
    "mul.wide": ("T T", lambda a, b: _wide(a) * b),
    "mul24.lo": ("T T", lambda a, b: (a << 8 >> 8) * (b << 8 >> 8)),
    "mad.lo": ("T T T", lambda a, b, c: a * b + c),
    "mad.hi": ("T T T", lambda a, b, c: high_product(a, b) + c),
    "mad.wide": ("T T W", lambda a, b, c: _wide(a) * b + c),
    "div": ("T T", quotient),
    "rem": ("T T", lambda a, b: np.where(b == 0, quotient(a, b), np.fmod(a, b))),
    "sad": ("T T T", lambda a, b, c: np.where(a < b, b - a, a - b) + c),
    "dp4a": ("T S u32", _dot_of_bytes),
    "abs": ("T", np.abs),
    "neg": ("T", np.negative),
    "min": ("T T", np.minimum),
    "max": ("T T", np.maximum),
    "and": ("T T", np.bitwise_and),
    "or": ("T T", np.bitwise_or),
    "xor": ("T T", np.bitwise_xor),
    "not": ("T", np.invert),
    "cnot": ("T", lambda a: (a == 0).astype(a.dtype)),
    "shl": ("T u32", partial(_shifted, np.left_shift)),
    "shr": ("T u32", partial(_shifted, np.right_shift)),
    "shf.l.wrap": ("T T T", lambda a, b, n: _joined(a, b) << (n & 31) >> 32),
    "shf.l.clamp": ("T T T", lambda a, b, n: _joined(a, b) << np.minimum(n, 32) >> 32),
    "shf.r.wrap": ("T T T", lambda a, b, n: _joined(a, b) >> (n & 31)),
    "shf.r.clamp": ("T T T", lambda a, b, n: _joined(a, b) >> np.minimum(n, 32)),
    "popc": ("T", np.bitwise_count),
    "clz": ("T", lambda a: 8 * a.itemsize - _bit_length(a)),
    "bfind": ("T", lambda a: _bit_length(np.where(a < 0, ~a, a)) - 1),
    "brev": ("T", _reversed_bits),
    "bfe": ("T u32 u32", _extract),
    "bfi": ("T T u32 u32", _insert),
    "prmt": ("T T T", _permute),
    "lop3": ("T T T T", _truth_table),
}
_ANY_TYPE: dict[str, tuple[str, Callable[..., Any]]] = {
    "mov": ("T", lambda a: a),
    "cvta": ("T", lambda a: a),  # here an address is the same in every space
    "selp": ("T T pred", lambda a, b, first: np.where(first, a, b)),
}
# The number of sources, and the function. An approximate instruction gives the exact answer here.
_FLOATS: dict[str, tuple[int, Callable[..., Any]]] = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "fma": (3, lambda a, b, c: a * b + c),
    "mad": (3, lambda a, b, c: a * b + c),
    "div": (2, operator.truediv),
    "rcp": (1, lambda a: 1 / a),
    "sqrt": (1, lambda a: _exact_root(a) if isinstance(a, Fraction) else np.sqrt(a)),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "lg2": (1, np.log2),
    "ex2": (1, np.exp2),
    "tanh": (1, np.tanh),
    "abs": (1, np.abs),
    "neg": (1, np.negative),
    "min": (2, smaller),
    "max": (2, larger),
    "copysign": (2, lambda sign, size: np.copysign(size, sign)),
}
# The two terms of each instruction whose sum float64 may not hold.
_SUMS: dict[str, Callable[..., tuple[Array, Array]]] = {
    "add": lambda a, b: (a, b),
    "sub": lambda a, b: (a, -b),
    "fma": lambda a, b, c: (a * b, c),
    "mad": lambda a, b, c: (a * b, c),
}
_TESTS: dict[str, Callable[..., Any]] = {
    "eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal,
    "ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: (a == a) & (b == b),
}  # fmt: skip
# These are true if either side is NaN, so each is the opposite of another.
_OPPOSITES = {
    "equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num",
}  # fmt: skip
_CLASSES: dict[str, Callable[..., Any]] = {
    "finite": np.isfinite, "infinite": np.isinf, "number": lambda a: a == a, "notanumber": np.isnan,
}  # fmt: skip
_LOGIC = {"and", "or", "xor"}
_FLOAT_MODIFIERS = {*ROUNDINGS, "ftz", "sat", "satfinite", "relu", "approx", "full", "NaN"}
_TO_WHOLE = {"rni", "rzi", "rmi", "rpi"}
_MODES = ROUNDINGS.keys() | _TO_WHOLE


@cache
def operation(mnemonic: str) -> Operation | None:
    """What an instruction such as `fma.rn.f16x2` computes, if it is known."""
    name, *words = mnemonic.split(".")
    types = [word for word in words if formats.is_type(word)]
    modifiers = [word for word in words if word not in types]
    if not types:
        return None
    type, given, untyped = types[0], set(modifiers), ".".join([name, *modifiers])
    mode = next((word[:2] if word in _TO_WHOLE else word for word in given & _MODES), "rn")
    if name == "cvt" and len(types) == 2 and given <= _FLOAT_MODIFIERS | _TO_WHOLE:
        two = type.endswith("x2") and not types[1].endswith("x2")
        return Operation(types[1:] * (1 + two), partial(_convert, type, types[1], mode, given))
    if name in ("setp", "set") and len(tests := given - _LOGIC - {"ftz"}) == 1:
        test = tests.pop()
        if test in _TESTS or test in _OPPOSITES:
            sources = types[-1:] * 2 + ["pred"] * len(given & _LOGIC)
            return Operation(sources, partial(_compare, name, types, test, given))
    if name == "testp" and (is_one := _CLASSES.get(".".join(modifiers))):
        return Operation(types, lambda a: is_one(decode(a, type)))
    if is_float(type) and name in _FLOATS and len(types) == 1 and given <= _FLOAT_MODIFIERS:
        return Operation(types * _FLOATS[name][0], partial(_on_floats, name, type, mode, given))
    if row := _ANY_TYPE.get(name) or (not is_float(type) and _INTEGERS.get(untyped)):
        named = {"T": type, "S": types[-1], "W": f"{type[0]}{16 * storage(type).itemsize}"}
        return Operation([named.get(each, each) for each in row[0].split()], row[1])
    return None


def _exact_root(a: Fraction) -> Fraction:
    """Far more digits than float64 has, of which the last is set if the rest are inexact."""
    root = math.isqrt(scaled := int(a * 4**1200))
    return Fraction(2 * root + (root * root != scaled), 2**1201)


def _on_floats(name: str, type: str, mode: str, modifiers: set[str], *sources: Array) -> Array:
    function = _FLOATS[name][1]
    args = [decode(each, type, "ftz" in modifiers) for each in sources]
    if name in _SUMS and (type != "f64" or mode != "rn"):
        result = formats.sum_to_round(*_SUMS[name](*args), mode)
    else:
        result = function(*args)
    if type == "f64" and (mode != "rn" or len(args) == 3):
        result = formats.exactly(function, result, args, mode)
        if len(args) == 3:  # the product is not rounded, so it cannot overflow
            is_finite = np.isfinite(args[0]) & np.isfinite(args[1])
            result = np.where(is_finite & np.isinf(args[2]), args[2], result)
    if "NaN" in modifiers:
        result = np.where(np.isnan(args[0]) | np.isnan(args[1]), np.nan, result)
    if name == "div" and "approx" in modifiers:  # it multiplies by a reciprocal that has run out
        result = np.where(abs(args[1]) > 2.0**126, args[0] * np.copysign(0, args[1]), result)
    return encode(result, type, mode, modifiers)


def _convert(to: str, type: str, mode: str, modifiers: set[str], *sources: Array) -> Array:
    a = sources[0]
    if not is_float(type) and not is_float(to):
        return _saturated(a, storage(to)) if "sat" in modifiers else a.astype(storage(to))
    if not is_float(type):  # float64 holds each half of an integer exactly
        low = a & 0xFFFF_FFFF if a.itemsize == 8 else np.zeros_like(a)
        halves = [(a - low).astype(np.float64), low.astype(np.float64)]
        if to == "f64":
            return unsigned(formats.exactly(operator.add, halves[0] + halves[1], halves, mode))
        return encode(formats.sum_to_round(halves[0], halves[1], mode), to, mode, modifiers)
    flush = "ftz" in modifiers and type == "f32"
    values = decode(a, type, flush)
    if sources[1:]:  # the first source goes in the upper half
        values = np.stack(np.broadcast_arrays(decode(sources[1], type, flush), values))
    if modifiers & _TO_WHOLE:
        values = ROUNDINGS[mode](values)
    if not is_float(to):
        return formats.to_integers(values, storage(to), type == "f64")
    return encode(values, to, mode, modifiers if to == "f32" else modifiers - {"ftz"})


def _compare(
    name: str, types: list[str], test: str, modifiers: set[str], a: Array, b: Array, *third: Array
) -> Any:
    if is_float(type := types[-1]):
        a, b = (decode(each, type, "ftz" in modifiers) for each in (a, b))
    holds = _TESTS[test](a, b) if test in _TESTS else ~_TESTS[_OPPOSITES[test]](a, b)
    both = list(holds) if type.endswith("x2") else [holds, ~holds]
    for logic in modifiers & _LOGIC:
        both = [_INTEGERS[logic][1](each, *third) for each in both]
    if name == "setp":
        return both
    holds = np.stack(both) if type.endswith("x2") else both[0]
    if is_float(types[0]):
        return encode(holds.astype(np.float64), types[0])
    if type.endswith("x2"):
        return (holds[0] * 0xFFFF | holds[1] * 0xFFFF_0000).astype(np.uint32)
    return -holds.astype(storage(types[0]))
