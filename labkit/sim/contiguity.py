"""Notices a transposed or permuted tensor that a kernel walks as if it were contiguous.

Such a walk stays in bounds. What gives it away is the steps between neighbouring lanes, or that
the kernel was never told the strides.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
import torch

from labkit.sim.findings import Finding
from labkit.sim.memory import Buffer, Ints, Mask
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site

_ENOUGH = 200  # accesses to one tensor


@dataclass
class _Pattern:
    """What the accesses to one tensor have shown of how the kernel walks it."""

    site: Site
    accesses: int = 0
    takes_true_stride: bool = False  # one that a contiguous tensor of its shape would not have
    leaves_true_row: bool = False  # consecutive lanes run past the end of the axis of stride 1
    leaves_last_axis: bool = False  # or past where a contiguous tensor's row would end


class Contiguity:
    def __init__(self, launch: LaunchRecord) -> None:
        self._launch = launch
        self._walks: dict[Buffer, _Pattern] = {}
        self.lanes_combine = False  # whether the kernel has a reduction or a scan

    def note(self, buffer: Buffer, site: Site, offsets: Ints, on: Mask | None) -> None:
        walk = self._walks.setdefault(buffer, _Pattern(site))
        walk.accesses += 1
        if walk.accesses > _ENOUGH:
            return
        sizes = _sizes_by_stride(buffer)
        if_contiguous = _if_contiguous(sizes)
        only_true = [stride for stride in sizes if stride not in if_contiguous[:-1]]
        elements = offsets // buffer.itemsize
        live = np.ones(elements.shape, bool) if on is None else on.reshape(elements.shape)
        for axis in range(elements.ndim):
            rows, alive = np.moveaxis(elements, axis, -1), np.moveaxis(live, axis, -1)
            pairs = alive[..., 1:] & alive[..., :-1]
            steps, reached = np.diff(rows)[pairs], rows[..., 1:][pairs]
            walk.takes_true_stride |= bool(np.isin(steps, only_true).any())
            walk.leaves_true_row |= bool((reached[steps == 1] % sizes[1] == 0).any())
            walk.leaves_last_axis |= bool((reached[steps == 1] % if_contiguous[1] == 0).any())

    def findings(self) -> Iterator[Finding]:
        for buffer, walk in self._walks.items():
            if self._ignores_strides(buffer, walk):
                text = (
                    f"{self._launch.name} seems to walk {buffer.name} as if it were contiguous, "
                    f"but it has shape {buffer.shape} and strides {buffer.strides}.\n{walk.site}\n"
                    "Pass the kernel each stride and multiply each index by its own, or call "
                    ".contiguous() on an input first."
                )
                yield Finding("not-contiguous", text, walk.site, buffer.name)

    def _ignores_strides(self, buffer: Buffer, walk: _Pattern) -> bool:
        launch = self._launch
        if walk.takes_true_stride or not isinstance(
            launch.arguments.get(buffer.name), torch.Tensor
        ):
            return False
        used = {access.buffer for access in launch.accesses}
        sizes = _sizes_by_stride(buffer)
        layouts = {other: list(_sizes_by_stride(other).items()) for other in used}
        unlike = [other for other in used if layouts[other] not in ([], layouts[buffer])]
        if not unlike and not self.lanes_combine:
            return False  # element by element, between tensors that are laid out alike
        given = [
            (name, n) for name in launch.kernel.arg_names for n in _integers(launch.arguments[name])
        ]
        numbers, count = Counter(n for _, n in given), buffer.tensor.numel()
        flat = count in numbers or not numbers.keys() & sizes.values()
        if walk.leaves_true_row and (not flat or self._is_told_false_stride(buffer)):
            return True
        if (
            sizes.keys() <= numbers.keys()
            or sizes.keys() - {1} <= (numbers - Counter(sizes.values())).keys()
            or any("stride" in name.lower() and n > 1 and n in sizes for name, n in given)
        ):
            return False  # it was told the strides
        if flat:  # the order matters only beside a tensor that has another
            transposed = [
                o for o in unlike if o.shape != buffer.shape and dict(layouts[o]) == sizes
            ]
            return any(o.tensor.numel() == count and o not in transposed for o in unlike)
        return not walk.leaves_last_axis

    def _is_told_false_stride(self, buffer: Buffer) -> bool:
        """Whether it got a contiguous tensor's stride, such as H * W, and no true one."""
        launch, sizes = self._launch, _sizes_by_stride(buffer)
        names = [p.name for p in launch.kernel.params if not p.is_constexpr]
        numbers = {n for name in names for n in _integers(launch.arguments[name])} - {1}
        *if_contiguous, count = _if_contiguous(sizes)
        return bool(numbers & {*if_contiguous}) and not numbers & {count, *sizes}


def _if_contiguous(sizes: dict[int, int]) -> list[int]:
    """The strides that it would have, from the last axis back, and then its number of elements."""
    return list(accumulate(reversed(sizes.values()), mul, initial=1))


def _sizes_by_stride(buffer: Buffer) -> dict[int, int]:
    return {stride: n for n, stride in zip(buffer.shape, buffer.strides, strict=True) if n > 1}


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _integers(item)
    elif type(value) is int:
        yield value
