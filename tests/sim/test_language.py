"""Parts of Triton that its own interpreter lacks, or runs otherwise than a GPU does."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit
from labkit.sim import OutOfBoundsError


@triton.jit
def fill(y_ptr, n, VALUE: tl.constexpr):
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(y_ptr + i, VALUE, mask=i < min(n, 100))


THREE = tl.constexpr(3)


@triton.jit
def literals_first(y_ptr):
    values = 1 << THREE, 40 >> THREE, 8 % THREE, 6 & THREE, 4 | THREE, 5 ^ THREE, 2**THREE
    for i in tl.static_range(len(values)):
        tl.store(y_ptr + i, values[i])


def test_a_literal_may_stand_before_a_modules_constant():
    y = torch.zeros(7, dtype=torch.int32)
    with labkit.simulate() as trace:
        literals_first[(1,)](y)
    assert y.tolist() == [8, 5, 2, 2, 7, 6, 8]
    assert trace.launches[0].compile().spills == 0


@triton.jit
def between(y_ptr, count_ptr, n, K: tl.constexpr):
    i = tl.arange(0, 8)
    tl.store(y_ptr + i, 1, mask=2 <= i < n)
    tl.store(y_ptr + 8, 0 <= tl.atomic_add(count_ptr, 1) < 1)
    tl.store(y_ptr + 9, 0 < K < tl.atomic_add(count_ptr, 100))


def test_a_chain_of_comparisons_holds_lane_by_lane_and_takes_each_operand_once():
    y, count = torch.zeros(10, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    trace = labkit.sim.run(lambda: between[(1,)](y, count, 5, K=0), fake_gpu=False)
    if triton.__version__.startswith(("3.6", "3.7", "3.8")):  # their compilers refuse it
        assert [finding.kind for finding in trace.all_findings] == ["compile"]
    else:
        assert y.tolist() == [0, 0, 1, 1, 1, 0, 0, 0, 1, 0] and count.item() == 1


def test_a_warmed_up_kernel_can_be_inspected_and_launched():
    y = torch.zeros(8)
    with labkit.simulate() as trace:
        warm = fill.warmup(y, 8, VALUE=3, num_warps=2, grid=(1,))
        warm._init_handles()
        assert not trace.launches
        assert warm.n_regs > 0 and warm.n_spills == 0 and warm.metadata.num_warps == 2
        warm[2, 1, 1](y, 6, 99)
        assert y.tolist() == [3] * 6 + [0] * 2
        with pytest.raises(OutOfBoundsError):
            warm[3, 1, 1](y, 9, 3)
        with pytest.raises(TypeError, match="all 3 arguments"):
            warm[2, 1, 1](y, 6)


def test_a_first_simulation_leaves_nothing_behind_in_the_compiler():
    script = f"""
import runpy, torch, labkit
fill = runpy.run_path({__file__!r})["fill"]
import triton.language as tl
before = dict(vars(tl.tensor))
with labkit.simulate():
    fill[(1,)](torch.zeros(4), 4, 1)
assert dict(vars(tl.tensor)) == before
from triton.compiler.code_generator import CodeGenerator
assert CodeGenerator.builtin_namespace["print"] is tl.core.device_print
labkit.compile(fill, torch.zeros(4), 4, 1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(labkit.__file__).parents[1])


def test_constants_have_their_attributes_and_the_launch_its_warps():
    @triton.jit
    def kernel(y_ptr, N: tl.constexpr):
        TWICE: tl.constexpr = 2 * N
        tl.store(y_ptr, N.value + TWICE.value)
        tl.store(y_ptr + 1, tl.extra.cuda.num_threads())

    y = torch.zeros(2)
    with labkit.simulate():
        kernel[(1,)](y, 5, num_warps=2)
    assert y.tolist() == [15, 64]


def test_a_block_has_the_functions_of_tl_math_as_methods():
    @triton.jit
    def kernel(y_ptr):
        y = tl.load(y_ptr + tl.arange(0, 2))
        tl.store(y_ptr + tl.arange(0, 2), y.abs().sqrt().exp2().log2().exp().log() + y.floor())

    y = torch.tensor([-4.0, 6.25])
    with labkit.simulate():
        kernel[(1,)](y)
    assert y.tolist() == pytest.approx([-2, 8.5])


def test_clamp_drops_nan_unless_asked_and_a_one_bit_sum_wraps():
    @triton.jit
    def kernel(y_ptr):
        nan = tl.load(y_ptr)
        tl.store(y_ptr, tl.clamp(nan, 1.0, 2.0))
        tl.store(y_ptr + 1, tl.clamp(nan, 1.0, 2.0, propagate_nan=tl.PropagateNan.ALL))
        tl.store(y_ptr + 2, tl.sum(tl.arange(0, 4) < 2, dtype=tl.int1))

    y = torch.full((3,), torch.nan)
    with labkit.simulate():
        kernel[(1,)](y)
    torch.testing.assert_close(y, torch.tensor([1, torch.nan, 0]), equal_nan=True)


def test_any_integer_survives_a_cast_to_a_pointer_and_back():
    @triton.jit
    def kernel(x_ptr):
        at = x_ptr + tl.arange(0, 4)
        tl.store(at, tl.load(at).to(tl.pointer_type(tl.int8)).to(tl.int64))

    values = [0, -1, 2**51 + 5, 2**62 + 7]
    x = torch.tensor(values)
    with labkit.simulate():
        kernel[(1,)](x)
    assert x.tolist() == values


def test_atomics_through_a_descriptor():
    @triton.jit
    def kernel(total, largest):
        block = tl.full((2, 4), 1, tl.int32) * tl.program_id(0)
        total.atomic_add([2, 0], block)
        largest.atomic_max([2, 0], block)

    tensors = [torch.ones(3, 4, dtype=torch.int32) for _ in range(2)]
    with labkit.simulate():
        kernel[(5,)](*(TensorDescriptor.from_tensor(t, [2, 4]) for t in tensors))
    assert [t[:, 0].tolist() for t in tensors] == [[1, 1, 11], [1, 1, 4]]


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def swap_and_add(a0, a1, b0, b1):
    return a1, a0, a0 + b0, a1 + b1


def test_map_elementwise():
    @triton.jit
    def kernel(y_ptr):
        i = tl.arange(0, 4)
        tl.store(y_ptr + i, tl.map_elementwise(larger, i, 3 - i))
        swapped, added = tl.map_elementwise(swap_and_add, i, 10 * i, pack=2)
        tl.store(y_ptr + 4 + i, swapped)
        tl.store(y_ptr + 8 + i, added)

    y = torch.zeros(3, 4)
    with labkit.simulate():
        kernel[(1,)](y)
    assert y.tolist() == [[3, 2, 2, 3], [1, 0, 3, 2], [0, 11, 22, 33]]


@triton.jit
def _larger_magnitude(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


def test_a_combining_function_may_branch_and_a_block_may_be_sorted():
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 4)
        tl.store(out + i, tl.associative_scan(tl.load(x + i), 0, _larger_magnitude))
        tl.store(out + 4 + i, tl.sort(tl.load(x + i)))

    with labkit.simulate():
        kernel[(1,)](torch.tensor([1.0, -5, 2, 7]), out := torch.zeros(8))
    assert out.tolist() == [1, -5, -5, 7, -5, 1, 2, 7]


@triton.jit
def _compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@pytest.mark.parametrize("reverse", [False, True])
def test_a_combining_function_runs_on_whole_blocks_and_keeps_their_order(reverse):
    @triton.jit
    def kernel(scales, shifts, scanned, totals, REVERSE: tl.constexpr):
        at = tl.arange(0, 16)[:, None] * 1024 + tl.arange(0, 1024)
        steps = tl.load(scales + at), tl.load(shifts + at)
        tl.store(scanned + at, tl.associative_scan(steps, 1, _compose, REVERSE)[1])
        tl.store(totals + tl.arange(0, 16)[:, None], tl.reduce(steps, 1, _compose, True)[1])
        tl.store(totals + 16, tl.reduce(steps, None, _compose)[1])

    torch.manual_seed(0)
    scales, shifts = torch.randint(2, (16, 1024)) * 2 - 1, torch.randint(9, (16, 1024))
    scanned, totals = torch.zeros_like(shifts), torch.zeros(17, dtype=torch.int64)
    with labkit.simulate():
        kernel[(1,)](scales, shifts, scanned, totals, reverse)

    def running(scales, shifts):
        return (signs := scales.cumprod(-1)) * (signs * shifts).cumsum(-1)

    turned = (1,) if reverse else ()
    assert torch.equal(scanned, running(scales.flip(turned), shifts.flip(turned)).flip(turned))
    assert torch.equal(totals[:16], running(scales, shifts)[:, -1])
    assert totals[16] == running(scales.ravel(), shifts.ravel())[-1]
