"""Streams, events and graphs. All work is done at once, so there is never any to wait for."""

import itertools
import math
from typing import Any

from labkit.sim.internals.fake_gpu.state import answer, as_device, index_or_current, selected, timed

_numbers = itertools.count(1)


class Event:
    def __init__(self, *args: object, **options: object) -> None:
        self.cuda_event = next(_numbers)

    record = wait = synchronize = answer(None)
    query = answer(True)

    def elapsed_time(self, end_event: "Event") -> float:
        timed("Event.elapsed_time")
        return math.nan


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, **options: object) -> None:
        self.device, self.priority = as_device(device), priority
        self.device_index = self.device.index
        self.cuda_stream = self.stream_id = next(_numbers)
        self._contexts: list[StreamContext] = []

    wait_event = wait_stream = synchronize = answer(None)
    query = answer(True)

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def is_capturing(self) -> bool:
        return selected.capturing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[int, int]:
        return self.device_index, self.stream_id

    def __enter__(self) -> "Stream":
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.pop().__exit__()


def default_stream(device: Any = None) -> Stream:
    stream = Stream(device)
    stream.cuda_stream = stream.stream_id = 0
    return stream


def current_stream(device: Any = None) -> Stream:
    return selected.streams.get(index_or_current(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        selected.device = stream.device_index
        selected.streams = selected.streams | {stream.device_index: stream}


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._before = selected.device, selected.streams
        set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        if self.stream is not None:
            selected.device, selected.streams = self._before


class Graph:
    """`torch.cuda.CUDAGraph`. Its work runs once, while it is captured, and not on a replay."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._pool = pool_handle()

    reset = instantiate = enable_debug_mode = debug_dump = register_generator_state = answer(None)

    def capture_begin(self, *args: object, **options: object) -> None:
        selected.capturing = True

    def capture_end(self) -> None:
        selected.capturing = False

    def replay(self) -> None:
        timed("CUDAGraph.replay")

    def pool(self) -> tuple[int, int]:
        return self._pool


def pool_handle() -> tuple[int, int]:
    return 0, next(_numbers)


class Capture(StreamContext):
    """`torch.cuda.graph`."""

    def __init__(
        self, cuda_graph: Graph, pool: Any = None, stream: Any = None, *args: Any, **options: Any
    ) -> None:
        super().__init__(stream or Stream())
        self.cuda_graph = cuda_graph

    def __enter__(self) -> None:
        super().__enter__()
        self.cuda_graph.capture_begin()

    def __exit__(self, *_: object) -> None:
        self.cuda_graph.capture_end()
        super().__exit__()
