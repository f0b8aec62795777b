"""Tainted values: reported where they reach a result, and only there."""

import pytest
import torch
import triton
import triton.language as tl

import labkit

pytestmark = pytest.mark.filterwarnings("ignore::labkit.KernelWarning")


def found(kernel, grid, *args, **options):
    """Each warning's kind and source line."""
    with labkit.simulate(**options) as trace:
        kernel[grid](*args)
    return [(warning.kind, warning.site.text) for warning in trace.warnings]


@triton.jit
def weighted(a, a_weight, b, b_weight):
    return tl.where(a_weight > 0, a, 0) + tl.where(b_weight > 0, b, 0), a_weight + b_weight


@triton.jit
def plus(a, b):
    return a + b


@triton.jit
def use_masked(x, out, n, HOW: tl.constexpr):
    i = tl.arange(0, 16)
    on = i < n
    v = tl.load(x + i, mask=on)
    if HOW == "store":
        tl.store(out + i, v + 1)
    elif HOW == "max":
        tl.store(out, tl.max(v))
    elif HOW == "own sum":
        tl.store(out, tl.reduce(v, 0, plus))
    elif HOW == "address":
        tl.store(out + i, tl.load(x + v.to(tl.int32)), mask=on)
    elif HOW == "mask":
        tl.store(out + i, 1.0, mask=v > 0)
    elif HOW == "branch":
        if tl.sum(v) > 0:
            tl.store(out, 1.0)
    elif HOW == "loop":
        for j in range(tl.max(v).to(tl.int32)):
            tl.store(out + j, 1.0)
    elif HOW == "atomic":
        tl.atomic_add(out + i % 2, v)
    elif HOW == "reverse scan":
        tl.store(out + i, tl.cumsum(v, reverse=True), mask=on)
    elif HOW == "transposed":
        tl.store(out + i, v.reshape(4, 4).T.reshape(16), mask=on)
    elif HOW == "masked again":
        tl.store(out + i, tl.exp(v) / v, mask=on)
    elif HOW == "where":
        tl.store(out, tl.sum(tl.where(on, v, 0)))
    elif HOW == "times zero":
        tl.store(out, tl.sum(v * on))
    elif HOW == "and":
        tl.store(out + i, 1.0, mask=on & (v > 0))
    elif HOW == "or":
        tl.store(out + i, (~on | (v > 0)).to(tl.float32))
    elif HOW == "masked address":
        tl.store(out + i, tl.load(x + v.to(tl.int32), mask=on, other=0))
    elif HOW == "scan":
        tl.store(out + i, tl.cumsum(v), mask=on)
    elif HOW == "flip":
        tl.store(out + i, tl.flip(v, 0), mask=tl.flip(on.to(tl.int32), 0) > 0)
    elif HOW == "own weights":
        tl.store(out, tl.reduce((v, on.to(tl.float32)), 0, weighted)[0])
    elif HOW == "split":
        even, _ = tl.split(tl.join(tl.where(on, v, 0), v))
        tl.store(out + i, even)


REACHING = ["store", "max", "own sum", "address", "mask", "branch", "loop", "atomic"]
REACHING += ["reverse scan", "transposed"]
HARMLESS = ["masked again", "where", "times zero", "and", "or", "masked address", "scan", "flip"]
HARMLESS += ["own weights", "split"]


@pytest.mark.parametrize("how", REACHING + HARMLESS)
def test_masked_lanes_are_reported_at_the_load_if_they_reach_a_result(how):
    def run(n):
        return found(use_masked, (1,), torch.ones(16), torch.zeros(16), n, how, arch=None)

    assert run(10) == [("masked-lanes", "v = tl.load(x + i, mask=on)")] * (how in REACHING)
    assert run(16) == []


@triton.jit
def matmul(a, b, out, m, k, PAD_B: tl.constexpr, PRECISION: tl.constexpr):
    r, c = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    left = tl.load(a + r * 16 + c, mask=(r < m) & (c < k))
    right = tl.load(b + r * 16 + c, mask=r < k, other=0 if PAD_B else None)
    tl.store(out + r * 16 + c, tl.dot(left, right, input_precision=PRECISION), mask=r < m)


@pytest.mark.parametrize(("k", "pad", "warnings"), [(16, False, 0), (9, True, 0), (9, False, 1)])
def test_a_dot_spreads_masked_lanes_only_along_their_rows(k, pad, warnings):
    a, b, out = torch.ones(3, 16, 16)
    assert len(found(matmul, (1,), a, b, out, 5, k, pad, "ieee")) == warnings


@pytest.mark.parametrize(
    ("precision", "arch", "rounds", "warns"),
    [
        (None, "sm_90", True, True),
        ("tf32", "sm_90", True, False),
        ("ieee", "sm_90", False, False),
        ("tf32x3", "sm_90", False, False),
        (None, "sm_75", False, False),
    ],
)
def test_a_float32_dot_gets_tf32_unless_it_says_otherwise(precision, arch, rounds, warns):
    a, out = torch.full((16, 16), 1 + 2**-10 + 2**-11 + 2**-12), torch.zeros(16, 16)
    warnings = found(matmul, (1,), a, torch.eye(16), out, 16, 16, True, precision, arch=arch)
    assert [kind for kind, _ in warnings] == ["tf32"] * warns
    assert out.equal(torch.full_like(a, 1 + 2**-10) if rounds else a)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "ieee"])
def test_tf32_rounds_as_the_card_does(precision):
    a, eye = torch.randn(16, 16), torch.eye(16)
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    for left, right in ((a, eye), (eye, a)):
        simulated, real = torch.zeros(16, 16), torch.zeros(16, 16, device="cuda")
        found(matmul, (1,), left, right, simulated, 16, 16, True, precision, arch=arch)
        matmul[(1,)](left.cuda(), right.cuda(), real, 16, 16, True, precision)
        assert real.cpu().equal(simulated)


@triton.jit
def extreme(x, out, n, HOW: tl.constexpr):
    i = tl.arange(0, 8)
    v = tl.load(x + i, mask=i < n, other=float("-inf"))
    if HOW == "naive softmax":
        e = tl.exp(v)
        y = e / tl.sum(e)
    elif HOW == "empty row":
        gone = tl.where(i < 0, v, float("-inf"))
        y = tl.exp(gone - tl.max(gone))
    elif HOW == "narrowed":
        y = (v * 1000).to(tl.float16)
    elif HOW == "hidden":
        square = v.to(tl.float16) * v.to(tl.float16)
        y = v * tl.rsqrt(tl.sum(tl.where(i < n, square, 0).to(tl.float32)))
    elif HOW == "zero by zero":
        y = (v - 300) / (v - 300)
    elif HOW == "softmax":
        e = tl.exp(v - tl.max(v))
        y = e / tl.sum(e)
    elif HOW == "sigmoid":
        y = -v * tl.sigmoid(-v)
    elif HOW == "softplus":
        y = tl.where(v > 20, v, tl.log(1 + tl.exp(v)))
    elif HOW == "clamped":
        y = tl.minimum(tl.exp(v), 1e30)
    elif HOW == "stores minus infinity":
        y = tl.where(i < 2, v, float("-inf")) * 2
    elif HOW == "log-sum-exp of nothing":
        y = tl.full([8], float("-inf"), tl.float32) + tl.log(v * 0)
    tl.store(out + i, y, mask=i < n)


@pytest.mark.parametrize(
    ("how", "line"),
    [
        ("naive softmax", "e = tl.exp(v)"),
        ("empty row", "y = tl.exp(gone - tl.max(gone))"),
        ("narrowed", "y = (v * 1000).to(tl.float16)"),
        ("hidden", "square = v.to(tl.float16) * v.to(tl.float16)"),
        ("zero by zero", "y = (v - 300) / (v - 300)"),
        ("softmax", None),
        ("sigmoid", None),
        ("softplus", None),
        ("clamped", None),
        ("stores minus infinity", None),
        ("log-sum-exp of nothing", None),
    ],
)
def test_the_first_line_to_make_inf_or_nan_is_named_if_that_spoils_a_result(how, line):
    warnings = found(extreme, (1,), torch.full((8,), 300.0), torch.zeros(8), 5, how)
    assert warnings == ([("not-finite", line)] if line else [])


def test_nan_in_the_input_is_not_the_kernels_doing():
    assert found(extreme, (1,), torch.full((8,), torch.nan), torch.zeros(8), 5, "softmax") == []


@triton.jit
def hinted(x, out, start, n, HOW: tl.constexpr):
    i = tl.arange(0, 32)
    j = (start + i) % n
    if HOW == "scalar":
        j = tl.multiple_of(start * tl.num_programs(0), 16) + i
    elif HOW == "block":
        j = tl.multiple_of(start + i, 16)
    elif HOW == "statement":
        tl.max_contiguous(j, 32)
    elif HOW == "constancy":
        j = tl.max_constancy((start + i) // 4, 4)
    elif HOW == "pointer":
        x = tl.multiple_of(x + start, 16)
    elif HOW == "rows":
        j = tl.multiple_of(start + i.reshape(2, 16), (16, 16)).reshape(32)
    elif HOW == "dropped":
        j = tl.max_contiguous(tl.multiple_of((16 + i) % n, 16), 16)
    tl.store(out + i, tl.load(x + j), mask=i < (n - 16 if HOW == "dropped" else 32))


@pytest.mark.parametrize("how", ["scalar", "block", "statement", "constancy", "pointer", "rows"])
def test_a_false_hint_is_a_warning_in_a_simulation_and_an_error_in_a_check(how):
    x, out = torch.ones(128), torch.zeros(32)
    assert found(hinted, (1,), x, out, 16, 48, how) == []
    ((kind, line),) = found(hinted, (1,), x, out, 19, 48, how)
    assert kind == "false-hint" and ("tl.m" in line)
    with pytest.raises(labkit.KernelError, match="promises") as error, labkit.check():
        hinted[(1,)](x, out, 19, 48, how)
    assert error.value.site.text == line


def test_a_hint_that_is_false_only_of_dropped_lanes_is_no_alarm():
    assert found(hinted, (1,), torch.ones(128), torch.zeros(32), 0, 37, "dropped") == []


def test_a_false_assumption_is_an_error():
    @triton.jit
    def assuming(out, n):
        tl.assume(n > 4)
        tl.store(out, n)

    assert found(assuming, (1,), torch.zeros(1), 5) == []
    with pytest.raises(labkit.KernelError, match=r"tl\.assume a condition that is false"):
        found(assuming, (1,), torch.zeros(1), 3)


@triton.jit
def flat(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * 2, mask=i < n)


@triton.jit
def row_sums(x, out, columns, row_stride, column_stride):
    c = tl.arange(0, 64)
    at = tl.program_id(0) * (columns if row_stride is None else row_stride)
    at += c * (1 if column_stride is None else column_stride)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, mask=c < columns, other=0)))


@triton.jit
def total(x, out, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_add(out, tl.sum(tl.load(x + i, mask=i < n, other=0)))


@pytest.mark.parametrize("shape", [(6, 10), (10, 6), (32, 32), (64, 8), (8, 64)])
def test_a_transposed_tensor_walked_as_contiguous(shape):
    (m, n), x = shape, torch.ones(shape[::-1]).T

    def warns(kernel, programs, *args):
        return [kind for kind, _ in found(kernel, (programs,), x, *args)] == ["not-contiguous"]

    programs, sums = triton.cdiv(m * n, 16), torch.zeros(m)
    assert warns(flat, programs, torch.zeros(shape), m * n, 16)
    assert warns(row_sums, m, sums, n, None, None)
    assert warns(row_sums, m, sums, n, x.stride(0), None)
    assert not warns(flat, programs, torch.zeros_like(x), m * n, 16)
    assert not warns(row_sums, m, sums, n, *x.stride())
    assert not warns(total, triton.cdiv(m * n, 128), torch.zeros(1), m * n)


@pytest.mark.parametrize("x", [torch.ones(4, 12)[:, :8], torch.ones(8).expand(4, 8)])
def test_a_slice_or_a_broadcast_walked_as_contiguous(x):
    with pytest.raises(labkit.OutOfBoundsError, match="not contiguous"):
        found(row_sums, (4,), x, torch.zeros(4), 8, None, None)
