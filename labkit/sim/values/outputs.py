"""Watches tensors from `torch.empty`, and warns of an output that is left partly unwritten.

A workspace is told from an output by its use: a kernel reads it, or PyTorch reads only the part
that was written. Nothing is judged until then, so several launches may fill one output.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from labkit.sim.access import VERBS, Access
from labkit.sim.findings import Finding
from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.internals.tensors import is_plain, tensors_in
from labkit.sim.memory import Mask, along
from labkit.sim.record import LaunchRecord
from labkit.sim.source import callers_site
from labkit.sim.values.unwritten import Allocation, Unwritten, gaps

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


def _with_gaps(writer: Finding, allocation: Allocation, found: Mask, read: str = "") -> Finding:
    text = (
        f"{writer.kernel} leaves part of {writer.argument} unwritten: {_describe(found)}. It comes "
        f"from {allocation.origin}{read}.\n{writer.site}\nCheck that the grid rounds up, with "
        "triton.cdiv, that the program id is multiplied by the block size, and the store's "
        "strides and mask. Start from torch.zeros only if those elements should be zero."
    )
    return replace(writer, text=text)


class Outputs:
    def __init__(self, unwritten: Unwritten) -> None:
        self._unwritten = unwritten
        # For the last launch that was given each allocation: a finding that has no text yet.
        self._writers = WeakKeyDictionary[Allocation, Finding]()
        # What to say of each output that has gaps, if nothing ever looks at it.
        self._unjudged: dict[Allocation, Finding] = {}

    def launched(self, launch: LaunchRecord, configuration: str | None) -> Iterator[Finding]:
        for buffer in launch.buffers:
            if not (allocation := self._unwritten.allocation(buffer.tensor)):
                continue
            accesses = launch.select(buffer.name)
            if not allocation.is_filled:
                yield from (_unwatched(launch, access, allocation) for access in accesses[:1])
                continue
            allocation.is_workspace |= any(access.kind == "load" for access in accesses)
            writes = [access for access in accesses if access.kind != "load"]
            if writes or allocation not in self._writers:
                site = writes[-1].site if writes else first_line(launch.kernel)
                facts: Any = {"kernel": launch.name, "configuration": configuration}
                writer = Finding("unwritten-output", "", site, buffer.name, **facts)
                self._writers[allocation] = writer
                self._unjudged.pop(allocation, None)
                if writes and (found := gaps(buffer.tensor)) is not None and not found.all():
                    self._unjudged[allocation] = _with_gaps(writer, allocation, found)

    def forget(self, tensor: torch.Tensor) -> None:
        if allocation := self._unwritten.forget(tensor):
            self._unjudged.pop(allocation, None)

    def called(self, function: Any, args: Any, kwargs: Any, result: Any) -> Iterator[Finding]:
        """Follow one call of PyTorch's."""
        name = getattr(function, "__name__", "")
        if name in _ALLOCATING and is_plain(result):
            self._unwritten.allocated(result, f"torch.{name} at {callers_site().name}")
        elif name in _READING or name == "__setitem__" or isinstance(result, torch.Tensor | tuple):
            if name.endswith("_like") or name.startswith("new_") or name == "fill":
                return
            takes_example = name == "to" or name.endswith("_as")  # of a type or a shape
            used = args[:1] if takes_example else (*args, *kwargs.values())
            for tensor in filter(is_plain, tensors_in(used)):
                if (allocation := self._unwritten.allocation(tensor)) and allocation.is_filled:
                    target = args[0] if name == "__setitem__" else result
                    yield from self._used(allocation, tensor, name, target)

    def _used(
        self, allocation: Allocation, tensor: torch.Tensor, name: str, result: Any
    ) -> Iterator[Finding]:
        writer, results = self._writers.get(allocation), [*filter(is_plain, tensors_in([result]))]
        if any(each.untyped_storage() is tensor.untyped_storage() for each in results):
            if name == "__setitem__" or (name.endswith("_") and name[0] != "_"):  # it is in place
                self._unjudged.pop(allocation, None)
        elif (
            name in _COPYING and results and self._unwritten.copied(tensor, results[0], allocation)
        ):
            return
        elif writer and (results or name in _READING):
            self._unjudged.pop(allocation, None)
            if name not in _SELECTING and (found := gaps(tensor)) is not None:
                read = f", and {name.strip('_')} reads it at {callers_site().name}"
                yield _with_gaps(writer, allocation, found, read)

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


def _describe(gaps: Mask) -> str:
    """Such as "4 of 100 elements, [96:100]"."""
    gaps, spans, boxed = np.atleast_1d(gaps), [], 1
    for axis in range(gaps.ndim):
        hit = np.flatnonzero(along(gaps, axis))
        spans.append(f"{hit[0]}:{hit[-1] + 1}")
        boxed *= int(hit[-1] + 1 - hit[0])
    count = int(gaps.sum())
    where = f"[{', '.join(spans)}]" if count == boxed else f"within [{', '.join(spans)}]"
    return f"{count:,} of {gaps.size:,} elements, {where}"
