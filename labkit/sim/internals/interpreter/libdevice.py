"""NVIDIA's library of functions, as `triton.language.extra.libdevice` calls it."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.ptx.arithmetic import operation
from labkit.sim.ptx.formats import ROUNDINGS, storage, to_integers, unsigned

# Functions that PyTorch has under the same name, and under another.
_AS_IN_TORCH = {
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cos", "cosh",
    "erf", "erfc", "erfcx", "erfinv", "exp", "exp2", "expm1", "fmod", "hypot", "isinf", "isnan",
    "lgamma", "log", "log10", "log1p", "log2", "pow", "rsqrt", "signbit", "sin", "sinh", "sqrt",
    "tan", "tanh",
}  # fmt: skip
_TORCH_NAMES = {name: name for name in _AS_IN_TORCH} | {
    "fabs": "abs", "llabs": "abs", "fdivide": "div", "isfinited": "isfinite", "finite": "isfinite",
    "isinfd": "isinf", "isnand": "isnan", "signbitd": "signbit", "normcdf": "ndtr", "powi": "pow",
}  # fmt: skip
# Functions that are one PTX instruction. Triton builds them to flush float32 subnormals to zero.
_INSTRUCTIONS = {
    "floorf": "cvt.rmi.ftz.f32.f32", "ceilf": "cvt.rpi.ftz.f32.f32", "floor": "cvt.rmi.f64.f64",
    "ceil": "cvt.rpi.f64.f64", "truncf": "cvt.rzi.f32.f32", "trunc": "cvt.rzi.f64.f64",
    "rintf": "cvt.rni.f32.f32", "nearbyintf": "cvt.rni.f32.f32", "rint": "cvt.rni.f64.f64",
    "nearbyint": "cvt.rni.f64.f64", "llrintf": "cvt.rni.ftz.s64.f32", "llrint": "cvt.rni.s64.f64",
    "saturatef": "cvt.ftz.sat.f32.f32", "fmaf": "fma.rn.ftz.f32", "fma": "fma.rn.f64",
    "frsqrt_rn": "rsqrt.ftz.f32", "brev": "brev.b32", "brevll": "brev.b64", "clz": "clz.b32",
    "clzll": "clz.b64", "popc": "popc.b32", "popcll": "popc.b64", "mulhi": "mul.hi.s32",
    "umulhi": "mul.hi.u32", "mul64hi": "mul.hi.s64", "umul64hi": "mul.hi.u64", "sad": "sad.s32",
    "usad": "sad.u32", "mul24": "mul24.lo.s32", "umul24": "mul24.lo.u32",
}  # fmt: skip
_TYPES = {"float": "f32", "double": "f64", "int": "s32", "uint": "u32", "ll": "s64", "ull": "u64"}
_MODES = {"rn": "rn", "rz": "rz", "rd": "rm", "ru": "rp"}


def _exponent(x: Array) -> Array:
    return np.where(x == 0, -np.inf, np.where(np.isfinite(x), np.frexp(x)[1] - 1, abs(x)))


def _run(mnemonic: str, *args: Array) -> Array:
    found = operation(mnemonic)
    assert found
    given = (a.view(storage(type)) for a, type in zip(args, found.sources, strict=True))
    result: Array = found.function(*given)
    return result


_OTHERS: dict[str, Callable[..., Any]] = {
    "round": ROUNDINGS["rna"],
    "llround": lambda x: to_integers(ROUNDINGS["rna"](x).astype(float), storage("s64"), True),
    "logb": _exponent,
    "ilogb": lambda x: np.nan_to_num(_exponent(x), nan=-(2**31)).clip(-(2**31), 2**31 - 1),
    "ldexp": np.ldexp,
    "scalbn": np.ldexp,
    "ffs": lambda n: np.bitwise_count(unsigned(n ^ n - 1)) * (n != 0),
    "ffsll": lambda n: _OTHERS["ffs"](n),
    "byte_perm": lambda a, b, selectors: _run("prmt.b32", a, b, selectors & 0x7777),
    "double2hiint": lambda x: unsigned(x) >> 32,
    "double2loint": unsigned,
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | unsigned(low)).view(float),
}


@cache
def function(symbol: str) -> Callable[..., Array] | None:
    """The function of a symbol such as `__nv_fdiv_rn`. A float result may come as its bits."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    stem, _, mode = name.rpartition("_")
    if name in _INSTRUCTIONS:
        return partial(_run, _INSTRUCTIONS[name])
    if "_as_" in name:
        return unsigned
    if mode in _MODES and (types := re.fullmatch(r"(\w+)2(\w+)", stem)):
        source, to = _TYPES[types[1]], _TYPES[types[2]]
        return partial(_run, f"cvt.{_MODES[mode]}{'i' * (to[0] != 'f')}.ftz.{to}.{source}")
    if mode in _MODES:
        stem = {"fmaf": "ffma", "fma": "dfma"}.get(stem, stem)
        return partial(_run, f"{stem[1:]}.{_MODES[mode]}.{'ftz.f32' if stem[0] == 'f' else 'f64'}")
    for each in (name, name.removesuffix("f")):
        if each in _TORCH_NAMES:
            return partial(_in_torch, _TORCH_NAMES[each])
        if each in _OTHERS:
            return _OTHERS[each]
    return None


def _in_torch(name: str, *args: Array) -> Array:
    in_torch = getattr(torch, name, None) or getattr(torch.special, name)
    result: Array = in_torch(*(torch.tensor(np.array(arg)) for arg in args)).numpy()
    return result
