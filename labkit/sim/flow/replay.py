"""Runs one program of a finished launch again, with a tape. It writes no memory."""

import io
import random
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from labkit.sim.access import Access, AccessKind
from labkit.sim.internals import launches
from labkit.sim.internals.interpreter.contract import Array, Ints, Mask, Order
from labkit.sim.internals.interpreter.tape import Node
from labkit.sim.internals.tensors import tensors_among
from labkit.sim.machine.machine import Lanes, Machine, Sample
from labkit.sim.options import Options
from labkit.sim.record import LaunchRecord


def tape_of(launch: LaunchRecord, program: int, accesses: list[Access]) -> list[Node] | None:
    """The tape of a program, given its accesses. None if what it read has changed since."""
    machine = _Replay(launch, program, accesses)
    with redirect_stdout(io.StringIO()), launches.intercepting(launches.Calls()):
        return machine.tape if machine.execute() else None


class _Replay(Machine):
    """A load gets what it found the first time, if that was kept, or else what is there now."""

    def __init__(self, launch: LaunchRecord, program: int, accesses: list[Access]) -> None:
        given = dict(tensors_among(launch.arguments))
        others = {b.name: b.tensor for b in launch.buffers if not b.on_chip and b.name not in given}
        options = Options(
            arch=launch.arch, undefined=launch.undefined, tensors=others, tracks_taint=False
        )
        fresh = launch.blank()
        super().__init__(fresh, options, 1, random.Random(0), None, Sample([program]))
        self.tape, self._originals = [], accesses
        self.latest_accesses: list[Access] = []

    @property
    def has_started(self) -> bool:
        return hasattr(self.scheduler, "current")

    def _again(
        self, kind: AccessKind, pointers: Ints, mask: Mask | None, width: int, order: Order | None
    ) -> list[tuple[Access, Lanes]]:
        """The first run's accesses that match this one, each with its lanes."""
        start = len(self.launch.accesses)
        live = dict(self._check(kind, pointers, mask, width, order))
        now = self.launch.accesses[start:]
        self.latest_accesses = then = self._originals[start : start + len(now)]
        if [(a.site, a.start, a.end) for a in now] != [(a.site, a.start, a.end) for a in then]:
            raise self.fault("unsupported", "takes another way than it did")
        return [(old, live[new]) for old, new in zip(then, now, strict=True) if new in live]

    def load(self, pointers: Ints, mask: Mask | None, out: Array, order: Order | None) -> None:
        for access, lanes in self._again("load", pointers, mask, out.itemsize, order):
            memory, cells = access.buffer.cells(access.byte_offsets, out.dtype)
            out[lanes] = memory[cells] if access.found is None else access.found

    def store(self, pointers: Ints, mask: Mask | None, values: Array, order: Order | None) -> None:
        for access, lanes in self._again("store", pointers, mask, values.itemsize, order):
            assert access.values is not None
            now, then = values[lanes], access.values
            if ((now != then) & (now == now) & (then == then)).any():
                raise self.fault("unsupported", "stores other values than it did")

    def atomic(
        self, op: str, pointers: Ints, mask: Any, values: Array, order: Order, compare: Any = None
    ) -> Array:
        found = np.zeros_like(values)
        for access, lanes in self._again("atomic", pointers, mask, values.itemsize, order):
            found[lanes] = 0 if access.found is None else access.found
        return found

    def while_loop(self, same: Any, trips: object = None) -> "_Replay":
        return self

    def trip(self, state: object, has_timeout: bool = False) -> bool:
        """No loop has to wait, since each poll reads what it read before."""
        self.count(0)
        return True
