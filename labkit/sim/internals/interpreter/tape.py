"""The tape of one program: each value that it made, from which others, and how to go back.

Going back is reverse-mode differentiation. A `Signal` has three layers, each in the shape of a
value, which say how its lanes bear on one chosen output element.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.source import Site

Signal = Array
WEIGHT = 0  # the derivative of the output by the lane
COUNTS = 1  # positive if the lane has a weight, and is not a zero that is merely added
SEEN = 2  # positive if it has any part at all, also through an address, a mask or a condition

Pull = Callable[[Signal], Sequence[Signal]]  # from a result's signal to each operand's


@dataclass(eq=False, slots=True)
class Node:
    op: str  # such as "multiply", "select", "sum", "load" or "store"
    site: Site
    data: Array
    operands: list["Node | None"]  # None for a constant or an argument
    pull: Pull
    accesses: list[Any] = field(default_factory=list)  # of a load or a store
    is_exact: bool = True  # if not, its weights only say which lanes have one
    is_opaque: bool = False  # whether it comes from more than its operands


def upstream(nodes: Iterable[Node | None]) -> set[Node]:
    """These nodes, and all that they were computed from in their programs."""
    found = new = set(filter(None, nodes))
    while new := {each for node in new for each in node.operands if each} - found:
        found |= new
    return found


def only_seen(signal: Signal, shape: tuple[int, ...]) -> Signal:
    """The signal of an operand that steers. If its shape is another, all its lanes are seen."""
    result = np.zeros((3, *shape))
    result[SEEN] = signal[SEEN] if signal.shape[1:] == shape else signal[SEEN].any()
    return result


def scaled(signal: Signal, slope: Any, counts: Any = True) -> Signal:
    """The signal of an operand whose lanes have these derivatives."""
    slope = np.nan_to_num(slope, nan=1, posinf=1, neginf=-1)
    layers = signal[WEIGHT] * slope, signal[COUNTS] * ((slope != 0) & counts), signal[SEEN]
    return np.stack(np.broadcast_arrays(*layers))


def gathered(signal: Signal, sources: Array, shape: tuple[int, ...]) -> Signal:
    """The signal of an operand, if `sources` has its lane for each of the result's, or else -1."""
    lanes = np.broadcast_to(sources, signal.shape[1:]).ravel() + 1
    size = int(np.prod(shape)) + 1
    layers = [np.bincount(lanes, layer.ravel(), size)[1:] for layer in signal]
    return np.stack(layers).reshape(3, *shape)
