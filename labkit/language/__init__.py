"""Pieces for use inside your own `@triton.jit` kernels: `import labkit.language as ll`."""

from labkit.language.ring import columns, load_rows, ring_dot, ring_push, ring_zeros

__all__ = ["columns", "load_rows", "ring_dot", "ring_push", "ring_zeros"]
