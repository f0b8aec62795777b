"""Print how often each kind of race really goes wrong on this GPU, and once mended.

    python -m tools.race_rates [--record]

The kernels here race between warps, and the simulator's tests use them too. `FIX` adds what its
message advises. Chapter 5's hand-over and lock are measured as well, with each piece taken out.
`--record` replaces the counts that the chapter shows.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit
from labkit._tables import as_markdown
from labkit.lessons.barriers import pieces

PROGRAMS = 8192
N = tl.constexpr(1024)
TRIPS = tl.constexpr(8)
SHIFT = tl.constexpr(132)
MOST_POLLS = tl.constexpr(1_000_000)


@triton.jit
def stored_block(x_ptr: tl.tensor, out_ptr: tl.tensor, FIX: tl.constexpr) -> None:
    row, i = tl.program_id(0) * N, tl.arange(0, N)
    tl.store(x_ptr + row + i, tl.load(x_ptr + row + i) + 1)
    if FIX:
        tl.debug_barrier()
    tl.store(out_ptr + row + i, tl.load(x_ptr + row + (N - 1 - i)))


@triton.jit
def stored_scalar(x_ptr: tl.tensor, out_ptr: tl.tensor, FIX: tl.constexpr) -> None:
    row = tl.program_id(0) * N
    tl.store(out_ptr + row, tl.load(x_ptr + row) + 1)
    if FIX:
        tl.debug_barrier()
    tl.store(x_ptr + row + tl.arange(0, N), tl.load(out_ptr + row), tl.arange(0, N) > 0)


@triton.jit
def rotated(x_ptr: tl.tensor, out_ptr: tl.tensor, FIX: tl.constexpr) -> None:
    """Each trip has a row of its own, so the only race is between its load and its store."""
    for trip in range(TRIPS):
        row, i = (tl.program_id(0) * TRIPS + trip) * N, tl.arange(0, N)
        shifted = tl.load(x_ptr + row + (i + SHIFT) % N)
        if FIX:
            tl.debug_barrier()
        tl.store(x_ptr + row + i, shifted)


@triton.jit
def counter(x_ptr: tl.tensor, out_ptr: tl.tensor, FIX: tl.constexpr) -> None:
    """Each trip has a counter of its own too."""
    for trip in range(TRIPS):
        row, i = (tl.program_id(0) * TRIPS + trip) * N, tl.arange(0, N)
        values = tl.load(out_ptr + row + i)
        count = tl.load(x_ptr + row)
        if FIX:
            tl.debug_barrier()
        tl.store(x_ptr + row, count + 1)
        tl.store(out_ptr + row + i, values + count)


@triton.jit
def across_trips(x_ptr: tl.tensor, out_ptr: tl.tensor, FIX: tl.constexpr) -> None:
    for trip in range(1, TRIPS):
        row, i = (tl.program_id(0) * TRIPS + trip) * N, tl.arange(0, N)
        tl.store(x_ptr + row + i, tl.load(x_ptr + row - N + (i + SHIFT) % N) + 1)
        if FIX:
            tl.debug_barrier()


@triton.jit
def _take_over(x_ptr: tl.tensor, out_ptr: tl.tensor, flag_ptr: tl.tensor, i: tl.tensor) -> None:
    polls = 0
    while (tl.atomic_cas(flag_ptr, 1, 1, sem="acquire") == 0) & (polls < MOST_POLLS):
        polls += 1
    tl.store(out_ptr + i, tl.load(x_ptr + i))


@triton.jit
def released(x_ptr: tl.tensor, out_ptr: tl.tensor, flags_ptr: tl.tensor, FIX: tl.constexpr) -> None:
    """Even programs hand a row to odd ones. Warp 0 is the quickest to work its part out."""
    pair, lane = tl.program_id(0) // 2, tl.arange(0, N)
    i = pair * TRIPS * N + lane
    if tl.program_id(0) % 2 == 0:
        zero = tl.zeros_like(i)
        for trip in tl.static_range(1, TRIPS):
            zero = tl.load(out_ptr + i + trip * N, (lane % 512 >= 128) & (zero == 0), other=0)
        tl.store(x_ptr + i, zero - lane)
        if FIX:
            tl.debug_barrier()
        tl.atomic_xchg(flags_ptr + pair, 1, sem="release")
    else:
        _take_over(x_ptr, out_ptr, flags_ptr + pair, i)


@triton.jit
def described(
    x_ptr: tl.tensor, out_ptr: tl.tensor, flags_ptr: tl.tensor, rows: tl.tensor_descriptor,
    FIX: tl.constexpr,
) -> None:  # fmt: skip
    HEIGHT: tl.constexpr = TRIPS * N // 256
    pair, lane = tl.program_id(0) // 2, tl.arange(0, TRIPS * N)
    i = pair * TRIPS * N + lane
    if tl.program_id(0) % 2 == 0:
        if FIX:
            tl.store(x_ptr + i, -lane)
        else:
            rows.store([pair * HEIGHT, 0], tl.reshape(-lane, [HEIGHT, 256]))
        tl.debug_barrier()
        tl.atomic_xchg(flags_ptr + pair, 1, sem="release")
    else:
        _take_over(x_ptr, out_ptr, flags_ptr + pair, i)


def run(kernel: Any, programs: int, device: str, fix: bool, warps: int = 4) -> torch.Tensor:
    """Launch, and give all that it may have changed, with a row for each program or pair."""
    length = N.value * (1 if kernel in (stored_block, stored_scalar) else TRIPS.value)
    x = torch.arange(length, dtype=torch.int32, device=device).repeat(programs, 1)
    arguments: list[Any] = [x, out := torch.zeros_like(x)]
    if kernel in (released, described):
        arguments.append(x.new_zeros(programs))
        programs *= 2
    if kernel is described:
        arguments.append(TensorDescriptor.from_tensor(x.view(-1, 256), [length // 256, 256]))
    kernel[(programs,)](*arguments, FIX=fix, num_warps=warps)
    return torch.cat([x, out], 1)


KINDS: dict[str, Callable[..., torch.Tensor]] = {
    "stores a block, and loads it reversed": partial(run, stored_block),
    "stores a scalar, and loads it into a block": partial(run, stored_scalar),
    "rotates a row in place": partial(run, rotated),
    "overwrites a scalar that every warp uses": partial(run, counter),
    "loads what the last trip stored": partial(run, across_trips),
    "releases before all its warps have stored": partial(run, released),
    "releases after a descriptor store": partial(run, described),
}


def measure(runs: int, device: str) -> dict[str, list[int]]:
    """By kernel: how many of the runs went wrong, with each number of warps."""
    wrong = {}
    for kind, launch in KINDS.items():
        with labkit.simulate():
            right = launch(1, "cpu", True)
        for name, fix in [(kind, False), (f"{kind}, mended", True)]:
            results = (launch(runs, device, fix, warps) for warps in pieces.WARPS)
            wrong[name] = [int((each != right.to(device)).any(1).sum()) for each in results]
    for kernel in pieces.KERNELS:
        for piece in pieces.WITHOUT:
            wrong[pieces.label(kernel, piece)] = [
                pieces.wrong_runs(kernel, piece, runs, device, warps) for warps in pieces.WARPS
            ]
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help=f"replace {pieces.RECORDING.name}")
    record = parser.parse_args().record
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    card, wrong = torch.cuda.get_device_name(), measure(PROGRAMS, "cuda")
    header = ["a program", *(f"{warps} warps" for warps in pieces.WARPS)]
    print(as_markdown(header, [[name, *counts] for name, counts in wrong.items()]))
    print(f"\nWrong, of {PROGRAMS:,}. {card}, Triton {triton.__version__}.")
    if record:
        found = pieces.Recording(card=card, triton=triton.__version__, runs=PROGRAMS, wrong=wrong)
        pieces.RECORDING.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
