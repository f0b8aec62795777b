"""Slips in a kernel get their cause in plain words, and integers that overflow a warning."""

import runpy

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from labkit import sim


@triton.jit
def slips(x, missing, tiles, n, SLIP: tl.constexpr):
    i = tl.arange(0, 4)
    row = tl.load(x + i)
    if SLIP == "power":
        row = row**2
    elif SLIP == "comma":
        ring = (row, row)[1:] + (row)
        row = ring[0]
    elif SLIP == "typo":
        row = tl.lod(x + i)
    elif SLIP == "None":
        tl.store(missing + i, row)
    elif SLIP == "descriptor":
        tiles.store([0, 0], tl.zeros((32, 32), tl.float32))
    elif SLIP == "scalar":
        n = tl.load(x).shape[0]
    elif SLIP == "size":
        row = tl.zeros((n,), tl.float32)
    elif SLIP == "ranks":
        row = tl.dot(row, row[:, None])
    elif SLIP == "number":
        while n:
            n -= 1
    elif SLIP == "forever":
        while True:
            tl.store(x + i, row)
    elif SLIP == "no step":
        while tl.min(i) < n:
            tl.store(x + i, tl.load(x + i))
    elif SLIP == "zero":
        row = (row - 1) / (row - 1)
    tl.store(x + i, row)


@pytest.mark.parametrize("fake_gpu", [True, False])
@pytest.mark.parametrize(
    ("slip", "line", "words"),
    [
        ("power", "**", "x * x"),
        ("comma", "ring =", "(row,)"),
        ("typo", "tl.lod", "Did you mean load?"),
        ("None", "missing + i", "missing, which is None"),
        ("descriptor", "tiles.store", "blocks of shape (16, 16)"),
        ("scalar", ".shape", "gives a scalar"),
        ("size", "tl.zeros", "tl.constexpr"),
        ("ranks", "tl.dot", "row has shape (4,)"),
        ("number", "while n", "n != 0"),
        ("forever", "while True", "endless loop"),
        ("no step", "while tl.min", "never assigns to i"),
        ("zero", "/", "division by zero"),
    ],
)
def test_a_slip_is_named_at_its_line(slip, line, words, fake_gpu, capfd):
    tiles = TensorDescriptor.from_tensor(torch.ones(32, 32), [16, 16])
    trace = sim.run(lambda: slips[(1,)](torch.ones(4), None, tiles, 4, slip), fake_gpu=fake_gpu)
    (found,) = trace.all_findings
    assert line in found.site.text and words in found.message, found.message
    assert not capfd.readouterr().err


AROUND_A_LINE = """
import triton
import triton.language as tl

@triton.jit
def kernel(p, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x, mask, low, high, value = tl.load(p + i), i < n, 0.0, 1.0, 0.0
    a = (x[:, None] + x).to(tl.float16)
    b = tl.trans(a)
    {}
"""


@pytest.mark.parametrize(
    ("habit", "advice", "mended"),
    [
        ("tl.sum(a, dim=1, keepdim=True)", "axis= and keep_dims=", "a.sum(axis=1, keep_dims=True)"),
        ("y = z = x", "a line of its own", "y = x\n    z = y"),
        ("sum(x)", "tl.sum(x)", None),
        ("abs(x)", "tl.abs(x)", None),
        ("a @ b", "tl.dot(a, b)", None),
        ("x[..., None]", "x[:, None]", None),
        ("tl.zeros(BLOCK, tl.float32)", "(BLOCK,)", "tl.zeros((BLOCK,), tl.float32)"),
        ("tl.max(x, 0.0)", "tl.maximum", "tl.maximum(x, 0.0)"),
        ("tl.exp(i)", ".to(tl.float32)", "tl.exp(i.to(tl.float32))"),
        ("tl.load(p + i / 2)", "//", "tl.load(p + i // 2)"),
        ("tl.store(x, p + i)", "tl.store(pointers, values)", "tl.store(p + i, x)"),
        ("x.float()", "x.to(tl.float32)", None),
        ("x.size(0)", "x.shape[0]", None),
        ("x.unsqueeze(1)", "x[:, None]", None),
        ("x.mean()", "tl.sum(x, axis=0) / n", None),
        ("x.clamp(0, 1)", "tl.clamp(x, low, high)", None),
        ("x.masked_fill(mask, 0)", "tl.where(mask, value, x)", None),
        ("tl.relu(x)", "tl.maximum(x, 0)", None),
        ("tl.tanh(x)", "2 * tl.sigmoid(2 * x) - 1", None),
        ("tl.ones((BLOCK,))", "tl.full((BLOCK,), 1, tl.float32)", None),
    ],
)
def test_a_habit_from_pytorch_gets_a_spelling_that_runs(habit, advice, mended, tmp_path):
    def findings(line, name):
        (file := tmp_path / name).write_text(AROUND_A_LINE.format(line))
        kernel = runpy.run_path(str(file))["kernel"]
        return sim.run(lambda: kernel[(1,)](torch.ones(16), 16, 16), fake_gpu=False).all_findings

    (found,) = findings(habit, "habit.py")
    assert found.site.text == habit and advice in found.message, found.message
    assert not findings(mended or advice, "mended.py")


@triton.jit
def returning(x):
    return tl.load(x + tl.arange(0, 16)) + 1


def test_a_kernel_that_returns_a_block_is_told_to_store_it():
    (found,) = sim.run(lambda: returning[(1,)](torch.ones(16))).all_findings
    assert found.site.text.startswith("return") and "tl.store" in found.message, found.message


@triton.jit
def if_equal(a, b, key, total):
    if a == key:
        total += b
    return key, total


@triton.jit
def refused(x, INDEXES: tl.constexpr):
    i = tl.arange(0, 16)
    if not INDEXES:
        tl.store(x + i, tl.associative_scan((i, tl.load(x + i)), 0, if_equal)[1])
    elif tl.program_id(0):
        tl.store(x + i, x[i])


@pytest.mark.parametrize(("indexes", "cure"), [(False, "tl.where"), (True, "tl.load(ptr + i)")])
def test_what_only_the_compiler_meets_gets_a_cure(indexes, cure):
    launch = refused[(2,)]
    (found,) = sim.run(lambda: launch(torch.ones(16), indexes)).all_findings
    assert cure in found.message, found.message


@triton.jit
def filling(x_ptr, BLOCK: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, BLOCK), 2.0)


@pytest.mark.parametrize(
    ("restored", "given", "words"),
    [
        # Triton 3.9 refuses this one itself, as the kernel is decorated.
        ("x", {}, "names 'x', which is no argument|are not kernel arguments: x"),
        ("x_ptr", {"BLOCK": 8}, "is given BLOCK"),
    ],
)
def test_a_slip_in_autotuning_is_named(restored, given, words):
    configs = [triton.Config({"BLOCK": block}) for block in (4, 8)]
    with pytest.raises((TypeError, ValueError), match=words), sim.check():
        triton.autotune(configs, [], restore_value=[restored])(filling)[(1,)](
            torch.ones(8), **given
        )


@triton.jit
def integers(x, narrow, n, USE: tl.constexpr):
    i = tl.arange(0, 4)
    v = tl.load(x + i)
    if USE == "sum":
        tl.store(narrow, tl.sum(v))
    elif USE == "mask":
        tl.store(x + i, v, mask=i * n * n >= 0)
    elif USE == "fits":
        tl.store(narrow + i, v)
    elif USE == "low bits":
        tl.store(narrow, tl.sum(v) & 0xFF)
    elif USE == "packed":
        tl.store(narrow, tl.sum(tl.reshape((v & 3) << 2 * i, (2, 2))))
    elif USE == "hash":
        tl.store(x + i, tl.load(x + ((v * n * n >> 7) & 3)) * n * n)
    elif USE == "bucket":
        tl.store(x + i, tl.load(x + tl.abs(v * n * n) % 4))
    elif USE == "random":
        tl.store(x + i, v, mask=tl.rand(n, i) < 0.5)


@pytest.mark.parametrize(
    "use", ["sum", "mask", "fits", "low bits", "packed", "hash", "bucket", "random"]
)
def test_an_integer_that_loses_its_value_is_a_warning_and_hashing_is_not(use):
    x, narrow = torch.full((4,), 99, dtype=torch.int32), torch.zeros(4, dtype=torch.int8)
    trace = sim.run(lambda: integers[(1,)](x, narrow, 40_000, use), fake_gpu=False, arch=None)
    expected = ["integer-overflow"] if use in ("sum", "mask") else []
    assert [finding.kind for finding in trace.all_findings] == expected and not trace.exception
