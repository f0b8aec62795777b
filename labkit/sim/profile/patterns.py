"""The pattern of a block's addresses, and why the compiler moves it in narrow pieces."""

import numpy as np
import torch

from labkit.sim.access import Access
from labkit.sim.internals.ir.outline import LOADED, Instruction
from labkit.sim.memory import Ints
from labkit.sim.placement import OFF
from labkit.sim.record import LaunchRecord

WIDEST = 16  # bytes that a thread can move at once


def smallest_step(block: Ints) -> tuple[int, int]:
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


def run_bytes(block: Ints, axis: int, width: int) -> int:
    """How far the longest run of neighbours goes, up to the widest vector."""
    run = 1
    while run * width < WIDEST and 2 * run * abs(axis) <= block.size:
        pairs = block.reshape(-1, 2, run * abs(axis))
        if not (abs(pairs[:, 1] - pairs[:, 0]) == run * width).any():
            break
        run *= 2
    return run * width


def why_narrow(launch: LaunchRecord, access: Access, instruction: Instruction, axis: int) -> str:
    """Why a contiguous access is not made in the widest vectors. Empty if nothing can be done."""
    if axis < 0:
        return "It runs backwards. Go forwards, and turn the block round with tl.flip."
    if not instruction.layout.first_holders().all():
        return ""  # a small block beside the kernel's real work, whose layout it follows
    if access.buffer.address % WIDEST:
        return f"The tensor does not start on a multiple of {WIDEST} bytes. Pass one that does."
    for part, inputs in (
        ("address", instruction.address_inputs),
        ("mask", instruction.mask_inputs),
    ):
        if odd := _uneven_arguments(launch, inputs):
            cure = "Pad to a multiple of 16" + (
                ", or mask only the last block." if part == "mask" else "."
            )
            return f"Its {part} depends on {odd}, so the compiler cannot prove it aligned. {cure}"
    run = WIDEST // access.width
    offsets = access.byte_offsets[: access.byte_offsets.size // run * run].reshape(-1, run)
    is_aligned = (
        offsets == offsets[:, :1] // WIDEST * WIDEST + np.arange(run) * access.width
    ).all()
    if not is_aligned or LOADED in instruction.mask_inputs:
        return ""  # a hint would be false, or would not help
    cause = (
        "Its address depends on a loaded value, so the"
        if LOADED in instruction.address_inputs
        else "The"
    )
    return (
        f"{cause} compiler cannot prove that each {WIDEST} bytes are one aligned run. If they "
        "always are, say so of the finished offsets: tl.max_contiguous(tl.multiple_of(offsets, "
        f"{run}), {run}), with [1, {run}] for each {run} if the block is 2-D."
    )


def _uneven_arguments(launch: LaunchRecord, names: frozenset[str]) -> str:
    values = {name: launch.arguments.get(name) for name in sorted(names)}
    return " and ".join(
        f"{name}={value}"
        for name, value in values.items()
        if value is not None and not torch.is_tensor(value)
    )
