"""The shared memory of a launch's programs, as far as `labkit.language.shared_bins` uses it.

Each set of bins is one tensor with a row for each program, so it shows in traces like any other.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch

from labkit.sim.findings import Stop
from labkit.sim.internals.interpreter.contract import Array, Order
from labkit.sim.machine import wording
from labkit.sim.memory import Buffer

NAME = "shared bins"
_MOST_KIB = 48
_DTYPES = {"int32": torch.int32, "fp32": torch.float32, "int64": torch.int64, "fp64": torch.float64}


class SharedMemory:
    def __init__(self, machine: Any) -> None:
        self._machine = machine
        self._sets: dict[tuple[int, tuple[int, ...], str], Buffer] = {}
        self._made: Counter[int] = Counter()  # how many sets each program has
        self._kib: Counter[int] = Counter()

    def allocate(self, shape: tuple[int, ...], dtype: str) -> int:
        """A pointer to new bins for the running program: `(count,)` or `(count, copies)`."""
        machine = self._machine
        program: int = machine.program
        self._made[program] += 1
        self._kib[program] += -(-math.prod(shape) * _DTYPES[dtype].itemsize // 1024)
        if self._kib[program] > _MOST_KIB:
            raise machine.fault(
                "invalid-code",
                f"has made {self._kib[program]} KiB of shared bins, and {_MOST_KIB} is the most. "
                "Make them outside any loop, and clear() them to start again.",
            )
        if (key := (self._made[program], shape, dtype)) not in self._sets:
            name = f"{NAME} {len(self._sets) + 1}" if self._sets else NAME
            table = torch.empty((math.prod(machine.launch.grid), *shape), dtype=_DTYPES[dtype])
            self._sets[key] = machine.space.add(name, table)
            self._sets[key].on_chip = True
        buffer = self._sets[key]
        return buffer.pointer + program * buffer.strides[0] * buffer.itemsize

    def zero(self, base: int) -> None:
        self._owner(base).tensor[self._machine.scheduler.current.id].zero_()

    def update(self, op: str, base: int, index: Array, values: Array, mask: Array) -> Array:
        """Lane `i` stands for thread `i`. On a GPU that is up to the block's layout."""
        machine, buffer = self._machine, self._owner(base)
        count, copies = (*buffer.shape[1:], 1)[:2]
        index, mask = index.ravel(), mask.ravel().astype(bool)
        if (outside := index[mask & ((index < 0) | (index >= count))]).size:
            program, site = machine.scheduler.current.id, machine.site()
            raise Stop(wording.no_such_bin(machine.launch, program, site, buffer, int(outside[0])))
        cells = np.where(mask, index, 0).astype(np.int64) * copies + np.arange(mask.size) % copies
        pointers = base + cells * buffer.itemsize
        return machine.atomic(
            op, pointers, None if mask.all() else mask, values.ravel(), Order(scope="cta")
        )

    def _owner(self, base: int) -> Buffer:
        buffer: Buffer | None = self._machine.space.owner(base)
        assert buffer
        return buffer
