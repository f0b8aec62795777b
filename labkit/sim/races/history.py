"""Hazards between launches and PyTorch's operations, from the recent uses of each tensor.

There are two: work on different streams that nothing orders, and a kernel that overwrites what
autograd has saved.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.sim.access import VERBS, Access, AccessKind
from labkit.sim.findings import Finding
from labkit.sim.internals import autograd
from labkit.sim.internals.fake_gpu import Moment, Operation, streams
from labkit.sim.internals.tensors import ByIdentity, is_plain
from labkit.sim.memory import Ints
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site, callers_site

Spans = tuple[Ints, Ints]  # the addresses at which runs of bytes start, in order, and end


class Use(NamedTuple):
    """All that one line of a kernel, or one of PyTorch's operations, did to one tensor."""

    who: str
    kind: AccessKind
    site: Site
    moment: Moment
    spans: Callable[[], Spans]  # they are worked out only if there is something to compare with
    argument: str | None = None
    position: autograd.Position | None = None  # only for a kernel's write

    def __str__(self) -> str:
        return f"{self.who} {VERBS[self.kind]} it, on {self.moment.stream_name}:\n{self.site}"


class History:
    def __init__(self) -> None:
        # By storage and then by stream: the latest use of each sort and extent.
        self._uses: Any = ByIdentity()

    def operated(self, operation: Operation, written: list[torch.Tensor]) -> Iterator[Finding]:
        if (moment := operation.moment) is None:
            return
        site, uses = callers_site(), []
        kinds: dict[AccessKind, list[torch.Tensor]] = {"load": operation.reads, "store": written}
        for kind, tensors in kinds.items():
            for tensor in filter(is_plain, tensors):
                view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.element_size()
                who = f"PyTorch's {operation.name}"
                uses.append((tensor, view, Use(who, kind, site, moment, partial(_of_view, *view))))
        yield from self._add(uses)

    def launched(self, launch: LaunchRecord, moment: Moment) -> Iterator[Finding]:
        lines = defaultdict(list)
        for access in launch.accesses:
            if access.end > access.start and not access.buffer.on_chip:
                lines[access.kind, access.buffer, id(access.site)].append(access)
        # A load's exact bytes are dear to work out, and matter only beside a second stream.
        exact, uses = streams.are_several() or autograd.is_in_backward(), []
        position = autograd.position()
        for (kind, buffer, _), accesses in lines.items():
            spans = spans_of(accesses, exact or kind != "load")
            site, written_at = accesses[0].site, None if kind == "load" else position
            known: Any = partial(tuple, spans)
            use = Use(launch.name, kind, site, moment, known, buffer.name, written_at)
            uses.append((buffer.tensor, (site, spans[0][0], spans[1][-1]), use))
        yield from self._add(uses)

    def not_yet_saved(self, storage: object) -> None:
        """Autograd makes an operator's node before its body runs, but saves the results after."""
        for uses in self._uses.get(storage, {}).values():
            uses.update({key: use._replace(position=None) for key, use in uses.items()})

    def _add(self, uses: Sequence[tuple[torch.Tensor, object, Use]]) -> Iterator[Finding]:
        in_backward = autograd.is_in_backward()
        for tensor, _, use in uses:
            storage = tensor.untyped_storage()
            for stream, earlier in list(self._uses.get(storage, {}).items()):
                if stream != use.moment.stream:
                    yield from _race(list(earlier.values()), use)
                if in_backward and use.kind == "load":
                    yield from _overwritten(storage, list(earlier.values()), use)
        for tensor, extent, use in uses:
            by_stream = self._uses.setdefault(tensor.untyped_storage(), {})
            by_stream.setdefault(use.moment.stream, {})[use.kind, extent] = use


def _race(earlier: Iterable[Use], use: Use) -> Iterator[Finding]:
    for other in earlier:
        conflicts = other.kind != use.kind or use.kind == "store"
        if conflicts and not use.moment.follows(other.moment) and _overlap(other, use):
            name = use.argument or other.argument
            text = (
                f"two streams race on {name or 'a tensor'}: nothing makes the second wait for the "
                f"first.\n{other}\n{use}\nIf the work was meant for one stream, put it there. If "
                "not, call second.wait_stream(first) before the second's work."
            )
            yield Finding("stream-race", text, use.site, name)
            return


def _overwritten(storage: object, earlier: Iterable[Use], use: Use) -> Iterator[Finding]:
    for write in earlier:
        node = write.position and autograd.saver_of(storage, write.position)
        if node and _overlap(write, use):
            text = (
                f"{write.who} overwrites {write.argument}, which autograd had saved, and {node} "
                f"then reads it. So the gradient is wrong.\n{write.site}\nWrite to a new tensor, "
                "such as one from torch.empty_like. If the kernel reads it too, give it a clone."
            )
            yield Finding("saved-tensor", text, write.site, write.argument, kernel=write.who)
            return


def _overlap(first: Use, second: Use) -> bool:
    (starts, ends), (other_starts, other_ends) = first.spans(), second.spans()
    if not starts.size:
        return False
    last = np.searchsorted(starts, other_ends) - 1  # the last run that starts before each ends
    return bool(((last >= 0) & (ends[last] > other_starts)).any())


def _merged(starts: Ints, ends: Ints) -> Spans:
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    apart = starts[1:] > ends[:-1]
    return starts[np.append(True, apart)], ends[np.append(apart, True)]


def _of_view(address: int, shape: tuple[int, ...], strides: tuple[int, ...], width: int) -> Spans:
    starts, run = np.array([address] * all(shape), np.int64), 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride <= run:
            run += (size - 1) * stride
        else:
            starts = np.add.outer(starts, np.arange(size) * stride * width).ravel()
    return _merged(starts, starts + run * width) if starts.size else (starts, starts)


def spans_of(accesses: Sequence[Access], exact: bool) -> Spans:
    whole, scattered = [], [np.zeros((0, 2), np.int64)]
    for access in accesses:
        if not exact or access.end - access.start == access.bytes:
            whole.append((access.start, access.end))
        else:
            offsets = access.byte_offsets
            breaks = np.flatnonzero(np.diff(offsets) != access.width)
            firsts, lasts = offsets[np.append(0, breaks + 1)], offsets[np.append(breaks, -1)]
            scattered.append(np.stack([firsts, lasts + access.width], 1))
    runs = np.concatenate([np.array(whole, np.int64).reshape(-1, 2), *scattered])
    starts, ends = (runs + accesses[0].buffer.address).T
    return _merged(starts, ends)
