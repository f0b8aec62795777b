"""Picks the programs that are to stand for a whole launch."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from labkit.sim.cards import card_of
from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.internals.tensors import tensors_among
from labkit.sim.profile.weights import Weights
from labkit.sim.rates import rates_of
from labkit.sim.record import LaunchRecord
from labkit.sim.sampling import GOLDEN

_SKEWED = 4  # from this ratio of the longest length to the mean


def choose(probe: LaunchRecord, typical: int, share: int, resident: int) -> Weights:
    """So many `typical` programs, and about `share` for each other purpose.

    The `probe` is the record of one program. So many programs are `resident` at once.
    """
    if (count := math.prod(probe.grid)) <= max(2 * share, typical + 2):
        everyone = list(range(count))
        return Weights(dict.fromkeys(everyone, 1.0), neighbours=[everyone], window=everyone)
    data = sum(tensor.nbytes for _, tensor in tensors_among(probe.arguments))
    fitting = count * rates_of(card_of(probe.arch)).l2_bytes / max(data, 1)
    length = int(min(max(fitting, resident, 2), count))
    first = (count - length) // 2
    window = {first + int(length * (i * GOLDEN % 1)) for i in range(share)} | {first + length - 1}
    # The first and the last program are often special, so each stands only for itself.
    others: dict[int, float] = defaultdict(float)
    for program, weight in _spread(probe.grid, typical, dict(_lengths(probe))):
        others[min(max(program, 1), count - 2)] += (count - 2) * weight
    return Weights(
        {0: 1.0, **others, count - 1: 1.0},
        neighbours=[*_neighbours(probe.grid, count // 2, 1 << share.bit_length() - 1, length)],
        window=sorted(window),
        is_flat=max(probe.grid) == count,
    )


def _lengths(probe: LaunchRecord) -> Iterator[tuple[int, Array]]:
    """Each grid axis whose programs read very uneven lengths, with the length at each position.

    A tensor of integers is taken to hold lengths, or if it is sorted their offsets, if a program
    that has a loop or a branch reads its own element of it.
    """
    for access in probe.accesses:
        tensor, position = access.buffer.tensor, np.unravel_index(access.program, probe.grid, "F")
        if not access.is_integer_read or tensor.ndim != 1 or not probe.routes[access.program].turns:
            continue
        for axis, size in enumerate(probe.grid):
            for lengths, read in _readings(tensor[: size + 1].double().numpy(), size):
                if read[position[axis]] == access.offsets[0]:
                    yield axis, lengths[read]


def _readings(values: Array, size: int) -> Iterator[tuple[Array, Array]]:
    """The uneven lengths that `values` may stand for, and which one each of `size` places reads."""
    for lengths in (np.diff(values), values):
        fits = lengths.size and size % lengths.size == 0 and lengths.min() >= 0
        if fits and lengths.max() > _SKEWED * lengths.mean():
            # The axis may be flattened with another, which runs faster than it or slower.
            yield lengths, np.arange(size) // (size // lengths.size)
            yield lengths, np.arange(size) % lengths.size


def _spread(
    grid: tuple[int, ...], count: int, lengths: dict[int, Array]
) -> Iterator[tuple[int, float]]:
    """So many programs, each with the share of the grid that it stands for.

    Each axis is cut into `count` equal parts, and each part gets one program. On a long axis their
    places within the parts differ, as it may be several axes flattened. Where the `lengths` along
    an axis are known, half of the programs go by those, so that a few long ones are not missed.
    """
    rng, positions, shares = random.Random(0), [], np.full(count, 1 / count)
    for axis, size in enumerate(grid):
        parts = np.array(rng.sample(range(count), count))
        way = (parts + (0.5 + parts * GOLDEN * (size > 16 * count)) % 1) / count
        if axis in lengths:
            chances = (lengths[axis] / lengths[axis].sum() + 1 / size) / 2
            positions.append(np.searchsorted(chances.cumsum()[:-1], way))
            shares /= size * chances[positions[-1]]
        else:
            positions.append((size * way).astype(np.int64))
    programs = np.ravel_multi_index(positions, grid, order="F")
    return zip(programs.tolist(), shares.tolist(), strict=True)


def _neighbours(grid: tuple[int, ...], program: int, most: int, window: int) -> Iterator[list[int]]:
    """For each axis whose neighbours run within one window: a run of them that holds `program`."""
    for axis, size in enumerate(grid):
        if size > 1 and (stride := math.prod(grid[:axis])) < window:
            length, position = min(most, size, max(window // stride, 2)), program // stride % size
            start = min(position // length * length, size - length)
            yield [program + (start + i - position) * stride for i in range(length)]
