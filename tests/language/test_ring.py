import pytest
import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit.sim import run_on
from tools.cells import edited


@triton.jit
def moving_range(x_ptr, y_ptr, T, K: tl.constexpr):
    """A reader's own kernel: the largest of the last K rows, and the row K - 1 steps ago."""
    n = tl.arange(0, 8)
    ring = ll.ring_zeros(K, 8, tl.float32)
    for t in range(T):
        ring = ll.ring_push(ring, tl.load(x_ptr + t * 8 + n))
        top = ring[0]
        for j in tl.static_range(1, K):
            top = tl.maximum(top, ring[j])
        tl.store(y_ptr + t * 8 + n, top - ring[0])


@triton.jit
def rows_and_columns(x_ptr, y_ptr, first, end):
    n = tl.arange(0, 4)
    rows = ll.load_rows(x_ptr + n, 4, first, end, 4, mask=n < 3)
    taps = ll.columns(n[:, None] * 10 + n[None, :])
    for i in tl.static_range(4):
        tl.store(y_ptr + i * 4 + n, rows[i] + 1000 * taps[i])


@pytest.mark.parametrize("width", [1, 3])
def test_a_ring_in_the_readers_own_kernel(device, width):
    x = torch.randn(7, 8, device=device).half()
    y = torch.empty(7, 8, device=device)
    with run_on(x):
        moving_range[(1,)](x, y, 7, width)
    windows = torch.nn.functional.pad(x.float(), (0, 0, width - 1, 0)).unfold(0, width, 1)
    assert torch.equal(y, windows.amax(-1) - windows[..., 0])


@pytest.mark.parametrize("first", [-9, -2, 0, 1, 3, 2**40])
def test_rows_outside_the_range_are_zeros(device, first):
    x = torch.arange(1, 13, device=device).view(3, 4)
    y = torch.empty(4, 4, dtype=torch.int64, device=device)
    with run_on(x):
        rows_and_columns[(1,)](x, y, first, 3)
    rows = [[*x[t, :3].tolist(), 0] if 0 <= t < 3 else [0] * 4 for t in range(first, first + 4)]
    assert (y % 1000).tolist() == rows
    assert (y // 1000).tolist() == [[i, 10 + i, 20 + i, 30 + i] for i in range(4)]


def test_they_compile(arch):
    x = torch.zeros(8)
    assert labkit.compile(moving_range, x, x, 7, 3, arch=arch).shared == 0
    assert labkit.compile(rows_and_columns, x, x, -1, 3, arch=arch).spills == 0


def test_a_wrong_number_of_taps_is_a_compile_error():
    @triton.jit
    def kernel(y_ptr):
        ll.ring_dot(ll.ring_zeros(3, 8, tl.float32), ll.ring_zeros(2, 8, tl.float32))

    with pytest.raises(triton.CompilationError) as caught:
        labkit.compile(kernel, torch.zeros(1))
    assert "one tap for each row" in str(caught.value.__cause__)


def test_a_push_whose_result_is_dropped_is_refused():
    kernel, x = edited(moving_range, "ring = ll.ring_push", "ll.ring_push"), torch.ones(2, 8)
    with pytest.raises(triton.CompilationError, match="so assign it"):
        labkit.compile(kernel, x, x, 2, 2)
    with pytest.raises(labkit.KernelError, match="so assign it"), labkit.simulate():
        kernel[(1,)](x, x, 2, 2)
