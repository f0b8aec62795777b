"""Slips in a kernel get their cause in plain words, and integers that overflow a warning."""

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
