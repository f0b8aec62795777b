"""Record what a GPU makes of PTX, libdevice and `tl.dot_scaled`, for the tests of the simulator.

    python -m tools.ptx_sweep tests/sim/data/ptx.npz.xz

Each instruction and function runs on every pair of its types' edge values. An only operand takes
those, and seeded random values. The GPU must be an H100 or newer.
"""

import io
import itertools
import lzma
import math
import multiprocessing
import random
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

LANES = tl.constexpr(256)
_AT_ONCE = 40  # instructions in one kernel


def _spelt_out(text: str) -> list[str]:
    """Each word, with every choice that it has in braces, as a shell would expand it."""
    words = (re.split(r"[{}]", word) for word in text.split())
    return ["".join(each) for w in words for each in itertools.product(*(p.split(",") for p in w))]


# By the types of the result and the operands. T is the instruction's last type, and R its first.
_FORMS = {
    "T T T": """
        {add,sub,mul.lo,mul.hi,div,rem,min,max}.{s16,u16,s32,u32,s64,u64} {add,sub}.sat.s32
        mul24.lo.{s32,u32} {and,or,xor}.{b16,b32,b64} {add,sub,mul,div}.{rn,rz,rm,rp}.{f32,f64}
        {add,mul,div.rn,min,max}.ftz.f32 {add,mul}.sat.f32 div.{approx,full}{,.ftz}.f32
        {add,sub,mul,min,max}.{f16,f16x2,bf16,bf16x2} {add,mul}.{ftz,sat}.f16x2
        {min,max}{,.NaN}.f32 {min,max}.f64 max.NaN.{f16x2,bf16x2} copysign.{f32,f64}""",
    "T T": """
        {abs,neg}.{s16,s32,s64,f32,ftz.f32,f64,f16,f16x2,bf16,bf16x2} {not,cnot}.{b16,b32,b64}
        brev.{b32,b64} {rcp,sqrt}.{rn,rz,rm,rp}.{f32,f64} rsqrt.approx.f64
        {rcp,sqrt,rsqrt,sin,cos,lg2,ex2}.approx{,.ftz}.f32 tanh.approx.{f32,f16,f16x2,bf16,bf16x2}
        ex2.approx.{f16,f16x2,ftz.bf16,ftz.bf16x2}""",
    "T T T T": """
        {mad.lo,mad.hi,sad}.{s32,u32,s64,u64} fma.{rn,rz,rm,rp}.{f32,f64} mad.rn.f32 prmt.b32
        fma.rn.{ftz,sat}.f32 fma.rn{,.relu}.{f16,f16x2,bf16,bf16x2} shf.{l,r}.{wrap,clamp}.b32""",
    "T T n": "shl.{b16,b32,b64} shr.{b32,s16,u16,s32,u32,s64,u64}",
    "T T n n": "bfe.{s32,u32,s64,u64}",
    "T T T n n": "bfi.{b32,b64}",
    **{f"T T T T {table}": "lop3.b32" for table in ("0xea", "0x1b", "(0xf0&0xcc)^~0xaa&255")},
    "u32 T": "{popc,clz}.{b32,b64} bfind.{s32,u32,s64,u64}",
    "s32 T T": "mul.wide.{s16,u16}",
    "s64 T T": "mul.wide.{s32,u32}",
    "s64 T T s64": "mad.wide.{s32,u32}",
    "s32 R T s32": "dp4a.{s32,u32}.{s32,u32}",
    "T T T pred": "selp.{b16,f32,s64}",
    "pred T": "testp.{finite,infinite,number,notanumber}.f32",
    "pred T T": """
        setp.{eq,ne,lt,le,gt,ge}.{s32,u64,f32,f16,bf16} setp.{lo,ls,hi,hs}.u32 setp.lt.ftz.f32
        setp.{equ,neu,ltu,leu,gtu,geu,num,nan}.{f32,f64}""",
    "pred T T pred": "setp.lt.{and,or,xor}.s32",
    "R T T": """
        set.gt.{u32,f32}.{s32,f32} set.lt.{f16x2,u32}.f16x2 set.geu.bf16x2.bf16x2
        cvt.{rn,rz}{,.relu,.satfinite}.{f16x2,bf16x2}.f32
        cvt.rn.satfinite{,.relu}.{e4m3,e5m2}x2.f32""",
    "R T": """
        cvt{,.sat}.{s8,u8,u16}.{s32,s64} cvt{,.sat}.{u32,u64}.{s8,s64} cvt.{s32,s64}.{u8,s16,u32}
        cvt.{rni,rzi,rmi,rpi}.{s32,u32,s64,u64}.{f32,f64} cvt.rni.{s8,u8,s16,u16}.{f32,f16,f64}
        cvt.rzi.{s32,s64}.{f16,bf16} cvt.{rmi,rpi}.ftz.s32.f32 cvt.rni.sat.s8.f32
        cvt.{rn,rz,rm,rp}.{f32,f64,f16}.{s32,u64,s64} cvt.rn.{f32,f16,bf16}.{u32,s16} cvt.rn.f16.u8
        cvt.{rni,rzi,rmi,rpi}.{f32.f32,f64.f64,f16.f16} cvt.{sat,ftz}.f32.f32 cvt.f64.{f32,f16}
        cvt.{rn,rz,rm,rp}.{f32.f64,f16.f32,bf16.f32,f16.f64} cvt.f32.{f16,bf16} cvt.ftz.f64.f32
        cvt.rn.{relu,satfinite}.{f16,bf16}.f32 cvt.rn.{ftz,sat}.f16.f32 cvt.rn.ftz.f32.f64
        cvt.{rn,rz,rna}.tf32.f32 cvt.rn.f16x2.{e4m3,e5m2}x2 cvt.rn.satfinite.{e4m3,e5m2}x2.f16x2""",
}
_FUNCTIONS = {
    "T T:f32 f64": "floor ceil trunc rint nearbyint round logb {rcp,sqrt}_{rn,rz,rd,ru}",
    "T T:f32": "saturatef rsqrt_rn",
    "T T T:f32 f64": "{add,sub,mul,div}_{rn,rz,rd,ru} copysign",
    "T T T T:f32 f64": "fma fma_{rn,rz,rd,ru}",
    "T T n:f32 f64": "ldexp scalbn",
    "s64 T:f32 f64": "llrint llround",
    "s32 T:f32 f64": "ilogb isnan isinf signbit",
    "s32 T:f32": "finitef float2{int,uint}_{rn,rz,rd,ru} float_as_{int,uint}",
    "s64 T:f32": "float2{ll,ull}_{rn,rz,rd,ru}",
    "s32 T:f64": "isfinited double2{int,uint}_{rn,rz,rd,ru} double2{hi,lo}int",
    "s64 T:f64": "double2{ll,ull}_{rn,rz,rd,ru} double_as_longlong",
    "f32 T:f64": "double2float_{rn,rz,rd,ru}",
    "f32 T:s32": "int2float_{rn,rz,rd,ru} int_as_float",
    "f32 T:u32": "uint2float_{rn,rz,rd,ru} uint_as_float",
    "f32 T:s64": "ll2float_{rn,rz,rd,ru}",
    "f32 T:u64": "ull2float_{rn,rz,rd,ru}",
    "f64 T:s32": "int2double_rn",
    "f64 T:u32": "uint2double_rn",
    "f64 T T:s32": "hiloint2double",
    "f64 T:s64": "ll2double_{rn,rz,rd,ru} longlong_as_double",
    "f64 T:u64": "ull2double_{rn,rz,rd,ru}",
    "s32 T:s32 s64": "clz popc ffs",
    "T T:s32 s64": "brev",
    "T T T:s32 u32": "mulhi mul24",
    "T T T T:s32": "byte_perm",
}
_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


def _types(form: str, mnemonic: str) -> list[str]:
    own = re.findall(r"\.((?:[bsuf]|[bt]f|e\dm)\d+(?:x2)?)\b", mnemonic)
    return [{"T": own[-1], "R": own[0]}.get(each, each) for each in form.split()]


# Each case is a name, and the types of its result and operands.
INSTRUCTIONS = [(m, _types(form, m)) for form, text in _FORMS.items() for m in _spelt_out(text)]
FUNCTIONS = [
    (name, _types(key.split(":")[0], f".{type}"))
    for key, text in _FUNCTIONS.items()
    for type in key.split(":")[1].split()
    for name in _spelt_out(text)
]
GROUPS = [
    cases[first : first + _AT_ONCE]
    for cases in (INSTRUCTIONS, FUNCTIONS)
    for first in range(0, len(cases), _AT_ONCE)
]


def bits(type: str) -> int:
    number = re.fullmatch(r"[a-z]+(\d+)(x2)?", type)
    return int(number[1]) * (2 if number[2] else 1) if number else 16 if type[0] == "e" else 32


@cache
def _values(type: str) -> list[int]:
    """The bits of sixteen edge values, and then of others."""
    rng, width, count = random.Random(type), bits(type), LANES.value
    if type in ("f16x2", "bf16x2"):
        halves = _values(type[:-2])
        return [low | halves[i // 16 * 16 + (5 * i + 3) % 16] << 16 for i, low in enumerate(halves)]
    if type == "n":  # a number of bits
        return [0, 1, 3, 7, 8, 15, 16, 17, 30, 31, 32, 33, 63, 64, 65, 200]
    if type in _DTYPES:
        info = torch.finfo(dtype := getattr(torch, _DTYPES[type]))
        numbers = [0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 3.0, 1 + info.eps, 1 - info.eps / 2, -300.7]
        numbers += [info.tiny, -info.tiny / 4, info.max, math.inf, -math.inf, math.nan]
        numbers += [n / 2 for n in range(-7, 8)] + [info.tiny / 8, 0.5 - info.eps / 4, 464, 65520]
        numbers += [s * 2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64, -25, -130) for s in (1, -1)]
        numbers += [1 + 2.0**-n for n in (3, 4, 8, 11, 24)]
        numbers += [rng.uniform(-1, 1) * 2.0 ** rng.randint(-12, 18) for _ in range(68)]
        raw = torch.tensor((numbers * 2)[:count], dtype=torch.float64).to(dtype)
        return [n % 2**width for n in raw.view(getattr(torch, f"int{width}")).tolist()]
    top = 2 ** (width - 1)
    whole = [0, 1, 2, 7, 33, 128, 255, -1, -7, top, top - 1, top + 1]
    whole += [rng.getrandbits(width) >> rng.choice([0, 0, 5]) for _ in range(count // 2 - 12)]
    return [257 * n for n in range(count)] if type[0] == "e" else [n % 2**width for n in whole] * 2


def operands(types: list[str]) -> np.ndarray:
    """The bits of a case's four operands, with a column for each lane."""
    lane, given = np.arange(LANES.value), [each for each in types[1:] if each[0].isalpha()]
    first, second = np.divmod(lane, 16)
    picks = [first, second, (3 * first + 7 * second) % 16, (first + 5 * second) % 16]
    table = np.zeros((4, LANES.value), np.uint64)
    for i, type in enumerate(given):
        table[i] = np.array(_values(type), np.uint64)[picks[i] if given[1:] else lane]
    return table


def _text(mnemonic: str, types: list[str]) -> str:
    """PTX that moves 64-bit operands into registers of their own widths, and the result out."""
    lines, names = [], []
    for i, type in enumerate(types):
        names.append(f"r{i}" if type[0].isalpha() else type)
        if type == "pred":
            lines += [f".reg .pred r{i}", f"setp.gt.u64 r{i}, ${i}, 100" if i else ""]
        elif type[0].isalpha():
            lines += [f".reg .b{bits(type)} r{i}", f"cvt.u{bits(type)}.u64 r{i}, ${i}" if i else ""]
    out = "selp.b64 $0, 1, 0, r0" if types[0] == "pred" else f"cvt.u64.u{bits(types[0])} $0, r0"
    return "{ " + "; ".join(filter(None, [*lines, f"{mnemonic} {', '.join(names)}", out])) + "; }"


@triton.jit
def instructions(in_ptr: tl.tensor, out_ptr: tl.tensor, TEXTS: tl.constexpr) -> None:
    i = tl.arange(0, LANES)
    for k in tl.static_range(len(TEXTS)):
        at = in_ptr + 4 * k * LANES + i
        given = tl.load(at), tl.load(at + LANES), tl.load(at + 2 * LANES), tl.load(at + 3 * LANES)
        result = tl.inline_asm_elementwise(TEXTS[k], "=l,l,l,l,l", given, tl.int64, True, 1)
        tl.store(out_ptr + k * LANES + i, result)


@triton.constexpr_function
def _word(case: str, position: int) -> str:
    return [*case.split(), "", ""][position]


@triton.constexpr_function
def _dtype(case: str, position: int, raw: bool = False) -> Any:
    type = case.split()[position].replace("n", "s32")
    return tl.dtype(("uint" if raw else {"f": "fp", "u": "uint", "s": "int"}[type[0]]) + type[1:])


@triton.jit
def _operand(at: tl.tensor, CASE: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    raw = tl.load(at + K * LANES).to(_dtype(CASE, K + 2, True))
    return raw.to(_dtype(CASE, K + 2), bitcast=True)


@triton.jit
def _apply(at: tl.tensor, CASE: tl.constexpr) -> tl.tensor:
    FUNCTION: tl.constexpr = getattr(libdevice, _word(CASE, 0))
    if _word(CASE, 3) == "":
        result = FUNCTION(_operand(at, CASE, 0))
    elif _word(CASE, 4) == "":
        result = FUNCTION(_operand(at, CASE, 0), _operand(at, CASE, 1))
    else:
        result = FUNCTION(_operand(at, CASE, 0), _operand(at, CASE, 1), _operand(at, CASE, 2))
    return result.to(_dtype(CASE, 1)).to(_dtype(CASE, 1, True), bitcast=True).to(tl.int64)


@triton.jit
def functions(in_ptr: tl.tensor, out_ptr: tl.tensor, CASES: tl.constexpr) -> None:
    i = tl.arange(0, LANES)
    for k in tl.static_range(len(CASES)):
        result = _apply(in_ptr + 4 * k * LANES + i, tl.constexpr(CASES[k]))
        tl.store(out_ptr + k * LANES + i, result)


def spelt(case: tuple[str, list[str]]) -> str:
    return " ".join([case[0], *case[1]])


def sweep(group: int, device: str) -> np.ndarray:
    """The bits of the results for one of `GROUPS`, with a row for each case."""
    cases = GROUPS[group]
    given = torch.from_numpy(np.stack([operands(types) for _, types in cases]).view(np.int64))
    out = torch.zeros(len(cases), LANES.value, dtype=torch.int64, device=device)
    if cases[0] in INSTRUCTIONS:
        instructions[(1,)](given.to(device), out, tuple(_text(*case) for case in cases))
    else:
        functions[(1,)](given.to(device), out, tuple(map(spelt, cases)))
    return out.cpu().numpy().view(np.uint64)


# The formats of the two operands, and whether the first has scales.
PRODUCTS = [
    ("e2m1", "e2m1", True), ("e4m3", "e5m2", True), ("e2m1", "e4m3", True),
    ("bf16", "e2m1", False), ("fp16", "e4m3", False),
]  # fmt: skip


@triton.jit
def _tile(pointer: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS))


@triton.jit
def scaled(
    a_ptr: tl.tensor, b_ptr: tl.tensor, scales_ptr: tl.tensor, out_ptr: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, SCALED: tl.constexpr,
) -> None:  # fmt: skip
    a = _tile(a_ptr, 32, 32 if A == "e2m1" else 64)
    b = _tile(b_ptr, 32 if B == "e2m1" else 64, 16)
    a_scales = _tile(scales_ptr, 32, 2) if SCALED else None
    result = tl.dot_scaled(a, a_scales, A, b, _tile(scales_ptr + 64, 16, 2), B)
    tl.store(out_ptr + tl.arange(0, 32)[:, None] * 16 + tl.arange(0, 16), result)


def product(case: int, device: str) -> np.ndarray:
    """One of `PRODUCTS`, with a scale of NaN in each operand."""
    rng = random.Random(case)

    def operand(format: str) -> torch.Tensor:
        if format == "e2m1":
            return torch.tensor(rng.choices(range(256), k=2048), dtype=torch.uint8)
        names = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "bf16": "bfloat16"}
        numbers = torch.tensor([rng.uniform(-4, 4) for _ in range(2048)])
        return numbers.to(getattr(torch, names.get(format, "float16")))

    scales = torch.tensor(rng.choices(range(123, 131), k=96), dtype=torch.uint8)
    scales[5] = scales[70] = 255
    tensors = *map(operand, PRODUCTS[case][:2]), scales, torch.zeros(32, 16)
    scaled[(1,)](*(on_device := [each.to(device) for each in tensors]), *PRODUCTS[case])
    return on_device[-1].cpu().numpy()


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(12) as pool:  # nearly all the time is compiling
        groups = pool.starmap_async(sweep, [(i, "cuda") for i in range(len(GROUPS))], 1)
        products = pool.starmap(product, [(i, "cuda") for i in range(len(PRODUCTS))], 1)
        results = np.concatenate(groups.get())
    origin = f"{torch.cuda.get_device_name()}, Triton {triton.__version__}"
    names = list(map(spelt, INSTRUCTIONS + FUNCTIONS))
    np.savez(file := io.BytesIO(), origin=origin, names=names, results=results, products=products)
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))  # half the size of a zip


if __name__ == "__main__":
    main()
