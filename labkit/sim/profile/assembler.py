"""Follows what the assembler does to loads: it merges some, and puts some off."""

from collections import defaultdict

import numpy as np

from labkit.sim.access import Access
from labkit.sim.internals.ir.outline import Instruction
from labkit.sim.memory import Ints
from labkit.sim.placement import OFF, Placement, addresses
from labkit.sim.record import LaunchRecord


class Assembler:
    def __init__(self, launch: LaunchRecord, placement: Placement) -> None:
        self._placement = placement
        self._last_of: dict[object, Access] = {
            (access.program, access.place): access for access in launch.accesses
        }
        self._loaded: dict[int, set[bytes]] = defaultdict(set)  # each thread's element, by program
        self._merging = any(
            self._merged(each)
            for copies in placement.outline.instructions.values()
            for each in copies
        )

    @staticmethod
    def _merged(load: Instruction) -> bool:
        if load.assembled is None:
            return False
        return len(load.assembled) < load.requests or set(load.assembled) != {load.width}

    def is_exact(self, instruction: Instruction, access: Access) -> bool:
        """An unrolled loop's invariant load is made again for the trips that are left over."""
        issues = self._placement.path(access.program).issues
        copies = [issue.instruction.layout for issue in issues.get((access.place, ()), [])]
        last = self._last_of[access.program, access.place]
        hoisted = (last.place, last.trips) not in issues
        twice = hoisted and instruction.path == "direct" and len(set(copies)) < len(copies)
        return not (twice or (self._merged(instruction) and instruction.assembled))

    def remake(self, starts: Ints, load: Instruction, access: Access) -> tuple[Ints, list[int]]:
        """`starts` as the machine code has them, and the width of each request."""
        widths = [load.width] * starts.shape[1]
        if load.assembled is None:
            return starts, widths
        if self._merging:
            loaded = self._loaded[access.program]
            if self._merged(load):  # what is left of it fetches what the thread does not have yet
                new = [starts[:, i].tobytes() not in loaded for i in range(len(widths))]
                starts = starts[:, np.argsort(np.logical_not(new), kind="stable")]
                starts, widths = starts[:, : len(load.assembled)], load.assembled[: len(widths)]
            for i, width in enumerate(widths):
                loaded.update((starts[:, i] + n).tobytes() for n in range(0, width, access.width))
        if load.last_store and (
            store := self._last_of.get((access.program, load.last_store.place))
        ):
            left = addresses([store], load.last_store)[:, -1:] == OFF
            starts[:, -load.put_off :] = np.where(left, OFF, starts[:, -load.put_off :])
        return starts, widths
