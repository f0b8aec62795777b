"""A fake GPU: the memory is the CPU's, and PyTorch and Triton answer as they would on a card."""

from labkit.sim.internals.fake_gpu.lifetime import opened
from labkit.sim.internals.fake_gpu.operations import Operation
from labkit.sim.internals.fake_gpu.placement import PINNED, place_of, put, storage_of
from labkit.sim.internals.fake_gpu.state import Observer, is_in_use, is_timing, unseen
from labkit.sim.internals.fake_gpu.streams import Moment, current_stream

__all__ = [
    "PINNED",
    "Moment",
    "Observer",
    "Operation",
    "current_stream",
    "is_in_use",
    "is_timing",
    "opened",
    "place_of",
    "put",
    "storage_of",
    "unseen",
]
