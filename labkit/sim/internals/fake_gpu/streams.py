"""Streams and events. Work is done at once, and vector clocks say what CUDA would have ordered.

A clock gives, for each stream, how many pieces of its work are sure to have ended. A stream has
one, an event holds a copy, and the host has one for all that it has waited for.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch

from labkit.sim.internals.fake_gpu.state import as_device, index_or_current, report, selected, timed

StreamId = tuple[int, int]  # the device, and the stream's number, which is 0 for the default one
Clock = dict[StreamId, int]
Steps = list[tuple["Stream", Callable[[], object]]]  # a graph: its work, and the stream of each

_numbers = itertools.count(1)


@dataclass
class _Queue:
    clock: Clock = field(default_factory=dict)
    capture: Steps | None = None  # where its work goes instead of running, during a capture


_queues: dict[StreamId, _Queue] = defaultdict(_Queue)
_host: Clock = {}


class Moment(NamedTuple):
    """When one piece of work runs."""

    stream: StreamId
    clock: Clock

    def follows(self, earlier: "Moment") -> bool:
        return self.clock.get(earlier.stream, 0) >= earlier.clock[earlier.stream]

    @property
    def stream_name(self) -> str:
        return f"stream {self.stream[1]}" if self.stream[1] else "the default stream"


def _learn(clock: Clock, news: Clock) -> None:
    for stream, count in list(news.items()):
        clock[stream] = max(count, clock.get(stream, 0))


def refuse_in_capture(what: str) -> None:
    if any(queue.capture is not None for queue in list(_queues.values())):
        report(
            "capture",
            f"{what} makes the host wait for the GPU, which CUDA does not permit while a graph is "
            "being captured.",
            "If once is enough, as for a warm-up, do it before the capture. A value that changes "
            "between replays must stay in a tensor on the GPU.",
        )


def synchronize(device: Any = None) -> None:
    refuse_in_capture("Synchronizing")
    for (gpu, _), queue in list(_queues.items()):
        if gpu == index_or_current(device):
            _learn(_host, queue.clock)


def are_several() -> bool:
    """Whether any work has gone to a stream other than a default one."""
    return any(number for _, number in list(_queues))


def end_capture(steps: Steps) -> None:
    for queue in _queues.values():
        if queue.capture is steps:
            queue.capture = None


def forget() -> None:
    _queues.clear()
    _host.clear()


class Event:
    def __init__(self, *args: object, **options: object) -> None:
        self.cuda_event = id(self)
        self._recorded = _Queue()

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        self._recorded = _Queue(dict(stream.queue.clock), stream.queue.capture)
        stream.captured(self.record)

    def wait(self, stream: "Stream | None" = None) -> None:
        """A stream that waits for an event of a capture joins that capture."""
        stream, capture = stream or current_stream(), self._recorded.capture
        if any(queue.capture is capture for queue in _queues.values()) and capture is not None:
            stream.queue.capture = capture
        if not stream.captured(self.wait):
            _learn(stream.queue.clock, self._recorded.clock)

    def synchronize(self) -> None:
        refuse_in_capture("Asking after an event")
        _learn(_host, self._recorded.clock)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        timed("Event.elapsed_time")
        return math.nan


class Stream:
    def __init__(
        self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **_: object
    ) -> None:
        self.device, self.priority = as_device(device), priority
        self.device_index = self.device.index
        self.cuda_stream = self.stream_id = next(_numbers) if stream_id is None else stream_id
        self._id: StreamId = self.device_index, self.stream_id
        self._contexts: list[Any] = []

    @property
    def queue(self) -> _Queue:
        return _queues[self._id]

    def enqueue(self) -> Moment:
        """Add one piece of work. It follows all that the host has waited for by now."""
        clock = self.queue.clock
        _learn(clock, _host)
        clock[self._id] = clock.get(self._id, 0) + 1
        return Moment(self._id, dict(clock))

    def captured(self, work: Callable[[], object]) -> bool:
        """Add `work` to the graph that this stream is capturing, if there is one."""
        if (steps := self.queue.capture) is not None:
            steps.append((self, work))
        return steps is not None

    def is_capturing(self) -> bool:
        return self.queue.capture is not None

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        stream.record_event().wait(self)

    def synchronize(self, cause: str = "Synchronizing") -> None:
        if self.is_capturing():
            refuse_in_capture(cause)
        _learn(_host, self.queue.clock)

    def query(self) -> bool:
        self.synchronize()
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._id == other._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __enter__(self) -> "Stream":
        self._contexts.append(torch.cuda.stream(cast(Any, self)))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._contexts.pop().__exit__(*error)


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    gpu = index_or_current(device)
    if gpu not in selected.streams:
        selected.streams = selected.streams | {gpu: default_stream(gpu)}
    stream: Stream = selected.streams[gpu]
    return stream


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        selected.device = stream.device_index
        selected.streams = selected.streams | {stream.device_index: stream}


def await_every_stream(gpu: int) -> None:
    """Put a GPU's current stream behind all its others, as autograd does where it has to."""
    current = current_stream(gpu).queue
    for queue in list(_queues.values()):
        _learn(current.clock, queue.clock)
