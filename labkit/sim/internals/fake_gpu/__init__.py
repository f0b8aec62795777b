"""A fake GPU: the memory is the CPU's, and PyTorch and Triton answer as they would on a card."""

from labkit.sim.internals.fake_gpu.lifetime import opened
from labkit.sim.internals.fake_gpu.placement import put
from labkit.sim.internals.fake_gpu.state import Observer, is_in_use, unseen

__all__ = ["Observer", "is_in_use", "opened", "put", "unseen"]
