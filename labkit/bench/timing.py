"""Clocks for GPU work. Each returns one time per repeat, in microseconds."""

import time
from collections.abc import Callable

import torch

Work = Callable[[], object]

_BUDGET_US = 30_000  # of GPU time per measurement, within the limits on repeats
_FEWEST, _MOST = 10, 100
_BATCH = 100  # calls per repeat, for the clocks that time many at once


def device(work: Work, flushes: int = 1) -> list[float]:
    """The GPU's own time for one call, between two events, starting from a flushed L2 cache."""
    l2 = torch.cuda.get_device_properties().L2_cache_size
    flush = torch.empty(max(4 * l2, 2**28), dtype=torch.uint8, device="cuda")
    once = _between_events(work, 3, flush.zero_)[-1]
    repeats = max(min(int(_BUDGET_US / once), _MOST // flushes), _FEWEST)
    # A head start for the host, so that the GPU never waits for Python between two events.
    for _ in range(repeats):
        flush.zero_()
    return _between_events(work, repeats, lambda: [flush.zero_() for _ in range(flushes)])


def held(work: Work) -> list[float]:
    """As `device`, with the GPU kept busy before each call, for a host as slow as autograd's."""
    return device(work, flushes=24)


def graph(work: Work) -> list[float]:
    """The time per call of many calls replayed from one CUDA graph. The cache stays warm."""
    work()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        for _ in range(_BATCH):
            work()
    return [us / _BATCH for us in _between_events(captured.replay, 31, captured.replay)[1:]]


def wall(work: Work) -> list[float]:
    """The host's time per call of many eager calls, until the GPU has finished the last."""

    def batch() -> None:
        for _ in range(_BATCH):
            work()
        torch.cuda.synchronize()

    return [us / _BATCH for us in enqueue(batch)]


def enqueue(work: Work) -> list[float]:
    """The host's time for one call with no synchronisation: the usual mistake, kept to show it."""
    times = []
    for _ in range(31):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1e6)
    return times[1:]


def _between_events(work: Work, repeats: int, before: Work) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        before()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1000 for start, end in events]


CLOCKS = {"device": device, "held": held, "graph": graph, "wall": wall, "enqueue": enqueue}
