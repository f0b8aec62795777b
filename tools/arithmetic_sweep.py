"""Record what a GPU makes of awkward numbers, for the tests of the simulator's arithmetic.

    python -m tools.arithmetic_sweep tests/sim/data/arithmetic.npz

Each operation and each cast runs on every pair of a dtype's edge values and seeded random ones,
as a block and as scalars.
"""

import random
import sys

import numpy as np
import torch
import triton
import triton.language as tl

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
SHARED = ("+", "-", "*", "%", "minimum", "maximum", "<", "negative", "abs")
OPERATIONS = {
    **dict.fromkeys(INTEGERS, (*SHARED, "//", "<<", ">>", "^", "umulhi")),
    **dict.fromkeys(FLOATS, (*SHARED, "/")),
}
VALUES = 16
PAIRS = tl.constexpr(VALUES * VALUES)


@triton.jit
def _apply(a: tl.tensor, b: tl.tensor, out_ptr: tl.tensor) -> None:
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    results: tl.tuple = (a + b, a - b, a * b, a % b)
    results += (tl.minimum(a, b), tl.maximum(a, b), a < b, -a, tl.abs(a))
    if a.dtype.is_floating():
        results += (a / b,)
    else:
        shift = b & (BITS - 1)
        results += (a // b, a << shift, a >> shift, a ^ b)
        results += (tl.umulhi(a, b) if BITS >= 32 else a,)
    for row in tl.static_range(len(results)):
        tl.store(out_ptr + row * PAIRS, results[row].to(a.dtype))


@triton.jit
def operate(a_ptr: tl.tensor, b_ptr: tl.tensor, out_ptr: tl.tensor, SCALAR: tl.constexpr) -> None:
    i = tl.program_id(0) * 37 % PAIRS if SCALAR else tl.arange(0, PAIRS)
    _apply(tl.load(a_ptr + i), tl.load(b_ptr + i), out_ptr + i)


@triton.jit
def cast(a_ptr: tl.tensor, outs: tl.tuple, COUNT: tl.constexpr) -> None:
    i = tl.arange(0, COUNT)
    for k in tl.static_range(len(outs)):
        tl.store(outs[k] + i, tl.load(a_ptr + i).to(outs[k].dtype.element_ty))


def values(name: str) -> torch.Tensor:
    dtype, rng = getattr(torch, name), random.Random(name)
    if name in FLOATS:
        edges = [0.0, -0.0, 1.0, 3.0, -2.5, 300.0, -4e4, 3e9, -3e9, 1e10, 1e20, np.inf, np.nan]
        numbers = edges + [rng.uniform(-200, 200) for _ in range(VALUES - len(edges))]
        return torch.tensor(numbers, dtype=torch.float64).to(dtype)
    low, high = np.iinfo(name).min, np.iinfo(name).max
    whole = [0, 1, 2, 5, 7, high, high - 1, high // 2 + 1, low + 3, *([-1, -7, low] * (low < 0))]
    whole += [rng.randint(low, high) for _ in range(VALUES - len(whole))]
    return torch.from_numpy(np.array(whole, name))


def sweep(name: str, device: str) -> dict[str, torch.Tensor]:
    """The results for one dtype. Those of "block" and "scalars" have a row for each operation."""
    given = values(name)
    first, second = np.divmod(np.arange(PAIRS.value), VALUES)
    raw = given.view(getattr(torch, f"int{8 * given.itemsize}"))
    a, b = (raw[index].view(given.dtype).to(device) for index in (first, second))
    results = {}
    for form, programs in (("block", 1), ("scalars", 24)):
        out = results[form] = a.new_zeros(len(OPERATIONS[name]), PAIRS.value)
        operate[(programs,)](a, b, out, form == "scalars", enable_fp_fusion=True)
    casts = {to: a.new_zeros(VALUES, dtype=getattr(torch, to)) for to in OPERATIONS}
    cast[(1,)](given.to(device), tuple(casts.values()), VALUES)
    return {form: out.cpu() for form, out in (results | casts).items()}


def main() -> None:
    arrays = {
        f"{name} {form}": out.view(torch.uint8).numpy()
        for name in OPERATIONS
        for form, out in sweep(name, "cuda").items()
    }
    origin = f"{torch.cuda.get_device_name()}, Triton {triton.__version__}"
    np.savez_compressed(sys.argv[1], origin=origin, **arrays)  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
