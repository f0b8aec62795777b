"""The arithmetic of atomic operations: lanes that share an address take turns, in lane order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.sim.internals.interpreter.contract import Array, Ints
from labkit.sim.ptx.formats import unsigned

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_LONG_QUEUE = 16  # from here one `accumulate` per address is quicker than a round per turn


def apply(op: str, memory: Array, cells: Ints, values: Array, compare: Array | None) -> Array:
    """Update `memory[cells]` and return the value that each lane found there."""
    update: Callable[[Array, Any], Array]
    if compare is not None:
        wanted = unsigned(compare)
        update = lambda old, i: np.where(unsigned(old) == wanted[i], values[i], old)  # noqa: E731
    elif op == "xchg":
        update = lambda _, i: values[i]  # noqa: E731
    elif op == "inc":  # PTX's counters, which wrap round at `values`
        update = lambda old, i: np.where(old >= values[i], 0, old + 1)  # noqa: E731
    elif op == "dec":
        update = lambda old, i: np.minimum(old - 1, values[i])  # noqa: E731
    else:
        update = lambda old, i: _UFUNCS[op](old, values[i])  # noqa: E731

    if cells.size == 1 or (cells[1:] > cells[:-1]).all():
        found: Array = memory[cells]
        memory[cells] = update(found, slice(None))
        return found

    found = np.empty_like(values)
    by_address = np.argsort(cells, kind="stable")
    starts = np.flatnonzero(np.diff(cells[by_address], prepend=-1))
    lengths = np.diff(starts, append=cells.size)
    if op in _UFUNCS:
        long = lengths > _LONG_QUEUE
        for start, length in zip(starts[long], lengths[long], strict=True):
            lanes = by_address[start : start + length]
            queue = np.concatenate([memory[cells[lanes[:1]]], values[lanes]])
            running = _UFUNCS[op].accumulate(queue, dtype=queue.dtype)
            found[lanes], memory[cells[lanes[0]]] = running[:-1], running[-1]
        starts, lengths = starts[~long], lengths[~long]
    for turn in range(lengths.max(initial=0)):
        lanes = by_address[starts[lengths > turn] + turn]
        found[lanes] = memory[cells[lanes]]
        memory[cells[lanes]] = update(found[lanes], lanes)
    return found
