"""A stand-in GPU: the memory is the CPU's, and torch and Triton answer as they would on a card."""

from labkit.sim.gpu.opening import stand_in_gpu
from labkit.sim.gpu.state import Observer, unseen

__all__ = ["Observer", "stand_in_gpu", "unseen"]
