"""Watches tensors from `torch.empty`, and warns of an output that is left partly unwritten.

A workspace is told from an output by its use: a kernel reads it, or PyTorch reads only the part
that was written. Nothing is judged until then, so several launches may fill one output.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from labkit._triton.interpreter.contract import line_name
from labkit._triton.interpreter.functions import first_line
from labkit.sim import unwritten
from labkit.sim.errors import Site
from labkit.sim.memory import Mask
from labkit.sim.trace import Launch
from labkit.sim.unwritten import Allocation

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
_PLUMBING = tuple(str(Path(file).parent) for file in (torch.__file__, unwritten.__file__))


@dataclass
class _Writer:
    """The last launch that was given an allocation."""

    launch: Launch
    argument: str
    site: Site
    unread: str | None = None  # what to say of its gaps, if nothing ever looks at it


class Outputs:
    def __init__(self) -> None:
        self.unwritten = unwritten.Unwritten()
        self._writers: dict[Allocation, _Writer] = {}
        self._workspaces: set[Allocation] = set()

    def launched(self, launch: Launch) -> None:
        for buffer in launch._buffers:
            if not (allocation := self.unwritten.allocation(buffer.tensor)):
                continue
            accesses = launch.select(buffer.name)
            if any(access.kind == "load" for access in accesses):
                self._workspaces.add(allocation)
            if writes := [access for access in accesses if access.kind != "load"]:
                writer = self._writers[allocation] = _Writer(launch, buffer.name, writes[-1].site)
                if (gaps := unwritten.gaps(buffer.tensor)) is not None and not gaps.all():
                    writer.unread = _describe(gaps)
            elif allocation not in self._writers:
                self._writers[allocation] = _Writer(launch, buffer.name, first_line(launch.kernel))

    def called(self, function: Any, args: Any, kwargs: Any, result: Any) -> Iterator[Launch]:
        """Follow one call of PyTorch's. Gives the launches that it adds a warning to."""
        name = getattr(function, "__name__", "")
        if name in _ALLOCATING and is_plain(result):
            self.unwritten.allocated(result, f"torch.{name} at {callers_line()}")
        elif name in _READING or name == "__setitem__" or isinstance(result, torch.Tensor | tuple):
            if name.endswith("_like") or name.startswith("new_"):
                return
            takes_example = name == "to" or name.endswith("_as")  # of a type or a shape
            for tensor in filter(
                is_plain, tree_leaves(args[:1] if takes_example else (args, kwargs))
            ):
                if allocation := self.unwritten.allocation(tensor):
                    target = args[0] if name == "__setitem__" else result
                    yield from self._used(allocation, tensor, name, target)

    def _used(
        self, allocation: Allocation, tensor: torch.Tensor, name: str, result: Any
    ) -> Iterator[Launch]:
        writer, results = (
            self._writers.get(allocation),
            list(filter(is_plain, tree_leaves(result))),
        )
        if any(each.untyped_storage() is tensor.untyped_storage() for each in results):
            in_place = name == "__setitem__" or (name.endswith("_") and name[0] != "_")
            if writer and in_place:
                writer.unread = None
        elif name in _COPYING and results and self.unwritten.copied(tensor, results[0], allocation):
            return
        elif writer and (results or name in _READING):
            writer.unread = None
            if name not in _SELECTING and (gaps := unwritten.gaps(tensor)) is not None:
                read = f", and {name.strip('_')} reads it at {callers_line()}"
                yield _warn(allocation, writer, _describe(gaps), read)

    def finish(self) -> Iterator[Launch]:
        """Judge the outputs that nothing has looked at. Gives the launches that are warned of."""
        for allocation, writer in self._writers.items():
            if writer.unread and allocation not in self._workspaces:
                yield _warn(allocation, writer, writer.unread, "")
            writer.unread = None


def _warn(allocation: Allocation, writer: _Writer, gaps: str, read: str) -> Launch:
    writer.launch._warn(
        "unwritten-output",
        writer.site,
        f"{writer.launch.kernel.__name__} leaves part of {writer.argument} unwritten: {gaps}. It "
        f"comes from {allocation.origin}{read}.\n{writer.site}\nCheck that the grid rounds up, "
        "with triton.cdiv, and check the store's mask. If gaps are meant, start from torch.zeros.",
    )
    return writer.launch


def _describe(gaps: Mask) -> str:
    """Such as "4 of 100 elements, [96:100]"."""
    gaps, spans, boxed = np.atleast_1d(gaps), [], 1
    for axis in range(gaps.ndim):
        hit = np.flatnonzero(np.moveaxis(gaps, axis, 0).reshape(gaps.shape[axis], -1).any(1))
        spans.append(f"{hit[0]}:{hit[-1] + 1}")
        boxed *= int(hit[-1] + 1 - hit[0])
    count = int(gaps.sum())
    where = f"[{', '.join(spans)}]" if count == boxed else f"within [{', '.join(spans)}]"
    return f"{count:,} of {gaps.size:,} elements, {where}"


def is_plain(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.is_cpu and value.layout == torch.strided and torch._C._has_storage(value)


def callers_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return line_name(frame.f_code.co_filename, frame.f_lineno)
