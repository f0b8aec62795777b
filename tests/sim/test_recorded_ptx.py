"""The simulator's numbers against those that `tools/ptx_sweep.py` recorded on a GPU."""

import io
import lzma
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.sim import run
from labkit.sim.ptx import arithmetic
from labkit.sim.ptx.formats import decode, is_float, storage
from tools import ptx_sweep

PACKED = (Path(__file__).with_name("data") / "ptx.npz.xz").read_bytes()
RECORDED = np.load(io.BytesIO(lzma.decompress(PACKED)))
BY_NAME = dict(zip(RECORDED["names"].tolist(), RECORDED["results"], strict=True))


def numbers(bits, type):
    with np.errstate(invalid="ignore"):
        return decode(bits.astype(storage(type)), type)


def agree(name, types, ours, theirs):
    """For each lane. The bits must be the same, but for a NaN's and an approximation's."""
    if not is_float(types[0]) and name != "ilogb":
        return ours == theirs
    first = numbers(ptx_sweep.operands(types)[0], types[1]) if is_float(types[1]) else 0
    # Built to flush float32 subnormals, libdevice makes nonsense of them in these four.
    same = (types[1] == "f32" and name in ("ilogb", "logb", "ldexp", "scalbn")) & (
        (first != 0) & (abs(first) < 2.0**-126)
    )
    if name == "ilogb":
        return same | (ours == theirs)
    a, b = numbers(ours, types[0]), numbers(theirs, types[0])
    same = same | (np.isnan(a) & np.isnan(b)) | (a.view(np.int64) == b.view(np.int64))
    if ".approx" in name or ".full" in name:
        relative = {"f16": 2**-9, "bf16": 2**-7}.get(types[0].removesuffix("x2"), 2**-21)
        relative = max(relative, 2**-15 * name.startswith("tanh"))
        absolute = {"lg2": 2**-22, "sin": 2**-20, "cos": 2**-20}.get(name[:3], 0)
        if name[:3] in ("sin", "cos"):  # a GPU first rounds the angle, as a share of a turn
            absolute += 2**-22 * np.nan_to_num(abs(first))
        same |= np.isclose(a, b, relative, absolute)
    return same.reshape(-1, len(ours)).all(axis=0)


@pytest.mark.parametrize("group", range(len(ptx_sweep.GROUPS)))
def test_instructions_and_libdevice_give_the_gpus_values(group):
    trace = run(lambda: ptx_sweep.sweep(group, "cpu"), fake_gpu=False, tracks_taint=False)
    assert trace.exception is None
    for case, ours in zip(ptx_sweep.GROUPS[group], trace.result, strict=True):
        theirs = BY_NAME[ptx_sweep.spelt(case)]
        for lane in np.flatnonzero(~agree(*case, ours, theirs)):
            given = [f"{bits:#x}" for bits in ptx_sweep.operands(case[1])[:, lane]]
            pytest.fail(f"{case} of {given} gives {ours[lane]:#x}, and a GPU {theirs[lane]:#x}")


def test_the_sweep_has_every_row_of_the_tables():
    for row in [*arithmetic._INTEGERS, *arithmetic._FLOATS]:
        assert any(name.startswith(f"{row}.") for name in BY_NAME), row


@pytest.mark.parametrize("case", range(len(ptx_sweep.PRODUCTS)))
def test_scaled_products_give_the_gpus_values(case):
    with labkit.simulate():
        ours = ptx_sweep.product(case, "cpu")
    theirs = RECORDED["products"][case]
    assert 0 < np.isnan(theirs).mean() < 0.1
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2**-21 * np.nanmax(abs(theirs)))


@pytest.mark.parametrize(
    ("mnemonic", "operands", "result"),
    [
        ("cvt.rn.satfinite.e2m1x2.f32", [-2.5, 100.0], 0xC7),
        ("cvt.rn.satfinite.e2m1x2.f32", [0.25, 0.75], 0x02),
        ("cvt.rp.satfinite.ue8m0x2.f32", [3.0, 0.0], 0x8100),
        ("cvt.rz.satfinite.ue8m0x2.f32", [3.0, 0.75], 0x807E),
    ],
)
def test_formats_that_need_a_newer_card_follow_their_definitions(mnemonic, operands, result):
    bits = np.array(operands, np.float32).view(np.uint32)[:, None]
    assert arithmetic.operation(mnemonic).function(*bits).item() == result


@triton.jit
def scaled(a_ptr, b_ptr, scales_ptr, out_ptr, groups, K_PACK: tl.constexpr, MASKS: tl.constexpr):
    i, k, g = tl.arange(0, 16), tl.arange(0, 64), tl.arange(0, 2)
    if K_PACK:
        a = tl.load(a_ptr + i[:, None] * 32 + tl.arange(0, 32))
    else:
        a = tl.load(a_ptr + tl.arange(0, 8)[:, None] * 64 + k)
    b = tl.load(b_ptr + k[:, None] * 16 + i, k[:, None] < 32 * groups, other=0.0)
    scales = tl.load(scales_ptr + i[:, None] * groups + g, g < (groups if MASKS else 2))
    result = tl.dot_scaled(a, scales, "e2m1", b, None, "bf16", lhs_k_pack=K_PACK)
    tl.store(out_ptr + i[:, None] * 16 + i, result)


def test_pairs_of_e2m1_may_lie_along_either_axis():
    codes, b = torch.randint(16, (16, 64), dtype=torch.uint8), torch.randint(4, (64, 16)).bfloat16()
    scales, out = torch.full((16, 2), 128, dtype=torch.uint8), torch.zeros(2, 16, 16)
    with labkit.simulate():
        scaled[(1,)](codes[:, ::2] | codes[:, 1::2] << 4, b, scales, out[0], 2, True, True)
        scaled[(1,)](codes[::2] | codes[1::2] << 4, b, scales, out[1], 2, False, True)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert (out == 2 * torch.cat([sizes, -sizes])[codes.long()] @ b.float()).all()


def test_scales_need_their_mask_too():
    a, b = torch.ones(16, 32, dtype=torch.uint8), torch.ones(32, 16).bfloat16()
    arguments = a, b, torch.full((16, 1), 127, dtype=torch.uint8), torch.zeros(16, 16), 1, True
    with pytest.raises(labkit.OutOfBoundsError, match="scales_ptr"), labkit.simulate():
        scaled[(1,)](*arguments, False)
    with labkit.simulate():
        scaled[(1,)](*arguments, True)
    assert arguments[3].unique() == 16 * 0.5
