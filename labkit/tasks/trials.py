"""A trial is an input with its right output, and an attempt is one run of an answer on it."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from labkit.sim import Access, Comparison, Launch, Trace

LONG = 200_003  # a side that takes more than 65,535 programs, or 132 blocks of 1,024
_SHOWN = 24  # inputs of up to this many elements are printed
_VAST = 2**30  # bytes
_UNRESERVED = 0x4000  # Linux's MAP_NORESERVE: without it, a small machine refuses a vast table


@dataclass(frozen=True)
class Output:
    """Stands among a trial's arguments for a tensor that the kernel may write."""

    expected: torch.Tensor | None  # None if it is scratch; of a vast tensor, only the last rows
    start: torch.Tensor | None = None  # by default it starts as garbage
    any_order: bool = False  # whether its elements may come in another order

    def allocate(self) -> torch.Tensor:
        if self.start is not None:
            return self.start
        assert self.expected is not None
        return torch.full(self.expected.shape, torch.nan, dtype=self.expected.dtype)


class Trial:
    """The arguments of one call. A kernel's trial has a `grid`, and a launcher's a `result`.

    The `scored` trial has several blocks of a real size, for the rules that need them. `together`
    makes all the programs resident at once. A `long` trial is sampled unless it is cheap to run
    whole, as it is for a launcher that fails to cover it. If it has no result, only errors count.
    A sample must look set to cover the result or, if that is only its sums, the `tiled` input.
    """

    def __init__(
        self,
        *arguments: Any,
        grid: int | tuple[int, ...] = (),
        result: torch.Tensor | None = None,
        scored: bool = False,
        together: bool = False,
        long: bool = False,
        tiled: torch.Tensor | None = None,
    ) -> None:
        self.arguments = [a.allocate() if isinstance(a, Output) else a for a in arguments]
        self.outputs = {i: a for i, a in enumerate(arguments) if isinstance(a, Output)}
        self.tensors = {i: a for i, a in enumerate(self.arguments) if isinstance(a, torch.Tensor)}
        self.grid = grid if isinstance(grid, tuple) else (grid,)
        self.result, self.scored, self.together, self.long = result, scored, together, long
        self.tiled = tiled

    @property
    def is_vast(self) -> bool:
        """Whether a copy of one of its tensors would fill the memory."""
        return any(tensor.untyped_storage().nbytes() > _VAST for tensor in self.tensors.values())

    def describe(self, names: Sequence[str]) -> str:
        """A line of sizes, and a line for each tensor as it is now."""
        sizes, tensors = [f"grid {self.grid}"] if self.grid else [], []
        for name, value in zip(names, self.arguments, strict=True):
            if not isinstance(value, torch.Tensor):
                sizes.append(f"{name}={_listed(value)}")
                continue
            if not self.grid:
                sizes.append(f"{name} of shape {tuple(value.shape)}")
            strides = "" if value.is_contiguous() else f", strides {value.stride()}"
            if value.numel() > _SHOWN or value.isnan().all():
                tensors.append(f"  {name}: shape {tuple(value.shape)}{strides}")
            else:
                tensors.append(f"  {name} = {_listed(value.tolist())}{strides}")
        return "\n".join([", ".join(sizes), *tensors])


Trials = Iterator[Trial]


def _listed(values: Any) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_listed, values))}]"
    return f"{values:d}" if isinstance(values, int) else f"{values:g}"


@dataclass(frozen=True)
class Attempt:
    """What an answer did on one trial, under one schedule."""

    answer: Any
    trial: Trial
    names: Sequence[str]  # of the trial's arguments
    given: str  # the trial's description from before the run, which may change its tensors
    winner: str | None  # the autotune configuration that was taken to have won; None tunes
    trace: Trace
    printed: str
    reuses_result: bool  # whether it returned memory that an earlier attempt had used
    # Compares the argument at a position, or for None the result, with the model answer's.
    compare: Callable[[int | None], Comparison | None]

    @property
    def launch(self) -> Launch:
        return self.trace.launches[-1]

    @property
    def accesses(self) -> list[Access]:
        return [access for launch in self.trace.launches for access in launch.accesses]

    @property
    def writes(self) -> list[Access]:
        return [access for access in self.accesses if access.kind != "load"]

    @property
    def is_partial(self) -> bool:
        """Whether it is of a long trial, and its values cannot be judged."""
        findings = self.trace.all_findings
        is_cut = any(f.severity == "unchecked" or f.kind == "endless-loop" for f in findings)
        return self.trial.long and (is_cut or self.trial.result is None)

    @property
    def configurations(self) -> list[str]:
        """The autotune configuration of each launch that had one."""
        return [launch.configuration for launch in self.trace.launches if launch.configuration]

    @property
    def tunes(self) -> bool:
        return self.winner is None and bool(self.configurations)

    def accesses_to(self, position: int) -> tuple[str, list[Access]]:
        """The kernel's name for an argument, and the accesses to it that have a lane on."""
        name = self.names[position]
        # A launch that the compiler refused has no tensors, so `select` would not know the name.
        return name, [a for a in self.launch.accesses if a.argument == name and a.offsets.size]


class Rng:
    """Random test data. If `whole`, it is small whole numbers, which can be checked by eye."""

    def __init__(self, seed: int, whole: bool = True) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._whole = whole
        self.reach = 0  # the most lanes that a program of the answer used on the smallest input

    def values(self, *shape: int) -> torch.Tensor:
        """Floats from -9 to 9, but never 0, which could hide a mistake."""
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


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a view whose rows are apart, so that leaving a row is out of bounds."""
    return torch.full((tensor.shape[0], tensor.shape[1] + 3), torch.nan)[:, :-3].copy_(tensor)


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
