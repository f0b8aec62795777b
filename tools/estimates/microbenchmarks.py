"""Measure the constants of the estimate's model, each by a kernel that does one thing.

    python -m tools.estimates.microbenchmarks OUT.json

It needs a GPU, and takes about half a minute. Each result is in microseconds, by labkit's device
clock, under a name that says what was varied.
"""

import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl

from labkit.bench import timing

MIB = 2**20
Benchmarks = Iterator[tuple[str, Callable[[], object]]]


@triton.jit
def nothing() -> None:
    pass


@triton.jit
def stream(x: tl.tensor, out: tl.tensor, READS: tl.constexpr, WRITES: tl.constexpr) -> None:
    i = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    values = tl.load(x + i) if READS else i.to(tl.float32)
    tl.store(out + i, values, mask=(values == 12345.5) | WRITES)


@triton.jit
def add(x: tl.tensor, out: tl.tensor, half: tl.tensor) -> None:
    i = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(out + i, tl.load(x + i) + tl.load(x + half + i))


@triton.jit
def scrambled(i: tl.tensor) -> tl.tensor:
    """A permutation of the integers that is also one of their lowest bits, however many."""
    return i * (2 * i + 1) * 0x2C1B3C6D


@triton.jit(do_not_specialize=["last_run", "spacing", "trips"])
def runs(
    x: tl.tensor,
    last_run: tl.tensor,
    spacing: tl.tensor,
    trips: tl.tensor,
    RUN: tl.constexpr,
    ACCESS: tl.constexpr,
    MIX: tl.constexpr,
) -> None:
    """Access runs of floats that start `spacing` runs apart, in order or mixed, and wrap round."""
    lanes, total = tl.arange(0, 1024), tl.zeros([1024], tl.float32)
    for trip in range(trips):
        run = (tl.program_id(0) + trip * tl.num_programs(0)) * (1024 // RUN) + lanes // RUN
        run = (scrambled(run) if MIX else run) & last_run
        pointers = x + run * spacing * RUN + lanes % RUN
        if ACCESS == "load":
            total += tl.load(pointers, cache_modifier=".cg")
        elif ACCESS == "load through L1":
            total += tl.load(pointers)
        elif ACCESS == "store":
            tl.store(pointers, lanes.to(x.dtype.element_ty))
        else:
            tl.atomic_add(pointers, lanes.to(x.dtype.element_ty), sem=ACCESS)
    tl.store(x + lanes, total, mask=total == 12345.5)


@triton.jit(do_not_specialize=["trips"])
def chase(links: tl.tensor, trips: tl.tensor) -> None:
    at = tl.program_id(0)
    for _ in range(trips):
        at = tl.load(links + at)
    tl.store(links, at, mask=at < 0)


@triton.jit(do_not_specialize=["trips"])
def sums(x: tl.tensor, trips: tl.tensor, BLOCK: tl.constexpr) -> None:
    values = tl.load(x + tl.arange(0, BLOCK))
    for _ in range(trips):
        values -= tl.sum(values)
    tl.store(x + tl.arange(0, BLOCK), values, mask=values == 12345.5)


@triton.jit
def one_each(x: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i))


@triton.jit(do_not_specialize=["trips", "spacing"])
def one_lane_adds(x: tl.tensor, spacing: tl.tensor, trips: tl.tensor, SEM: tl.constexpr) -> None:
    for _ in range(trips):
        tl.atomic_add(x + tl.program_id(0) % 8 * spacing, 1, sem=SEM)


@triton.jit(do_not_specialize=["trips"])
def one_load_in_flight(x: tl.tensor, trips: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each load's address depends on the last one's value, so that none can start early."""
    total = tl.zeros([BLOCK], tl.int32)
    start = tl.program_id(0) * BLOCK
    for _ in range(trips):
        values = tl.load(x + tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK))
        total += values
        start += tl.num_programs(0) * BLOCK * (1 + (tl.min(values) < 0))
    tl.store(x + tl.arange(0, BLOCK), total, mask=total == -7)


@triton.jit
def clock(NAME: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u64 $0, %" + NAME + ";", "=l", [], tl.int64, False, 1)


@triton.jit(do_not_specialize=["trips"])
def products(
    x: tl.tensor, clocks: tl.tensor, trips: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> None:
    cycles, nanoseconds = clock("clock64"), clock("globaltimer")
    k = tl.arange(0, 64)
    a = tl.load(x + tl.arange(0, M)[:, None] * 64 + k)
    b = tl.load(x + 2**14 + tl.arange(0, N) * 64 + k[:, None])
    total = tl.zeros([M, N], tl.float32)
    for _ in range(trips):
        total = tl.dot(a, b, total)
    tl.store(x + tl.arange(0, M)[:, None] * N + tl.arange(0, N), total, mask=total == 12345.5)
    tl.debug_barrier()
    tl.atomic_add(clocks, clock("clock64") - cycles)
    tl.atomic_add(clocks + 1, clock("globaltimer") - nanoseconds)


@triton.jit(do_not_specialize=["trips"])
def old_products(x: tl.tensor, trips: tl.tensor) -> None:
    """Each warp repeats one `mma` of 16 x 8 x 16 float16, on operands that stay in registers."""
    pairs, zeros = tl.load(x + tl.arange(0, 128)), tl.zeros([128], tl.float32)
    a, b, c, d = zeros, zeros, zeros, zeros
    for _ in range(trips):
        a, b, c, d = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{$0, $1, $2, $3}, {$4, $4, $4, $4}, {$4, $4}, {$5, $6, $7, $8};",
            "=f,=f,=f,=f,r,f,f,f,f",
            [pairs, a, b, c, d],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=False,
            pack=1,
        )
    tl.store(x + tl.arange(0, 128), pairs, mask=a + b + c + d == 12345.5)


def starting() -> Benchmarks:
    yield "launch", partial(nothing[(1,)])
    yield "9 launches", lambda: [nothing[(1,)]() for _ in range(9)]
    for warps in (1, 2, 4, 8, 16, 32):
        yield f"start 2**18 programs of {warps} warps", partial(nothing[(2**18,)], num_warps=warps)


def memory(x: torch.Tensor, sms: int) -> Benchmarks:
    out = torch.empty_like(x)
    for name, reads, writes in ("read", True, False), ("write", False, True), ("copy", True, True):
        for mib in (1, 4, 16, 32, 64, 128, 256, 1024):
            launch = stream[(mib * MIB // 8192,)]
            yield f"{name} {mib} MiB", partial(launch, x, out, reads, writes)
    for mib in (64, 256):
        yield f"add two of {mib} MiB", partial(add[(mib * MIB // 8192,)], x, out, mib * MIB // 4)
    for access in ("load", "store"):
        for apart in (8, 16, 32, 64, 128, 256):
            name = f"{access} 2**22 floats, {apart} bytes apart"
            yield name, partial(runs[(2**12,)], x, 2**22 - 1, apart // 4, 1, 1, access, False)
        for run in (1, 8, 16, 32, 64, 256):
            name = f"{access} 2**24 floats in random runs of {run}"
            yield name, partial(runs[(2**14,)], x, 2**28 // run - 1, 1, 1, run, access, True)
    positive = x.view(torch.int32).abs()
    for warps in (1, 2, 4, 8, 16, 32):
        trips = 2**26 // (sms * warps * 256)
        name = f"read {trips * sms * warps} KiB with {warps} KiB in flight on each SM"
        yield name, partial(one_load_in_flight[(sms * warps,)], positive, trips, 256, num_warps=1)
    for warps in (16, 32):
        trips = 2**26 // (sms * warps * 1024)
        name = f"read {trips * sms * warps * 4} KiB with {4 * warps} KiB in flight on each SM"
        yield name, partial(one_load_in_flight[(sms * warps,)], positive, trips, 1024, num_warps=1)


def caches(x: torch.Tensor, sms: int) -> Benchmarks:
    many, one = runs[(2**11 - 1,)], runs[(1,)]  # an odd grid, so that no program repeats itself
    for mib in (4, 16, 32, 64):
        name = f"load 2**27 floats from {mib} MiB"
        yield name, partial(many, x, mib * 256 - 1, 1, 64, 1024, "load", False)
    for access in ("load", "store"):
        for run in (1, 8, 16, 32, 1024):
            name = f"{access} 2**25 floats in random runs of {run} within 4 MiB"
            yield name, partial(many, x, MIB // run - 1, 1, 16, run, access, True)
        name = f"{access} 2**22 floats on one SM"
        yield name, partial(one, x, 255, 1, 2**12, 1024, access, False, num_warps=8)
    for apart in (4, 8, 32, 128, 132):
        name = f"load 2**27 floats from L1, {apart} bytes apart"
        yield name, partial(many, x, 127, apart // 4, 64, 1, "load through L1", False)


def latencies(x: torch.Tensor) -> Benchmarks:
    """A chase that goes further makes 2,048 more loads."""
    for warps in (1, 4, 16):
        name = f"2,048 sums over {warps} warps"
        yield name, partial(sums[(1,)], x, 2048, 32 * warps, num_warps=warps)
    for warps in (8, 32):
        launch, out = one_each[(2**21 // warps,)], torch.empty(2**26, dtype=torch.int8).cuda()
        name = f"copy 64 MiB, a byte for each thread of {warps} warps"
        yield name, partial(launch, x.view(torch.int8), out, 32 * warps, num_warps=warps)
    for level, lines, trips in ("L1", 64, 2048), ("L2", 2**13, 2**13), ("memory", 2**20, 2048):
        order = torch.randperm(lines, device="cuda") * 32
        links = torch.zeros(lines * 32, dtype=torch.int32, device="cuda")
        links[order] = order.roll(1).int()
        for more in (0, 2048):
            name = f"chase {level}" + (" further" if more else "")
            yield name, partial(chase[(1,)], links, trips + more, num_warps=1)


def atomics() -> Benchmarks:
    for dtype in (torch.float32, torch.int32):
        cells, kind = torch.zeros(2**22, dtype=dtype, device="cuda"), str(dtype)[6:]
        for sem in ("relaxed", "acq_rel"):
            adds = partial(one_lane_adds[(2**16,)], cells, num_warps=1)
            for apart in (0, 4, 32, 128, 4096):
                name = f"{sem} {kind}: 2**16 programs add to 8 cells, {apart} bytes apart"
                yield name, partial(adds, apart // 4, 1, sem)
            name = f"{sem} {kind}: one program adds 1,024 times"
            yield name, partial(one_lane_adds[(1,)], cells, 0, 1024, sem, num_warps=1)
            for run, count in (
                (1024, 2**20),
                (1024, 2**10),
                (1, 2**20),
                (1, 2**12),
                (1, 2**8),
                (1, 1),
            ):
                name = f"{sem} {kind}: 2**20 adds in runs of {run} to {count} cells"
                yield name, partial(runs[(2**10,)], cells, count // run - 1, 1, 1, run, sem, True)
            for run in (1024, 1):
                name = f"{sem} {kind}: 2**24 adds in runs of {run} to {2**20} cells"
                yield name, partial(runs[(2**14,)], cells, 2**20 // run - 1, 1, 1, run, sem, True)


def tensor_cores(clocks: torch.Tensor, sms: int) -> Benchmarks:
    x = torch.randn(2**16, dtype=torch.float16, device="cuda")
    for m, n, warps in (128, 256, 8), (128, 128, 4), (64, 64, 4):
        name = f"{4 * sms} programs multiply {m} x 64 x {n} float16 128 times"
        yield name, partial(products[(4 * sms,)], x, clocks, 128, m, n, num_warps=warps)
    name = f"{64 * sms} warps make 4,096 mma"
    yield name, partial(old_products[(16 * sms,)], x.view(torch.int32), 4096)


def main(path: str) -> None:
    card = torch.cuda.get_device_properties()
    x, sms = torch.randn(2**28, device="cuda"), card.multi_processor_count
    times, clocks = {}, torch.zeros(2, dtype=torch.int64, device="cuda")
    groups = (
        starting(),
        memory(x, sms),
        caches(x, sms),
        latencies(x),
        atomics(),
        tensor_cores(clocks, sms),
    )
    for name, work in itertools.chain(*groups):
        times[name] = round(statistics.median(timing.device(work)), 2)
        print(f"{times[name]:10.2f}  {name}", flush=True)
    tensor_mhz = round(1000 * clocks[0].item() / clocks[1].item())
    result = {
        "card": card.name,
        "triton": triton.__version__,
        "MHz while tensor cores work": tensor_mhz,
        "microseconds": times,
    }
    Path(path).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
