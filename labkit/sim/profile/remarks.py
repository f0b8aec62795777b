"""What is wasteful in a launch, in plain words, with the usual cure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from labkit.sim.access import Access
from labkit.sim.internals.ir.outline import LOADED, Instruction
from labkit.sim.memory import Ints
from labkit.sim.placement import OFF, block_size, lanes_of
from labkit.sim.profile.occupancy import Occupancy
from labkit.sim.profile.requests import Line
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site

_WIDEST = 16  # bytes that a thread can move at once
_WASTEFUL = 0.75  # a share of wanted bytes
_LONG_QUEUE = 32
_MINOR = 0.05  # a line with less than this share of the sectors is not worth a remark


class Remark(NamedTuple):
    kind: str
    site: Site | None
    text: str

    def __str__(self) -> str:
        return f"Line {self.site.line}: {self.text}" if self.site else self.text


def on_lines(launch: LaunchRecord, lines: Sequence[Line]) -> Iterator[Remark]:
    total = sum(line.sectors for line in lines)
    for line in lines:
        if not line.exact:
            text = f"The compiler has merged or copied loads of {line.argument}, so their counts "
            yield Remark("inexact", line.site, text + "may differ a little from a profiler's.")
        if line.kind in ("load", "store") and line.sectors > _MINOR * total:
            yield from _on_access(launch, line)
        elif line.kind == "atomic" and line.longest_queue >= _LONG_QUEUE:
            yield Remark(
                "queue",
                line.site,
                f"{line.longest_queue:,} atomics queue on one address of {line.argument}. Combine "
                "them within each program first, with tl.sum or shared bins, or spread them over "
                "copies.",
            )
        elif line.kind.startswith("shared") and line.bank_conflicts > 3 * line.requests:
            is_bins = line.samples[line.vector_bytes][0].buffer.is_bins
            cure = "More copies= spread them out." if is_bins else "Pad its rows by one word."
            yield Remark(
                "bank-conflicts",
                line.site,
                f"A warp's {'add' if is_bins else 'access'} to {line.argument} takes "
                f"{1 + line.bank_conflicts / line.requests:.1f} turns on average, since its "
                f"threads meet in one bank. {cure}",
            )


def _on_access(launch: LaunchRecord, line: Line) -> Iterator[Remark]:
    access, instruction = line.samples[line.vector_bytes]
    if access.byte_offsets.size < 2:
        return
    block = np.full(block_size(access), OFF)
    block[lanes_of(access)] = access.byte_offsets
    step, axis = _smallest_step(block)
    what = f"The {line.kind} of {line.argument}"
    used = f"uses {line.wanted:.0%} of the bytes that it moves"
    if step == access.width:
        narrow = line.vector_bytes < _WIDEST <= _run_bytes(block, axis, access.width)
        if narrow and (why := _why_narrow(launch, access, instruction, axis)):
            cost = f", and {used}" if line.wanted < _WASTEFUL else ""
            text = f"{what} is {line.vector_bytes} bytes a thread, not {_WIDEST}{cost}. {why}"
            yield Remark("not-vectorised", line.site, text)
        elif line.wanted < _WASTEFUL:
            text = f"{what} {used}: its runs are short, or start within a sector. Widen the block "
            yield Remark("short-runs", line.site, text + "along them, or pad them to 32 bytes.")
    elif line.wanted < _WASTEFUL and step:
        text = (
            f"{what} is strided, and {used}: neighbours are {step:,} bytes apart. Let the block "
            "run along the axis whose stride is 1, as a 2-D tile if need be."
        )
        yield Remark("strided", line.site, text)
    elif line.wanted < _WASTEFUL and np.unique(access.byte_offsets).size > 1:
        text = f"{what} is scattered, and {used}. Sort the indices, or move longer rows."
        yield Remark("scattered", line.site, text)


def _smallest_step(block: Ints) -> tuple[int, int]:
    """The least number of bytes by which most lanes follow a neighbour, or 0 if there is none.

    Each axis of a block is some power of two in its lanes' numbers, which is given too.
    """
    found = []
    for distance in 1 << np.arange(block.size.bit_length() - 1):
        pairs = block.reshape(-1, 2, distance)
        steps = (pairs[:, 1] - pairs[:, 0])[(pairs != OFF).all(axis=1)]
        if steps.size and (usual := int(np.median(steps))) and (steps == usual).mean() > 0.6:
            found.append((abs(usual), int(distance) * np.sign(usual)))
    return min(found, default=(0, 0))


def _run_bytes(block: Ints, axis: int, width: int) -> int:
    """How far the longest run of neighbours goes, up to the widest vector."""
    run = 1
    while run * width < _WIDEST and 2 * run * abs(axis) <= block.size:
        pairs = block.reshape(-1, 2, run * abs(axis))
        if not (abs(pairs[:, 1] - pairs[:, 0]) == run * width).any():
            break
        run *= 2
    return run * width


def _why_narrow(launch: LaunchRecord, access: Access, instruction: Instruction, axis: int) -> str:
    """Why a contiguous access is not made in the widest vectors. Empty if nothing can be done."""
    per_thread = instruction.elements.shape[1]
    if axis < 0:
        return "It runs backwards. Go forwards, and turn the block round with tl.flip."
    if not instruction.layout.first_holders().all():
        return ""  # a small block beside the kernel's real work, whose layout it follows
    if per_thread * access.width <= instruction.width:
        return (
            f"Each of its {len(instruction.threads)} threads holds only {per_thread} of the "
            "block's elements. Use a larger block, or fewer warps."
        )
    if access.buffer.address % _WIDEST:
        return f"The tensor does not start on a multiple of {_WIDEST} bytes. Pass one that does."
    for part, inputs in (
        ("address", instruction.address_inputs),
        ("mask", instruction.mask_inputs),
    ):
        if odd := _uneven_arguments(launch, inputs):
            cure = "Pad to a multiple of 16" + (
                ", or mask only the last block." if part == "mask" else "."
            )
            return f"Its {part} depends on {odd}, so the compiler cannot prove it aligned. {cure}"
    if LOADED in instruction.address_inputs:
        return (
            "Its address depends on a loaded value, whose alignment the compiler cannot know. If "
            "you do, say so with tl.multiple_of."
        )
    return (
        f"The compiler cannot prove that each {_WIDEST} bytes are in one run, start on a multiple "
        f"of {_WIDEST}, and share a mask. If they do, say so with tl.multiple_of and "
        "tl.max_contiguous."
    )


def _uneven_arguments(launch: LaunchRecord, names: frozenset[str]) -> str:
    values = {name: launch.arguments.get(name) for name in sorted(names)}
    return " and ".join(
        f"{name}={value}"
        for name, value in values.items()
        if value is not None and not torch.is_tensor(value)
    )


def on_resources(programs: int, fit: Occupancy) -> Iterator[Remark]:
    if fit.spills:
        yield Remark(
            "spills",
            None,
            f"Each thread spills {fit.spills:,} bytes that do not fit in its {fit.registers} "
            "registers. Use a smaller block, or more warps.",
        )
    if not fit.programs_per_sm:
        text = f"A program needs more {fit.limited_by} than an SM has, so it cannot be launched."
        yield Remark("too-large", None, text + " Use a smaller block, or fewer stages.")
    elif programs < fit.card.sms:
        yield Remark(
            "small-grid",
            None,
            f"The grid has work for {programs} of the {fit.card.sms} SMs of {fit.card.name}. If "
            "the real input is this small, use smaller blocks, or split the work along another "
            "axis.",
        )
