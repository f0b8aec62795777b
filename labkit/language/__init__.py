"""Pieces for use inside your own `@triton.jit` kernels: `import labkit.language as ll`."""

from labkit.language.bins import shared_bins
from labkit.language.block_ptr import advance, load, make_block_ptr, store
from labkit.language.ring import columns, load_rows, ring_dot, ring_push, ring_zeros
from labkit.language.signals import grid_barrier, peer_pointers, signal, wait

__all__ = [
    "advance",
    "columns",
    "grid_barrier",
    "load",
    "load_rows",
    "make_block_ptr",
    "peer_pointers",
    "ring_dot",
    "ring_push",
    "ring_zeros",
    "shared_bins",
    "signal",
    "store",
    "wait",
]
