"""How a tensor's rows lie in memory, whatever its rank and strides."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

SECTOR = 32  # bytes: the least that a GPU moves to or from memory
_WIDEST_LOAD = 16  # bytes
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class RowLayout(NamedTuple):
    """The rows of two tensors of the same row shape, in units of `vector` elements.

    A vector is a run of elements that is contiguous and aligned in both, so one instruction can
    move it. Each stride tuple starts with the stride between rows, then has one for each size.
    """

    vector: int
    sizes: tuple[int, ...]
    dst_strides: tuple[int, ...]
    src_strides: tuple[int, ...]

    @property
    def width(self) -> int:
        """Elements in a row."""
        return math.prod(self.sizes) * self.vector


def widest_vector(itemsize: int, *lengths: int) -> int:
    """The most elements that one load can take, if all these sizes and strides are whole loads."""
    return math.gcd(_WIDEST_LOAD // itemsize, *lengths)


def row_layout(
    shape: Sequence[int], dst_strides: Sequence[int], src_strides: Sequence[int], itemsize: int
) -> RowLayout:
    """Merge the axes of a row of `shape` where both tensors allow it, and find its vector."""
    axes: list[tuple[int, int, int]] = []  # (size, stride in dst, stride in src)
    by_stride = sorted(
        zip(shape, dst_strides[1:], src_strides[1:], strict=True), key=lambda a: -a[1]
    )
    for size, dst, src in by_stride:
        if axes and axes[-1][1:] == (size * dst, size * src):
            axes[-1] = (axes[-1][0] * size, dst, src)
        elif size != 1:
            axes.append((size, dst, src))
    *outer, (size, dst, src) = axes or [(1, 1, 1)]
    strides = [dst_strides[0], src_strides[0], *(s for axis in outer for s in axis[1:])]
    vector = widest_vector(itemsize, size, *strides) if dst == src == 1 else 1
    return RowLayout(
        vector,
        (*(axis[0] for axis in outer), size // vector),
        (*(stride // vector for stride in strides[0::2]), dst),
        (*(stride // vector for stride in strides[1::2]), src),
    )


@triton.jit
def corner(N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Where this program's tile starts, in rows of `N`. One grid axis: others stop at 65,535."""
    across = (N - 1) // BLOCK_N + 1
    pid = tl.program_id(0)
    return (pid // across).to(tl.int64) * BLOCK_M, (pid % across).to(tl.int64) * BLOCK_N


@triton.jit
def tile_columns(
    first: tl.tensor, vectors: tl.tensor, VECTOR: tl.constexpr, BLOCK_C: tl.constexpr,
    back: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """A tile's columns, from vector `first` on, and which exist. Rows may start `back` early."""
    lane = tl.arange(0, BLOCK_C)[None, :]
    left = tl.minimum(vectors - first, BLOCK_C).to(tl.int32)  # a 32-bit mask is cheaper
    if back is None:
        return first * VECTOR + lane, lane // VECTOR < left
    else:
        exists = (lane // VECTOR >= tl.where(first > 0, 0, back)) & (lane // VECTOR < left + back)
        return (first - back) * VECTOR + lane, exists


@triton.jit
def offsets(
    rows: tl.tensor, columns: tl.tensor, sizes: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr
) -> tl.tensor:
    """Element offsets for one side of a `RowLayout`, given 64-bit rows and columns.

    The last multiplication shows the compiler the alignment, which it needs for wide loads.
    """
    rest = columns // VECTOR
    total = rows * strides[0]
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        total += rest % sizes[axis] * strides[axis + 1]
        rest //= sizes[axis]
    return (total + rest * strides[1]) * VECTOR + columns % VECTOR


def as_words(itemsize: int) -> tuple[Callable[[torch.Tensor], Any], ...]:
    """Shows a copy's two tensors to its kernel as integers, which any GPU can move unchanged."""
    return (partial(triton.reinterpret, dtype=WORDS[itemsize]),) * 2


def by_columns(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a matrix is stored column by column, so that axis 0 is its fast one."""
    if 1 in shape:
        return (shape[0] > 1 and strides[0] == 1) or (shape[1] > 1 and strides[1] > 1)
    return 0 < strides[0] < strides[1] or (strides[1] == 0 and strides[0] == 1)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors might share memory. Interleaved views such as `kv[:, 0]` do not."""
    if a.untyped_storage() is not b.untyped_storage():
        # Two storages can wrap the same memory, if it came through NumPy or DLPack.
        first, second = a.untyped_storage(), b.untyped_storage()
        if not -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes():
            return False
    gap = b.data_ptr() - a.data_ptr()
    if not -extent(b) < gap < extent(a):
        return False
    # Modulo one of its strides, a tensor occupies only what its smaller strides span.
    for period in {stride * a.itemsize for stride in a.stride() if stride}:
        if extent(a, period) <= gap % period <= period - extent(b, period):
            return False
    return True


def extent(tensor: torch.Tensor, period: int = 0) -> int:
    """Bytes from the first element to past the last, leaving out multiples of `period`."""
    steps = (stride * tensor.itemsize for stride in tensor.stride())
    axes = zip(tensor.shape, steps, strict=True)
    return tensor.itemsize + sum((n - 1) * step for n, step in axes if not period or step % period)
