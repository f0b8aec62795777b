"""Shared-memory atomics in Gluon, Triton's lower-level language, which has them from 3.8."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

AVAILABLE = hasattr(gl.shared_memory_descriptor, "atomic_scatter_add")


@gluon.jit
def gluon_atomics(
    bins_ptr: gl.tensor, index_ptr: gl.tensor, values_ptr: gl.tensor, n: gl.tensor,
    BINS: gl.constexpr, BLOCK: gl.constexpr,
) -> None:  # fmt: skip
    LANES: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])  # 4 to a thread
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    bins = gl.allocate_shared_memory(gl.float32, [BINS], PLAIN, gl.zeros([BINS], gl.float32, LANES))
    for start in range(gl.program_id(0) * BLOCK, n, gl.num_programs(0) * BLOCK):
        i = start + gl.arange(0, BLOCK, LANES)
        index, values = gl.load(index_ptr + i, mask=i < n), gl.load(values_ptr + i, mask=i < n)
        bins.atomic_scatter_add(values, index, axis=0, mask=i < n)
    gl.atomic_add(bins_ptr + gl.arange(0, BINS, LANES), bins.load(LANES), sem="relaxed")
