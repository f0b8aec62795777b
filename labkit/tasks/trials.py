"""The inputs that an answer is tried on."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

_SHOWN = 24  # inputs of up to this many elements are printed
_UNRESERVED = 0x4000  # Linux's MAP_NORESERVE: without it, a small machine refuses a vast table


@dataclass(frozen=True)
class Trial:
    """One launch: its grid, its arguments in order, and what the outputs must then hold."""

    grid: tuple[int, ...]
    arguments: Sequence[Any]
    expected: dict[int, torch.Tensor]  # by position; of a vast output, only its last rows
    any_order: bool = False  # whether an output's elements may come in another order
    scratch: tuple[int, ...] = ()  # the positions of arguments that may end up holding anything
    together: bool = False  # whether all the programs are resident at once
    flags: tuple[int, ...] = ()  # the positions of those that are polled, as often as luck has it
    scored: bool = False  # whether it is the one, with blocks of a real size, for the scorecard

    def wanted(self, position: int, actual: torch.Tensor) -> torch.Tensor:
        """The right output, in the order of `actual` if any order will do."""
        expected = self.expected[position]
        return expected.sort().values[actual.argsort().argsort()] if self.any_order else expected


class Dice:
    """Test data. If `whole`, it is small whole numbers, which can be checked by eye."""

    def __init__(self, seed: int, whole: bool = True) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._whole = whole
        self.reach = 0  # the most lanes that a program of the answer used on the smallest input

    def values(self, *shape: int) -> torch.Tensor:
        """From -9 to 9, but never 0, which could hide a mistake."""
        sign = self.below(2, *shape) * 2 - 1
        values = ((self.below(9, *shape) + 1) * sign).float()
        return values if self._whole else values * (self.below(997, *shape) + 1) / 997

    def below(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=self._generator, dtype=torch.int32)

    def distinct(self, limit: int, count: int) -> torch.Tensor:
        return torch.randperm(limit, generator=self._generator, dtype=torch.int32)[:count]

    def long(self, least: int) -> int:
        """A length that is past any fixed size in the answer."""
        return max(least, self.reach + 1)


def poisoned(*shape: int) -> torch.Tensor:
    """An output full of NaN, so that no element can be right by accident."""
    return torch.full(shape, torch.nan)


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a view whose rows are apart, so that leaving a row is out of bounds."""
    return poisoned(tensor.shape[0], tensor.shape[1] + 3)[:, :-3].copy_(tensor)


def vast(last_rows: torch.Tensor) -> torch.Tensor:
    """A table whose last rows are these, and lie past element 2**31.

    The rest is never touched, and so takes no memory.
    """
    row = last_rows[0].numel()
    before = 2**31 // row + 1
    size = (before + len(last_rows)) * row * last_rows.element_size()
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _UNRESERVED)
    table = torch.frombuffer(memory, dtype=last_rows.dtype).view(-1, *last_rows.shape[1:])
    table[before:] = last_rows
    return table


def describe_input(names: Sequence[str], trial: Trial) -> str:
    """Call it before the launch, which may change the tensors."""
    sizes, tensors = [f"grid {trial.grid}"] * bool(trial.grid), []
    for name, value in zip(names, trial.arguments, strict=True):
        if not isinstance(value, torch.Tensor):
            sizes.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
            continue
        strides = "" if value.is_contiguous() else f", strides {value.stride()}"
        if value.numel() > _SHOWN or value.isnan().all():
            tensors.append(f"  {name}: shape {tuple(value.shape)}{strides}")
        else:
            tensors.append(f"  {name} = {_spelt(value.tolist())}{strides}")
    return "\n".join([", ".join(sizes), *tensors])


def _spelt(values: Any) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_spelt, values))}]"
    return f"{values:d}" if isinstance(values, int) else f"{values:g}"
