"""Default calls on shapes drawn at random, which cannot have been tuned to: `labkit bench draw`.

Each call moves about 50 to 400 MB. Every size is drawn evenly on a log scale, and is made round
half of the time.
"""

import math
import random
from dataclasses import replace
from typing import cast

import torch

from labkit.bench.cases import Case, Clock
from labkit.bench.suites import calls
from labkit.bench.suites.calls import BF16, F16, F32

RECORDED_SEED = 1232  # that of the shipped recording
_FLOATS = (BF16, F16, F32)
_ANY_DTYPE = (*_FLOATS, torch.uint8, torch.int64)
_LAYOUTS = ("", "", "transposed", "sliced")
_SPREADS = ("", "", "Zipf", "sorted", "half padding")
_MOST_ROWS = 2**24  # that are picked by index


class _Dice(random.Random):
    def size(self, low: float, high: float) -> int:
        return self.perhaps_round(low * (max(high, low) / low) ** self.random())

    def perhaps_round(self, size: float) -> int:
        """A round size is a multiple of 64, or a smaller power of two."""
        size = max(round(size), 1)
        unit = min(2 ** int(math.log2(size)), 64) if self.random() < 0.5 else 1
        return size // unit * unit

    def bytes(self) -> int:
        return self.size(50e6, 400e6)

    def matrix(self, dtype: torch.dtype) -> tuple[int, ...]:
        elements = self.bytes() / (2 * dtype.itemsize)
        short = self.size(2, math.sqrt(elements))
        return (short, self.perhaps_round(elements / short))[:: self.choice((1, -1))]

    def rows(self, dtype: torch.dtype) -> tuple[int, int]:
        """How many rows a call picks, and their width."""
        width = self.size(1, 8192)
        count = self.perhaps_round(self.bytes() / (2 * width * dtype.itemsize))
        return min(count, _MOST_ROWS), width


def _conv(dice: _Dice, clock: Clock) -> Case:
    dtype, channels = dice.choice(_FLOATS), dice.size(32, 8192)
    rows = dice.bytes() / ((3 if clock == "held" else 2) * dtype.itemsize * channels)
    steps = dice.size(32, min(rows, 2**16))
    shape, layout = (dice.perhaps_round(rows / steps), steps, channels), ("transposed", *_LAYOUTS)
    return calls.conv(
        shape, dice.choice((2, 3, 4, 4, 5, 6, 7, 8)), dtype, dice.choice(layout), clock
    )


def _step(dice: _Dice, _: Clock) -> Case:
    dtype, channels = dice.choice(_FLOATS), dice.size(256, 8192)
    batch = dice.perhaps_round(dice.bytes() / (6 * channels * dtype.itemsize))
    return calls.step(batch, channels, dtype)


def _gather(dice: _Dice, clock: Clock) -> Case:
    dtype = dice.choice(_FLOATS if clock == "held" else _ANY_DTYPE)
    count, width = dice.rows(dtype)
    table = dice.size(count / 64, 2 * count), width
    how = dice.choice(_SPREADS), dice.choices(("", "sliced", "transposed"), (7, 2, 1))[0]
    return calls.gather(count, table, dtype, ", ".join(filter(None, how)), clock)


def _copy(dice: _Dice, _: Clock) -> Case:
    count, width = dice.rows(dtype := dice.choice(_ANY_DTYPE))
    table = max(dice.size(count, 4 * count), count), width
    return calls.copy(count, table, dtype, dice.choice(("", "", "", "sliced")))


def _bincount(dice: _Dice, clock: Clock) -> Case:
    dtype = dice.choice(_FLOATS if clock == "held" else (None, None, None, F32, *_FLOATS))
    n = dice.perhaps_round(dice.bytes() / (8 + (dtype.itemsize if dtype else 0)))
    return calls.bincount(n, dice.size(4, 2**22), dtype, dice.choice(_SPREADS), clock)


def _diagonals(dice: _Dice, _: Clock) -> Case:
    dtype, heads = dice.choice(_FLOATS), dice.size(1, 16)
    elements = dice.bytes() / (dtype.itemsize * heads)
    short = dice.size(3, min(math.sqrt(elements), 4096))
    long = dice.size(short, elements / short)
    sides = (short, long)[:: dice.choice((1, -1))]
    shape = dice.perhaps_round(elements / (short * long)), heads, *sides
    return calls.diagonals(shape, dtype, dice.choice(_LAYOUTS))


def _cumsum(dice: _Dice, clock: Clock) -> Case:
    dtype = dice.choice(_FLOATS if clock == "held" else (*_FLOATS, F32, torch.int32, torch.int64))
    shape = dice.matrix(dtype if dtype.is_floating_point else torch.int64)
    return calls.cumsum(shape, dtype, "" if clock == "held" else dice.choice(_LAYOUTS), clock)


def _transpose(dice: _Dice, _: Clock) -> Case:
    dtype = dice.choice(_ANY_DTYPE)
    return calls.transpose(dice.matrix(dtype), dtype, dice.choice(("", "", "", "sliced")))


def _tiles(dice: _Dice, _: Clock) -> Case:
    dtype = dice.choice(_ANY_DTYPE)
    return calls.tiles(dice.matrix(dtype), dtype, dice.choice(("sliced", "transposed")))


# How many forward calls each operation gets, and how many backward passes.
_SHARES = {
    _conv: (12, 12), _step: (4, 0), _gather: (11, 12), _copy: (11, 0), _bincount: (11, 4),
    _diagonals: (11, 0), _cumsum: (12, 4), _transpose: (12, 0), _tiles: (4, 0),
}  # fmt: skip


def cases(seed: int | None = None) -> list[Case]:
    """120 cases, which are the same for a seed on any machine."""
    dice = _Dice(RECORDED_SEED if seed is None else seed)
    drawn = [
        draw(dice, clock)
        for draw, (forward, backward) in _SHARES.items()
        for clock in cast(list[Clock], ["device"] * forward + ["held"] * backward)
    ]
    return [replace(case, chapter="draw") for case in drawn]
