"""Copy and transpose a matrix tile by tile, bit for bit, with three ways to address a tile.

A transpose is a copy from `x.T`. The kernels need no special case for it: the compiler sees which
axis of each side is contiguous, and turns the tile over in shared memory if they differ.
"""

from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime import checks, layout
from labkit._runtime.dispatch import operator
from labkit._runtime.launch import (
    Plan,
    cdiv,
    check_size,
    planned,
    power_of_two,
    snug_block,
    warps_for,
)
from labkit._runtime.layout import corner
from labkit._runtime.repeat import repeatable
from labkit.ops.tiles import descriptors

ADDRESSINGS = ("auto", "pointers", "block_ptr", "descriptor")
_LARGEST_TILE = 2**16  # bytes: a tile may have to pass through shared memory
_LONG = 2**16  # columns, whose sectors the L2 cache cannot keep from one row of tiles to the next
_STRIP = 2**14  # columns that it can


@triton.jit
def pointers_kernel(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    dst_strides: tl.tuple, src_strides: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    OFFSET: tl.constexpr = tl.int64,  # within a tile. Small elements cannot afford 64 bits
    VECTOR_M: tl.constexpr = 1, VECTOR_N: tl.constexpr = 1,  # down `src`, and along `dst`
    STRIP: tl.constexpr = None,  # columns that are finished, top to bottom, before the next start
) -> None:  # fmt: skip
    # Triton notices only multiples of 16. Rounding shows it smaller ones, for wider accesses.
    M, N = M // VECTOR_M * VECTOR_M, N // VECTOR_N * VECTOR_N
    src_strides = src_strides[0], src_strides[1] // VECTOR_M * VECTOR_M
    dst_strides = dst_strides[0] // VECTOR_N * VECTOR_N, dst_strides[1]
    m, n = corner(N if STRIP is None else STRIP, BLOCK_M, BLOCK_N)
    if STRIP is not None:  # to `corner`, the strips lie one below the other
        down = tl.cdiv(M, BLOCK_M)
        strip = ((m // BLOCK_M).to(tl.int32) // down).to(tl.int64)
        m, n = m - strip * down * BLOCK_M, n + strip * STRIP
    src_ptr += m * src_strides[0] + n * src_strides[1]
    dst_ptr += m * dst_strides[0] + n * dst_strides[1]
    i, j = tl.arange(0, BLOCK_M)[:, None].to(OFFSET), tl.arange(0, BLOCK_N)[None, :].to(OFFSET)
    rows, columns = tl.minimum(M - m, BLOCK_M).to(tl.int32), tl.minimum(N - n, BLOCK_N).to(tl.int32)
    inside = (i < rows) & (j < columns)
    tile = tl.load(src_ptr + (i * src_strides[0] + j * src_strides[1]), mask=inside)
    tl.store(dst_ptr + (i * dst_strides[0] + j * dst_strides[1]), tile, mask=inside)


@triton.jit
def block_ptr_kernel(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    dst_strides: tl.tuple, src_strides: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    m, n = corner(N, BLOCK_M, BLOCK_N)
    src = ll.make_block_ptr(src_ptr, (M, N), src_strides, (m, n), (BLOCK_M, BLOCK_N), (1, 0))
    dst = ll.make_block_ptr(dst_ptr, (M, N), dst_strides, (m, n), (BLOCK_M, BLOCK_N), (1, 0))
    ll.store(dst, ll.load(src, boundary_check=(0, 1)), boundary_check=(0, 1))


@triton.jit
def descriptor_kernel(
    dst: tl.tensor_descriptor, src: tl.tensor_descriptor, N: tl.tensor,
    TURNED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    m, n = corner(N, BLOCK_M, BLOCK_N)
    m, n = m.to(tl.int32), n.to(tl.int32)
    # A descriptor's last axis must be the contiguous one, so `src` may describe the transpose.
    tile = src.load([n, m]).T if TURNED else src.load([m, n])
    dst.store([m, n], tile)


class Config(NamedTuple):
    BLOCK_M: int | None = None
    BLOCK_N: int | None = None
    num_warps: int | None = None


_LIMITS = Config(BLOCK_M=4096, BLOCK_N=4096, num_warps=32)


def _choose(
    shape: tuple[int, ...], itemsize: int, turned: bool, whole: bool, tma: bool, given: Config
) -> tuple[int, int, int]:
    """Fill the gaps in (BLOCK_M, BLOCK_N, num_warps), by rules drawn from sweeps."""
    rows, columns = map(power_of_two, shape)
    if not turned:  # little work for each thread, in one long run of memory
        size = 2048 if itemsize == 1 and shape[1] % 16 and not tma else 4096  # bytes
        tile, wide, per_warp = size // itemsize, 256 if tma else 4096, size // 4 // itemsize
    elif whole:  # runs of 256 bytes or more on both sides
        tile = min(32768 // itemsize, 8192 if tma else 16384)
        wide, per_warp = 128, tile // 8
    else:  # rows that start within sectors: a store that part-fills one costs more than a load
        tile, wide, per_warp = (8192, 256, 1024) if itemsize <= 2 else (4096, 128, 512)
        bytewise = itemsize == 1 and given == Config()  # and a masked byte costs as much as any
        if bytewise and shape[1] > _LONG:
            rows = snug_block(shape[0], tile // wide, 1)
        elif bytewise and shape[0] % 16 and shape[1] % 4:
            columns = wide = snug_block(shape[1], wide, layout.SECTOR)
        if shape[0] % 16 == 0 and shape[1] % 4 and (itemsize > 1 or shape[1] > layout.SECTOR):
            per_warp = 512  # wide loads leave each thread many narrow stores
    # A descriptor's tile spans 16 bytes along each contiguous axis. One side is widened to that
    # before the other is worked out from it.
    least_n = descriptors.ALIGNMENT // itemsize if tma else 1
    least_m = least_n if turned else 1
    tall = max(given.BLOCK_M or 1, least_m)
    block_n = given.BLOCK_N or min(columns, max(wide, tile // rows), tile // tall)
    block_n = max(block_n, least_n)
    block_m = max(given.BLOCK_M or min(rows, tile // block_n), least_m)
    if block_m * block_n * itemsize > _LARGEST_TILE:
        raise ValueError(
            f"config asks for tiles of {block_m} × {block_n} elements of {itemsize} bytes; "
            f"a tile can have at most {_LARGEST_TILE:,} bytes"
        )
    return block_m, block_n, given.num_warps or warps_for(block_m * block_n, per_warp)


@planned
def _plan(dst: Tensor, src: Tensor, addressing: str, config: Config) -> Plan:
    (rows, columns), itemsize = dst.shape, dst.itemsize
    turned, tma = layout.by_columns(src.shape, src.stride()), addressing == "descriptor"
    whole = tma or all(n % 16 == 0 for n in (rows, columns, dst.stride(0), src.stride(1)))
    block_m, block_n, warps = _choose(dst.shape, itemsize, turned, whole, tma, config)
    pointers = addressing in ("auto", "pointers")
    # Tiles one above the other share sectors of `src`, so they must not run too far apart in time.
    in_strips = pointers and turned and not whole and rows > block_m and columns > _LONG
    covered = cdiv(columns, _STRIP) * _STRIP if in_strips else columns
    programs = cdiv(rows, block_m) * cdiv(covered, block_n)
    common: dict[str, Any] = {
        "N": columns,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "num_warps": warps,
    }
    if tma:
        describe = partial(descriptors.describe, block=(block_m, block_n))
        wrappers = partial(describe, turned=False), partial(describe, turned=turned)
        return descriptors.DescriptorPlan(
            descriptor_kernel, programs, wrappers, TURNED=turned, **common
        )
    common |= {"M": rows, "dst_strides": dst.stride(), "src_strides": src.stride()}
    if addressing == "block_ptr":
        return Plan(block_ptr_kernel, programs, layout.as_words(itemsize), **common)
    span = max(block_m * t.stride(0) + block_n * t.stride(1) for t in (dst, src))
    # Wide elements in odd rows measure faster with 64 bits, which leave room for fewer programs.
    common["OFFSET"] = tl.int32 if (whole or itemsize <= 2) and span < 2**31 else tl.int64
    common |= {"VECTOR_M": 1, "VECTOR_N": 1, "STRIP": _STRIP if in_strips else None}
    if turned and not whole and itemsize <= 2:  # wide loads pay only where the stores are wide too
        common["VECTOR_N"] = stored = layout.widest_vector(itemsize, columns, dst.stride(0))
        common["VECTOR_M"] = min(layout.widest_vector(itemsize, rows, src.stride(1)), stored)
    return Plan(pointers_kernel, programs, layout.as_words(itemsize), **common)


def _launches(
    dst: Tensor, src: Tensor, addressing: str, config: Config, transposed: bool = False
) -> list[tuple[Plan, tuple[Tensor, Tensor]]]:
    """What a copy into `dst`, or into its transpose, comes to. That is usually one launch."""
    if addressing == "descriptor" and dst.numel():
        descriptors.check("x" if transposed else "src", src)
        descriptors.check("the result" if transposed else "dst", dst)
    to, source = (dst.T if transposed else dst), src
    if layout.by_columns(to.shape, to.stride()):  # programs follow the contiguous axis of dst
        to, source = to.T, source.T
        config = Config(BLOCK_M=config.BLOCK_N, BLOCK_N=config.BLOCK_M, num_warps=config.num_warps)
    if dst.itemsize == 16:  # complex128 moves as two words
        parts = [(to.real, source.real, addressing), (to.imag, source.imag, addressing)]
    elif addressing == "descriptor":
        split = descriptors.storable_columns(to)
        parts = [(to[:, :split], source[:, :split], addressing)]
        parts += [(to[:, split:], source[:, split:], "pointers")]
    else:
        return [(_plan(to, source, addressing, config), (dst, src))]  # the plan has the strides
    return [(_plan(to, source, how, config), (to, source)) for to, source, how in parts]


def check_matrix(name: str, value: Tensor, addressing: str, like: Tensor | None = None) -> None:
    checks.data(name, value, like)
    if value.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must have two dimensions")
    if addressing not in ADDRESSINGS:
        raise ValueError(f"addressing={addressing!r} must be one of {ADDRESSINGS}")


def check_copy(dst: Tensor, src: Tensor, addressing: str) -> None:
    check_matrix("dst", dst, addressing)
    check_matrix("src", src, addressing, like=dst)
    checks.same_dtype(dst, src)
    if src.shape != dst.shape:
        raise ValueError(
            f"src has shape {tuple(src.shape)} and dst {tuple(dst.shape)}; they must be the same"
        )


@operator("copy_tiles", fake=lambda *_: None, mutates=["dst"])
def _copy(dst: Tensor, src: Tensor, addressing: str, config: Config) -> None:
    launches = _launches(dst, src, addressing, config)
    if dst.numel() and layout.overlap(dst, src):
        staged = src.new_empty(src.shape)
        launches = _launches(staged, src, "pointers", config)
        launches += _launches(dst, staged, "pointers", config)
    if len(launches) > 1:
        check_size(launches)  # a later one must not be refused after the first has written
    for plan, tensors in launches:
        plan(*tensors)


def _transposed(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[::-1])


def _backward(_: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _transpose(grad, "auto", Config()), None, None


@operator("transpose", fake=_transposed, gradient=(lambda *_: None, _backward))
def _transpose(x: Tensor, addressing: str, config: Config) -> Tensor:
    out = _transposed(x)
    for plan, tensors in _launches(out, x, addressing, config, transposed=True):
        plan(*tensors)
    return out


@repeatable(writes="dst")
def copy_tiles(
    dst: Tensor,
    src: Tensor,
    *,
    addressing: str = "auto",
    config: checks.Config | None = None,
) -> Tensor:
    """`dst.copy_(src)`, bit for bit, as if all of `src` were read first. Returns `dst`.

    Args:
        dst, src: 2-D, of one shape and dtype, with any strides.
        addressing: `"pointers"`, `"block_ptr"` or `"descriptor"`, which raises ValueError for a
            layout that the hardware cannot take. `"auto"` takes every layout.
        config: Any of `BLOCK_M` and `BLOCK_N` (a tile's rows and columns) and `num_warps`.
    """
    check_copy(dst, src, addressing)
    if addressing == "descriptor":
        descriptors.check_shape("src", src)
    checks.no_gradient("copy_tiles", "use dst.copy_(src)", dst=dst, src=src)
    _copy(dst, src, addressing, checks.config(config, _LIMITS))
    return dst


@repeatable()
def transpose(
    x: Tensor, *, addressing: str = "auto", config: checks.Config | None = None
) -> Tensor:
    """`x.T.contiguous()`, always as a new tensor. Differentiable.

    The options are those of `copy_tiles`. `BLOCK_M` and `BLOCK_N` are rows and columns of `x`.
    """
    check_matrix("x", x, addressing)
    if addressing == "descriptor":
        descriptors.check_shape("x", x)
    return _transpose(x, addressing, checks.config(config, _LIMITS))
