"""Copy and transpose a matrix tile by tile, bit for bit, with three ways to address a tile.

A transpose is a copy from `x.T`. The kernels need no special case for it: the compiler sees which
axis of each side is contiguous, and turns the tile over in shared memory if they differ.
"""

from functools import lru_cache, partial
from typing import Any

import torch
import triton
import triton.language as tl

import labkit.language as ll
from labkit import _checks
from labkit.ops import _descriptors, _layout
from labkit.ops._launch import PLANS, Plan, Work, cdiv, operator, power_of_two, warps_for
from labkit.ops._layout import corner
from labkit.ops._shortcut import shortcut

_CONFIG_LIMITS = {"BLOCK_M": 4096, "BLOCK_N": 4096, "num_warps": 32}
_LARGEST_TILE = 2**16  # bytes: a tile may have to pass through shared memory


@triton.jit
def pointers_kernel(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    dst_strides: tl.tuple, src_strides: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    m, n = corner(N, BLOCK_M, BLOCK_N)
    i = m + tl.arange(0, BLOCK_M)[:, None]
    j = n + tl.arange(0, BLOCK_N)[None, :]
    inside = (i < M) & (j < N)
    tile = tl.load(src_ptr + i * src_strides[0] + j * src_strides[1], mask=inside)
    tl.store(dst_ptr + i * dst_strides[0] + j * dst_strides[1], tile, mask=inside)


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


def _choose(
    shape: tuple[int, ...],
    itemsize: int,
    turned: bool,
    whole: bool,
    tma: bool,
    given: tuple[int, ...],
) -> tuple[int, int, int]:
    """Fill the gaps in (BLOCK_M, BLOCK_N, num_warps), by rules drawn from sweeps."""
    rows, columns = map(power_of_two, shape)
    block_m, block_n, warps = given
    if not turned:  # little work for each thread, in one long run of memory
        tile, wide, per_warp = 4096 // itemsize, 256 if tma else 4096, 1024 // itemsize
    elif whole:  # runs of 256 bytes or more on both sides
        tile = min(32768 // itemsize, 8192 if tma else 16384)
        wide, per_warp = 128, tile // 8
    else:  # rows that start within sectors: a store that part-fills one costs more than a load
        tile, wide, per_warp = 4096, 128, 512
    # A descriptor's tile spans 16 bytes along each contiguous axis. One side is widened to that
    # before the other is worked out from it.
    least_n = _descriptors.ALIGNMENT // itemsize if tma else 1
    least_m = least_n if turned else 1
    tall = max(block_m, least_m)
    block_n = block_n or min(columns, max(wide, tile // rows), tile // tall)
    block_n = max(block_n, least_n)
    block_m = max(block_m or min(rows, tile // block_n), least_m)
    if block_m * block_n * itemsize > _LARGEST_TILE:
        raise ValueError(
            f"config asks for tiles of {block_m} × {block_n} elements of {itemsize} bytes; "
            f"a tile can have at most {_LARGEST_TILE:,} bytes"
        )
    return block_m, block_n, warps or warps_for(block_m * block_n, per_warp)


@lru_cache(PLANS)
def _plan(
    name: str,
    shape: tuple[int, ...],
    dst_strides: tuple[int, ...],
    src_strides: tuple[int, ...],
    itemsize: int,
    addressing: str,
    config: tuple[int, ...],
) -> Plan:
    rows, columns = shape
    turned, tma = _layout.by_columns(shape, src_strides), addressing == "descriptor"
    whole = tma or all(n % 16 == 0 for n in (*shape, dst_strides[0], src_strides[1]))
    block_m, block_n, warps = _choose(shape, itemsize, turned, whole, tma, config)
    programs = cdiv(rows, block_m) * cdiv(columns, block_n)
    work = Work(16 * programs, 2 * programs * block_m * block_n)
    common = {"N": columns, "BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": warps}
    if tma:
        describe = partial(_descriptors.describe, block=(block_m, block_n))
        wrappers = partial(describe, turned=False), partial(describe, turned=turned)
        return _descriptors.DescriptorPlan(
            name, descriptor_kernel, programs, work, wrappers, TURNED=turned, **common
        )
    kernel = block_ptr_kernel if addressing == "block_ptr" else pointers_kernel
    strides = {"dst_strides": dst_strides, "src_strides": src_strides}
    return Plan(
        name, kernel, programs, work, _layout.as_words(itemsize), M=rows, **strides, **common
    )


def _launches(
    name: str, dst: torch.Tensor, src: torch.Tensor, addressing: str, config: list[int]
) -> list[tuple[Plan, torch.Tensor, torch.Tensor]]:
    """What a call comes to, usually one launch. Every refusal happens here, before any write."""
    if addressing == "descriptor" and dst.numel():
        names = ("x", "the result") if name == "transpose" else ("src", "dst")
        _descriptors.check(names[0], src)
        _descriptors.check(names[1], dst)
    to, source = (dst.T if name == "transpose" else dst), src
    if _layout.by_columns(to.shape, to.stride()):  # programs follow the contiguous axis of dst
        to, source, config = to.T, source.T, [config[1], config[0], config[2]]

    def plan(to: torch.Tensor, source: torch.Tensor, how: str) -> Plan:
        found = _plan(name, to.shape, to.stride(), source.stride(), to.itemsize, how, (*config,))
        found.check_size(to.device)
        return found

    if dst.itemsize == 16:  # complex128 moves as two words
        parts = [(to.real, source.real, addressing), (to.imag, source.imag, addressing)]
    elif addressing == "descriptor":
        split = _descriptors.storable_columns(to)
        parts = [(to[:, :split], source[:, :split], addressing)]
        parts += [(to[:, split:], source[:, split:], "pointers")]
    else:
        return [(plan(to, source, addressing), dst, src)]  # the plan has the strides
    return [(plan(*part), *part[:2]) for part in parts]


@operator("copy_tiles", fake=lambda *_: None, mutates=["dst"])
def _copy(dst: torch.Tensor, src: torch.Tensor, addressing: str, config: list[int]) -> None:
    _layout.check_writable("dst", dst)
    launches = _launches("copy_tiles", dst, src, addressing, config)
    if dst.numel() and _layout.overlap(dst, src):
        staged = src.new_empty(src.shape)
        launches = _launches("copy_tiles", staged, src, "pointers", config)
        launches += _launches("copy_tiles", dst, staged, "pointers", config)
    for plan, to, source in launches:
        plan(to, source)
    torch.autograd.graph.increment_version(dst)


def _transposed(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape[::-1])


def _backward(_: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return transpose(grad.resolve_conj().resolve_neg()), None, None


@operator("transpose", fake=_transposed, gradient=(lambda ctx, inputs, output: None, _backward))
def _transpose(x: torch.Tensor, addressing: str, config: list[int]) -> torch.Tensor:
    if x.is_cpu:  # refuse a call that is too large before allocating for it
        _launches("transpose", x.T, x, "pointers", [0, 0, 0])
    out = _transposed(x)
    for plan, to, source in _launches("transpose", out, x, addressing, config):
        plan(to, source)
    return out


@shortcut
def copy_tiles(
    dst: torch.Tensor,
    src: torch.Tensor,
    *,
    addressing: str = "auto",
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """`dst.copy_(src)`, bit for bit, as if all of `src` were read first. Returns `dst`.

    Args:
        dst, src: 2-D, of one shape and dtype, with any strides.
        addressing: `"pointers"`, `"block_ptr"` or `"descriptor"`, which raises ValueError for a
            layout that the hardware cannot take. `"auto"` takes every layout.
        config: Any of `BLOCK_M` and `BLOCK_N` (a tile's rows and columns) and `num_warps`.
    """
    _checks.copy_tiles(dst, src, addressing)
    _checks.no_gradient("copy_tiles", "use dst.copy_(src)", dst=dst, src=src)
    _copy(dst, src, addressing, _checks.config(config, _CONFIG_LIMITS))
    return dst


@shortcut
def transpose(
    x: torch.Tensor, *, addressing: str = "auto", config: _checks.Config | None = None
) -> torch.Tensor:
    """`x.T.contiguous()`, always as a new tensor. Differentiable.

    The options are those of `copy_tiles`. `BLOCK_M` and `BLOCK_N` are rows and columns of `x`.
    """
    _checks.matrix("x", x, addressing)
    return _transpose(x, addressing, _checks.config(config, _CONFIG_LIMITS))
