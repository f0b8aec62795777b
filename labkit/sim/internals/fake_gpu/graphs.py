"""CUDA graphs. A capture runs nothing and lists its work, and each replay runs that list."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from labkit.sim.internals.fake_gpu import streams
from labkit.sim.internals.fake_gpu.state import answer, report
from labkit.sim.internals.fake_gpu.streams import Stream, current_stream

_pools = itertools.count(1)


def pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


class Graph:
    """`torch.cuda.CUDAGraph`."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._pool = pool_handle()
        self._steps: streams.Steps | None = None

    instantiate = enable_debug_mode = debug_dump = register_generator_state = answer(None)

    def capture_begin(self, *args: object, **options: object) -> None:
        self._origin = current_stream()
        if not self._origin.stream_id:
            problem = "A graph cannot be captured on the default stream."
            report("capture", problem, "Use `with torch.cuda.graph(graph):`, which has its own.")
        self._steps = self._origin.queue.capture = []

    def capture_end(self) -> None:
        assert self._steps is not None
        streams.end_capture(self._steps)

    def replay(self) -> None:
        """The steps keep their own streams, so branches that nothing joins can still race."""
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph.replay without a successful capture before it.")
        if (caller := current_stream()).captured(self.replay):
            return
        self._origin.wait_stream(caller)
        for stream, work in self._steps:
            with stream:
                work()
        for stream in {stream for stream, _ in self._steps}:
            caller.wait_stream(stream)

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> tuple[int, int]:
        return self._pool


@contextmanager
def capturing(
    cuda_graph: Graph, pool: Any = None, stream: Any = None, *args: Any, **options: Any
) -> Iterator[None]:
    """`torch.cuda.graph`."""
    streams.synchronize()
    with stream or Stream():
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
