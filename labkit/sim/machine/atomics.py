"""The arithmetic of atomic operations: lanes that share an address take turns, in lane order."""

from typing import Any

import numpy as np

from labkit.sim.internals.interpreter.contract import Array, Ints
from labkit.sim.ptx.formats import unsigned

_UPDATES: dict[str, Any] = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda old, new: new,
    "inc": lambda old, top: np.where(old >= top, 0, old + 1),  # PTX's counters, which wrap round
    "dec": lambda old, top: np.minimum(old - 1, top),
}
_LONG_QUEUE = 16  # from here one `accumulate` per address is quicker than a round per turn


def apply(op: str, memory: Array, cells: Ints, values: Array, compare: Array | None) -> Array:
    """Update `memory[cells]` and return the value that each lane found there."""

    def update(old: Array, lanes: Any) -> Any:
        if compare is None:
            return _UPDATES[op](old, values[lanes])
        return np.where(unsigned(old) == unsigned(compare)[lanes], values[lanes], old)

    if cells.size == 1 or (cells[1:] > cells[:-1]).all():
        found: Array = memory[cells]
        memory[cells] = update(found, slice(None))
        return found

    found = np.empty_like(values)
    by_address = np.argsort(cells, kind="stable")
    starts = np.flatnonzero(np.diff(cells[by_address], prepend=-1))
    lengths = np.diff(starts, append=cells.size)
    if isinstance(ufunc := _UPDATES.get(op), np.ufunc):
        long = lengths > _LONG_QUEUE
        for start, length in zip(starts[long], lengths[long], strict=True):
            lanes = by_address[start : start + length]
            queue = np.concatenate([memory[cells[lanes[:1]]], values[lanes]])
            running = ufunc.accumulate(queue, dtype=queue.dtype)
            found[lanes], memory[cells[lanes[0]]] = running[:-1], running[-1]
        starts, lengths = starts[~long], lengths[~long]
    for turn in range(lengths.max(initial=0)):
        lanes = by_address[starts[lengths > turn] + turn]
        found[lanes] = memory[cells[lanes]]
        memory[cells[lanes]] = update(found[lanes], lanes)
    return found
