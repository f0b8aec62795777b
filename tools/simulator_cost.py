"""Print what the simulator costs next to Triton's bare interpreter, and how the cost grows.

    python tools/simulator_cost.py

Times are the process's CPU time, the best of a few runs, so a busy machine changes them little.
"""

import gc
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

import labkit
from labkit.sim import DeadlockError, KernelError

REPEATS = 3
GROWTH = 10


@triton.jit
def add(
    x_ptr: tl.tensor, y_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i, i < n) + tl.load(y_ptr + i, i < n), i < n)


@triton.jit
def matmul(
    a_ptr: tl.tensor, b_ptr: tl.tensor, c_ptr: tl.tensor, n: tl.tensor, TILE: tl.constexpr
) -> None:
    lanes = tl.arange(0, TILE)
    rows = (tl.program_id(0) * TILE + lanes)[:, None]
    cols = (tl.program_id(1) * TILE + lanes)[None, :]
    acc = tl.full((TILE, TILE), 0, tl.float32)
    for k in range(0, n, TILE):
        a = tl.load(a_ptr + rows * n + k + lanes[None, :])
        acc += tl.dot(a, tl.load(b_ptr + (k + lanes[:, None]) * n + cols))
    tl.store(c_ptr + rows * n + cols, acc)


@triton.jit
def transpose(
    x_ptr: tl.tensor, out_ptr: tl.tensor, m: tl.tensor, n: tl.tensor, TILE: tl.constexpr
) -> None:
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    cols = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    tl.store(out_ptr + cols * m + rows, tl.load(x_ptr + rows * n + cols))


@triton.jit
def histogram(x_ptr: tl.tensor, counts_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts_ptr + tl.load(x_ptr + i), 1)


@triton.jit
def locked_sum(lock_ptr: tl.tensor, total_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.arange(0, BLOCK)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(total_ptr + i, tl.load(total_ptr + i) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


@triton.jit
def double_tiles(x_ptr: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> None:
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    cols = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    tl.store(x_ptr + rows * n + cols, 2 * tl.load(x_ptr + rows * n + cols))


@triton.jit
def barrier(arrived_ptr: tl.tensor) -> None:
    tl.atomic_add(arrived_ptr, 1)
    while tl.atomic_add(arrived_ptr, 0) < tl.num_programs(0):
        pass


@triton.jit
def count_forever(out_ptr: tl.tensor) -> None:
    i = 1
    while i != 0:
        i += 2
    tl.store(out_ptr, i)


class Case(NamedTuple):
    name: str
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[object, ...]


def cases(scale: int) -> list[Case]:
    """Every launch makes `scale` times as many accesses as at scale 1."""
    torch.manual_seed(0)
    rand, ints = torch.rand, partial(torch.zeros, dtype=torch.int32)

    def vector_add(programs: int, block: int) -> Case:
        n = programs * block - 3
        args = (rand(n), rand(n), rand(n), n, block)
        return Case(f"vector add, blocks of {block:,}", add, (programs,), args)

    def counting(bins: int) -> Case:
        args = (torch.randint(bins, (programs * 1024,)), ints(bins), 1024)
        return Case(f"atomic histogram, {bins} bins", histogram, (programs,), args)

    programs, m, n = 140 * scale, 256 * scale, 384
    a, b, c = rand(m // 2, 128), rand(128, 128), rand(m // 2, 128)
    tiles = (m // 32, n // 32)
    return [
        vector_add(programs, 64),
        vector_add(8 * scale, 65_536),
        Case("tiled matmul", matmul, (m // 64, 4), (a, b, c, 128, 32)),
        Case("2-D transpose", transpose, tiles, (rand(m, n), rand(n, m), m, n, 32)),
        counting(32),
        Case("spin lock", locked_sum, (programs,), (ints(1), rand(64), 64)),
        Case("in-place update of tiles", double_tiles, tiles, (rand(m, n), n, 32)),
    ]


def simulated(case: Case) -> None:
    with labkit.simulate():
        case.kernel[case.grid](*case.args)


def bare(case: Case) -> Callable[[], object]:
    return partial(InterpretedFunction(case.kernel.fn)[case.grid], *case.args)


def seconds(run: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def peak_bytes(case: Case) -> int:
    tracemalloc.start()
    try:
        simulated(case)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def stop(kernel: Any, programs: int, error: type[KernelError]) -> None:
    try:
        simulated(Case("", kernel, (programs,), (torch.zeros(1, dtype=torch.int32),)))
    except error:
        return
    raise AssertionError(f"{kernel.__name__} was not stopped")


def main() -> None:
    torch.set_num_threads(1)
    print(f"| Launch | Simulator | Over bare | Time at {GROWTH}× | Memory at {GROWTH}× |")
    print("|---|--:|--:|--:|--:|")
    for small, large in zip(cases(1), cases(GROWTH), strict=True):
        took = seconds(partial(simulated, small))
        ratios = (
            took / seconds(bare(small)),
            seconds(partial(simulated, large), 2) / took,
            peak_bytes(large) / peak_bytes(small),
        )
        cells = " | ".join(f"{ratio:.1f}×" for ratio in ratios)
        print(f"| {small.name} | {took * 1000:.0f} ms | {cells} |", flush=True)
    deadlock = seconds(partial(stop, barrier, 100_000, DeadlockError))
    endless = seconds(partial(stop, count_forever, 1, KernelError), 1)
    print(f"\nA barrier over 100,000 programs raises DeadlockError in {deadlock:.2f} s.")
    print(f"An endless counting loop is stopped in {endless:.1f} s.")


if __name__ == "__main__":
    main()
