"""Chapter 4's bins built by hand from inline PTX, and ways to run and inspect such kernels.

They take int32 values, and at most 256 bins.
"""

import re
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

import labkit
from labkit.sim import Compiled, run_on
from labkit.sim.memory import Ints
from labkit.sim.placement import Placement, explained
from labkit.ui.text import Markdown

_COUNT, _BINS, _PROGRAMS = 4000, 128, 4  # the last block is ragged, so the mask matters
_ON_CHIP = r"STS|ATOMS|LDS|BAR"


@triton.jit
def declare() -> tl.tensor:
    # The first statement reserves the bytes. The name of an array stands for its address.
    PTX: tl.constexpr = "{ .shared .align 1024 .b8 bins[1024]; mov.u32 $0, bins; }"
    return tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def clear(base: tl.tensor, b: tl.tensor) -> None:
    # $0 is the result, which nothing needs here. So the address is $1.
    PTX: tl.constexpr = "st.shared.b32 [$1], 0;"
    tl.inline_asm_elementwise(PTX, "=r,r", [base + 4 * b], tl.int32, is_pure=False, pack=1)


@triton.jit
def add(base: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    # The mask is the third input, and "b" puts it in a predicate.
    PTX: tl.constexpr = "@$3 red.relaxed.cta.shared.add.s32 [$1], $2;"
    inputs = [base + 4 * index, values, mask]  # an address counts bytes, and a bin has 4
    tl.inline_asm_elementwise(PTX, "=r,r,r,b", inputs, tl.int32, is_pure=False, pack=1)


@triton.jit
def read(base: tl.tensor, b: tl.tensor) -> tl.tensor:
    # A load is not pure either: the same address gives another value after an add.
    PTX: tl.constexpr = "ld.shared.b32 $0, [$1];"
    return tl.inline_asm_elementwise(PTX, "=r,r", [base + 4 * b], tl.int32, is_pure=False, pack=1)


@triton.jit
def by_hand(
    bins_ptr: tl.tensor, index_ptr: tl.tensor, values_ptr: tl.tensor, n: tl.tensor,
    BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    base, b = declare(), tl.arange(0, BINS)
    clear(base, b)
    tl.debug_barrier()  # every bin is cleared before any warp adds to it
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        index = tl.load(index_ptr + i, mask=i < n, other=0)
        values = tl.load(values_ptr + i, mask=i < n)
        add(base, index, values, i < n)
    tl.debug_barrier()  # every warp has added before any bin is read
    tl.atomic_add(bins_ptr + b, read(base, b), sem="relaxed")


def arguments(**config: Any) -> dict[str, Any]:
    """The arguments of a launch that adds 4,000 values into 128 bins, changed by `config`."""
    generator = torch.Generator().manual_seed(0)
    index = (_BINS * torch.rand(_COUNT, generator=generator) ** 8).int()  # most are 0
    values = torch.randint(1, 10, (_COUNT,), generator=generator, dtype=torch.int32)
    tensors = {"bins_ptr": values.new_zeros(_BINS), "index_ptr": index, "values_ptr": values}
    return tensors | {"n": _COUNT, "BINS": _BINS} | config


def compiled(kernel: Any, arch: str = "sm_90", **config: Any) -> Compiled:
    """The launch of `arguments`, compiled and not run."""
    return labkit.compile(kernel, arch=arch, **arguments(**config))


def times_added(kernel: Any, **config: Any) -> int:
    """How many times a launch with `arguments` adds each value, on the GPU or else simulated.

    It is 0 if the sums are no whole multiple of the right ones.
    """
    given, device = arguments(**config), "cuda" if torch.cuda.is_available() else "cpu"
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}
    sums = given["bins_ptr"]
    right = sums.index_add(0, given["index_ptr"], given["values_ptr"])
    with run_on(sums):
        kernel[(_PROGRAMS,)](**given)
    times = int(sums.sum() // right.sum())
    return times if torch.equal(sums, times * right) else 0


def outcome(kernel: Any, **config: Any) -> str:
    """What `times_added` gives, in words."""
    times = times_added(kernel, **config)
    sums = {0: "wrong", 1: "PyTorch's"}.get(times, f"exactly {times} times PyTorch's")
    where = "on your GPU" if torch.cuda.is_available() else "in the simulator"
    return f"Run {where}: the sums are {sums}."


def holders(kernel: Any, **config: Any) -> Ints:
    """The threads that run the kernel's first add in shared memory: a column for each element."""
    with labkit.simulate(strict=False) as trace:
        kernel[(1,)](**arguments(**config))
    launch = trace.launches[0]
    if not (adds := [each for each in launch.select(kind="atomic") if each.buffer.on_chip]):
        raise ValueError(f"{launch.name} adds nothing in shared memory")
    with explained(launch):
        (layout,) = Placement(launch).outline.inline_layouts[adds[0].place]
    held = layout.elements(distinct=False)  # a row for each thread
    threads: Ints = np.argsort(held, axis=None, kind="stable") // held.shape[1]
    return threads.reshape(layout.size, -1).T


def sass_lines(code: Compiled, pattern: str = _ON_CHIP) -> list[str]:
    """The machine instructions whose names start with `pattern`, a regular expression."""
    instructions = (line.split(maxsplit=1)[1] for line in code.sass.splitlines())
    return [text for text in instructions if re.match(rf"(@\S+ +)?({pattern})", text)]


def sass(code: Compiled, pattern: str = _ON_CHIP) -> Markdown:
    """Show `sass_lines`: by default, the barriers and what touches shared memory."""
    return Markdown("\n".join(["```text", *sass_lines(code, pattern), "```"]))
