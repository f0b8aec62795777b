"""Watches tensors from `torch.empty`, and warns of an output that is left partly unwritten.

A workspace is told from an output by its use: a kernel reads it, or PyTorch reads only the part
that was written. Nothing is judged until then, so several launches may fill one output.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from labkit.sim.access import VERBS, Access
from labkit.sim.findings import Finding
from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.internals.tensors import ByIdentity, is_plain, tensors_in
from labkit.sim.memory import Mask, box, element
from labkit.sim.record import LaunchRecord
from labkit.sim.source import callers_site
from labkit.sim.values.unwritten import carry_over, fill, gaps, still_filled

_LARGEST = 2**28  # bytes: filling more would take memory that the program may never touch
_ALLOCATING = {
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
}  # fmt: skip
_COPYING = {
    "bfloat16", "clone", "contiguous", "copy_", "cpu", "cuda", "double", "flatten", "float", "half",
    "reshape", "reshape_as", "to", "type", "type_as",
}  # fmt: skip
_SELECTING = {
    "__getitem__", "embedding", "gather", "index_select", "masked_fill", "masked_select",
    "nan_to_num", "take", "take_along_dim", "tril", "triu", "where",
}  # fmt: skip
_READING = {
    "__array__", "__bool__", "__float__", "__format__", "__int__", "__repr__", "allclose", "equal",
    "item", "numpy", "tolist",
}  # fmt: skip


@dataclass(eq=False)
class Allocation:
    origin: str  # such as "torch.empty at train.py:12"
    is_filled: bool  # if it is too large for the pattern, nothing is known of its gaps
    is_workspace: bool = False  # whether a kernel has loaded from it
    writer: Finding | None = None  # for the last launch that was given it, with no text yet

    def finding(self, gaps: Mask, read: str = "") -> Finding:
        writer, (where, is_full) = self.writer, box(gaps)
        assert writer
        text = (
            f"{writer.kernel} leaves part of {writer.argument} unwritten: {gaps.sum():,} of "
            f"{gaps.size:,} elements, {where if is_full else f'within {where}'}. It comes from "
            f"{self.origin}{read}.\n{writer.site}\nCheck that the grid rounds up, with "
            "triton.cdiv, that the program id is multiplied by the block size, and the store's "
            "strides and mask. Start from torch.zeros only if those elements should be zero."
        )
        return replace(writer, text=text)


class Outputs:
    def __init__(self) -> None:
        self._allocations: Any = ByIdentity()  # by storage
        # What to say of each output that has gaps, if nothing ever looks at it.
        self._unjudged: dict[Allocation, Finding] = {}

    def unwritten(self, access: Access, dtype: np.dtype[Any]) -> tuple[Mask, str] | None:
        """The lanes of an access that are at unwritten memory, if any are, and the first's name."""
        buffer = access.buffer
        allocation = self._allocations.get(buffer.tensor.untyped_storage())
        if not allocation or not allocation.is_filled:
            return None
        offsets = access.byte_offsets
        lanes = still_filled(buffer.tensor, offsets, dtype.itemsize, dtype.kind in "fV")
        if not lanes.any():
            return None
        first = element(buffer.name, buffer.index_of(int(offsets[lanes][0])))
        return lanes, f"{first}, from {allocation.origin}"

    def launched(self, launch: LaunchRecord, configuration: str | None) -> Iterator[Finding]:
        for buffer in launch.buffers:
            if not (allocation := self._allocations.get(buffer.tensor.untyped_storage())):
                continue
            accesses = launch.select(buffer.name)
            if not allocation.is_filled:
                yield from (_unwatched(launch, access, allocation) for access in accesses[:1])
                continue
            allocation.is_workspace |= any(access.kind == "load" for access in accesses)
            writes = [access for access in accesses if access.kind != "load"]
            if writes or not allocation.writer:
                site = writes[-1].site if writes else first_line(launch.kernel)
                facts: Any = {"kernel": launch.name, "configuration": configuration}
                allocation.writer = Finding("unwritten-output", "", site, buffer.name, **facts)
                self._unjudged.pop(allocation, None)
                if writes and (found := gaps(buffer.tensor)) is not None and not found.all():
                    self._unjudged[allocation] = allocation.finding(found)

    def forget(self, tensor: torch.Tensor) -> None:
        self._unjudged.pop(self._allocations.pop(tensor.untyped_storage(), None), None)

    def overwritten(self, tensor: torch.Tensor) -> None:
        """PyTorch has written to it. An allocation with no pattern is then done with, if whole."""
        if tensor.nbytes > _LARGEST and tensor.nbytes == tensor.untyped_storage().nbytes():
            self.forget(tensor)

    def called(self, function: Any, args: Any, kwargs: Any, result: Any) -> Iterator[Finding]:
        """Follow one call of PyTorch's."""
        name = getattr(function, "__name__", "")
        if name in _ALLOCATING and is_plain(result):
            if size := (storage := result.untyped_storage()).nbytes():
                origin = f"torch.{name} at {callers_site().name}"
                self._allocations[storage] = Allocation(origin, is_filled=size <= _LARGEST)
                if size <= _LARGEST:
                    fill(result)
        elif name in _READING or name == "__setitem__" or isinstance(result, torch.Tensor | tuple):
            if name.endswith("_like") or name.startswith("new_") or name == "fill":
                return
            takes_example = name == "to" or name.endswith("_as")  # of a type or a shape
            used = args[:1] if takes_example else (*args, *kwargs.values())
            for tensor in filter(is_plain, tensors_in(used)):
                allocation = self._allocations.get(tensor.untyped_storage())
                if allocation and allocation.is_filled:
                    target = args[0] if name == "__setitem__" else result
                    yield from self._used(allocation, tensor, name, target)

    def _used(
        self, allocation: Allocation, tensor: torch.Tensor, name: str, result: Any
    ) -> Iterator[Finding]:
        results = [*filter(is_plain, tensors_in([result]))]
        if any(each.untyped_storage() is tensor.untyped_storage() for each in results):
            if name == "__setitem__" or (name.endswith("_") and name[0] != "_"):  # it is in place
                self._unjudged.pop(allocation, None)
        elif name in _COPYING and results and carry_over(tensor, results[0]):
            self._allocations[results[0].untyped_storage()] = allocation
        elif allocation.writer and (results or name in _READING):
            self._unjudged.pop(allocation, None)
            if name not in _SELECTING and (found := gaps(tensor)) is not None:
                read = f", and {name.strip('_')} reads it at {callers_site().name}"
                yield allocation.finding(found, read)

    def unjudged(self) -> set[Allocation]:
        return set(self._unjudged)

    def judge(self, but_for: set[Allocation]) -> Iterator[Finding]:
        """Give the findings about the outputs that have gaps, and that nothing has looked at."""
        for allocation in [each for each in self._unjudged if each not in but_for]:
            finding = self._unjudged.pop(allocation)
            if not allocation.is_workspace:
                yield finding


def _unwatched(launch: LaunchRecord, access: Access, allocation: Allocation) -> Finding:
    text = (
        f"{launch.name} {VERBS[access.kind]} {access.argument}, from {allocation.origin}, which is "
        f"too large to watch for parts that are unwritten.\n{access.site}\nTo check that, run it "
        "on smaller tensors too."
    )
    return Finding("unwatched", text, access.site, access.argument)
