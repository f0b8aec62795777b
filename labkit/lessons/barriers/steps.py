"""Chapter 5's kernels: heat spreading along a rod for many steps, and a chained running sum."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit.sim import run_on


@triton.jit
def one_step(new_ptr: tl.tensor, old_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    left = tl.load(old_ptr + i - 1, mask=i > 0, other=0)
    right = tl.load(old_ptr + i + 1, mask=i < tl.num_programs(0) * BLOCK - 1, other=0)
    tl.store(new_ptr + i, (left + right + 2 * tl.load(old_ptr + i)) * 0.25)


@triton.jit
def with_grid_barrier(
    rods_ptr: tl.tensor, steps: tl.tensor, barrier_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    n = tl.num_programs(0) * BLOCK  # there are two rods, which take turns to be the old one
    for step in range(steps):
        one_step(rods_ptr + (step + 1) % 2 * n, rods_ptr + step % 2 * n, BLOCK)
        ll.grid_barrier(barrier_ptr)


@triton.jit
def with_neighbours(
    rods_ptr: tl.tensor, steps: tl.tensor, done_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    me, n = tl.program_id(0), tl.num_programs(0) * BLOCK
    beside = me - 1 + 2 * tl.arange(0, 2)
    exists = (beside >= 0) & (beside < tl.num_programs(0))
    for step in range(steps):
        one_step(rods_ptr + (step + 1) % 2 * n, rods_ptr + step % 2 * n, BLOCK)
        ll.signal(done_ptr + me, step + 1)
        ll.wait(done_ptr + beside, step + 1, at_least=True, mask=exists)


@triton.jit
def with_no_wait(rods_ptr: tl.tensor, steps: tl.tensor, _: tl.tensor, BLOCK: tl.constexpr) -> None:
    n = tl.num_programs(0) * BLOCK
    for step in range(steps):
        one_step(rods_ptr + (step + 1) % 2 * n, rods_ptr + step % 2 * n, BLOCK)


def heat(x: torch.Tensor, steps: int) -> torch.Tensor:
    """What the kernels must give, to the bit."""
    for _ in range(steps):
        padded = F.pad(x, (1, 1))
        x = (padded[:-2] + padded[2:] + 2 * x) * 0.25
    return x


def prepare(kernel: Any, x: torch.Tensor, steps: int, **config: int) -> Callable[[], torch.Tensor]:
    """A function that runs `steps` steps from `x`: in a launch each, if by `one_step`."""
    grid, rods = (len(x) // config["BLOCK"],), x.new_empty(2, len(x))
    flags, both = x.new_zeros(grid, dtype=torch.int32), rods.unbind()

    def run() -> torch.Tensor:
        both[0].copy_(x)
        if kernel is one_step:
            with run_on(x):
                for step in range(steps):
                    one_step[grid](both[1 - step % 2], both[step % 2], **config)
        else:
            ready = flags if kernel is with_grid_barrier else flags.zero_()
            labkit.launch_resident(kernel, grid, rods, steps, ready, **config)
        return both[steps % 2]

    return run


@triton.jit
def chained_scan(
    out_ptr: tl.tensor, x_ptr: tl.tensor, ticket_ptr: tl.tensor, sums_ptr: tl.tensor,
    flags_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.atomic_add(ticket_ptr, 1, sem="relaxed")  # not tl.program_id(0)
    i = tile * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i)
    total = tl.sum(x)
    ll.wait(flags_ptr + tile - 1, mask=tile > 0)
    before = tl.load(sums_ptr + tile - 1, mask=tile > 0, other=0)
    tl.store(sums_ptr + tile, before + total)
    ll.signal(flags_ptr + tile)
    tl.store(out_ptr + i, before + tl.cumsum(x))


def scan(kernel: Any, x: torch.Tensor, BLOCK: int) -> torch.Tensor:
    """Launch `chained_scan`, or an edit of it, on a vector that `BLOCK` divides."""
    tiles, out = len(x) // BLOCK, torch.empty_like(x)
    flags = x.new_zeros(1 + tiles, dtype=torch.int32)
    with run_on(x):
        kernel[(tiles,)](out, x, flags[:1], x.new_empty(tiles), flags[1:], BLOCK)
    return out
