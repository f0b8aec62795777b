"""Gather and copy whole rows by index, bit for bit."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import alarms, checks, indices, layout
from labkit._runtime.dispatch import operator
from labkit._runtime.indices import is_used
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two, snug_block, warps_for
from labkit._runtime.layout import corner, offsets, tile_columns
from labkit._runtime.repeat import repeatable
from labkit.ops.rows import backward, buckets
from labkit.ops.tiles import transpose

_LARGEST_TILE = 2**16
_LONG_ROW = 256  # elements
_LONG_GATHER = 2**22  # bytes, from which a launch to validate is quicker than waiting for the end
_FEW_INDICES = 2**22  # unless there are more than so many, to read twice
_MANY_ELEMENTS = 2**23  # from which turning a table saves more time than it takes the host
_BAD_INDEX = "a row index is out of range, or is repeated"


@triton.jit(do_not_specialize=["pad", "padded"])
def rows_kernel(
    dst_ptr: tl.tensor, src_ptr: tl.tensor, dst_rows_ptr: tl.tensor, src_rows_ptr: tl.tensor,
    flag_ptr: tl.tensor,  # an error flag, if any: a gather sets it, and it stops a copy's stores
    count: tl.tensor, dst_len: tl.tensor, src_len: tl.tensor, index_strides: tl.tuple,
    vectors: tl.tensor, sizes: tl.tuple, dst_strides: tl.tuple, src_strides: tl.tuple,
    pad: tl.int64, padded: tl.tensor,
    VECTOR: tl.constexpr, STAGED: tl.constexpr, SECTOR: tl.constexpr,
    FETCH: tl.constexpr,  # how many ends of each destination row to bring into the cache first
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    # A program takes BLOCK_C columns of BLOCK_R rows. Everything that indexes memory is 64-bit.
    first_row, first_vector = corner(vectors + SECTOR - 1, BLOCK_R, BLOCK_C // VECTOR)
    i = first_row + tl.arange(0, BLOCK_R)[:, None]
    live = i < count

    # One index per row. A bad one is masked off, so it can never reach outside a tensor.
    src_row = _index(src_rows_ptr + i * index_strides[1], live)
    wanted = is_used(src_row, live, pad, padded)
    read = wanted & (src_row >= 0) & (src_row < src_len)
    if STAGED:  # `src` holds the rows already gathered, in order
        src_row = i
    if dst_rows_ptr is None:  # a gather: every output row is written, with zeros if skipped
        dst_row, write = i, live
        if flag_ptr is not None:
            tl.store(flag_ptr + 0 * i, 1, mask=wanted & ~read & (first_vector == 0))
    else:
        dst_row = _index(dst_rows_ptr + i * index_strides[0], live)
        write = is_used(dst_row, read, pad, padded) & (dst_row >= 0) & (dst_row < dst_len)
        if flag_ptr is not None:
            write &= tl.load(flag_ptr) == 0

    back = None
    if SECTOR > 1:  # odd rows: start each tile at a sector's edge, so that stores fill sectors
        back = (dst_row * dst_strides[0] % SECTOR).to(tl.int32)
    c, in_row = tile_columns(first_vector, vectors, VECTOR, BLOCK_C, back)
    src_ptrs = src_ptr + offsets(src_row, c, sizes, src_strides, VECTOR)
    dst_ptrs = dst_ptr + offsets(dst_row, c, sizes, dst_strides, VECTOR)
    if FETCH:  # a store that fills only part of a sector is slow, unless the cache has the rest
        PTX: tl.constexpr = "@$2 prefetch.global.L2 [$1];"
        ends = write & ((c == 0) | (c == vectors * VECTOR - 1) & (FETCH == 2))
        tl.inline_asm_elementwise(PTX, "=r,l,b", [dst_ptrs, ends], tl.int32, is_pure=False, pack=1)
    EVICT: tl.constexpr = "evict_first" if FETCH else ""
    rows = tl.load(src_ptrs, mask=read & in_row, other=0, eviction_policy=EVICT)
    tl.store(dst_ptrs, rows, mask=write & in_row)


@triton.jit
def _index(ptrs: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Narrow rows' indices outweigh their table, and must not push it out of the cache."""
    return tl.load(ptrs, mask=live, other=-1, eviction_policy="evict_first").to(tl.int64)


class Config(NamedTuple):
    BLOCK_R: int | None = None
    BLOCK_C: int | None = None
    num_warps: int | None = None


_LIMITS = Config(BLOCK_R=1024, BLOCK_C=16384, num_warps=32)


def _choose(count: int, row: layout.RowLayout, itemsize: int, given: Config) -> dict[str, int]:
    """Fill the gaps in the config, by rules drawn from sweeps."""
    if row.width * itemsize < 16:  # with one row to a thread, programs cannot start fast enough
        per_thread, threads = 2 * power_of_two(row.width), 32 * (given.num_warps or 4)
    elif row.vector * itemsize == 16:
        per_thread, threads = 4 * row.vector, 32 * (given.num_warps or 4)
    else:  # narrow loads need many in flight, and few rows under way at once keep stores together
        # Short rows fill a tile badly, and programs that move too little cannot start fast enough.
        load = 64 if row.width >= _LONG_ROW else 128
        per_thread, threads = min(32, load // itemsize), 32 * (given.num_warps or 1)
    tile = threads * per_thread
    block_c = given.BLOCK_C or snug_block(row.width, tile, max(tile // 8, 1), part=8)
    block_r = given.BLOCK_R or min(max(tile // block_c, 1), power_of_two(count))
    if block_r * block_c > _LARGEST_TILE:
        raise ValueError(
            f"config asks for {block_r} × {block_c} elements per program; "
            f"BLOCK_R * BLOCK_C can be at most {_LARGEST_TILE:,}"
        )
    warps = given.num_warps or warps_for(block_r * block_c, 32 * per_thread)
    return {"BLOCK_R": block_r, "BLOCK_C": max(block_c, row.vector), "num_warps": warps}


@planned
def _plan(
    dst: Tensor | None,
    src: Tensor,
    dst_rows: Tensor | None,
    src_rows: Tensor,
    pad: int | None,
    staged: bool,
    config: Config,
    fetch: int = 0,
) -> Plan:
    """A gather has no `dst_rows`, and no `dst` yet. Staged rows come in a contiguous tensor."""
    count, row_shape, itemsize = len(src_rows), tuple(src.shape[1:]), src.itemsize
    contiguous = layout.contiguous_strides(src.shape)
    dst_strides = contiguous if dst is None else dst.stride()
    src_strides = contiguous if staged else src.stride()
    if itemsize == 16:  # complex128 moves as two words
        row_shape, itemsize = (*row_shape, 2), 8
        dst_strides, src_strides = ((*(2 * s for s in t), 1) for t in (dst_strides, src_strides))
    row = layout.row_layout(row_shape, dst_strides, src_strides, itemsize)
    sizes = _choose(count, row, itemsize, config)
    sector = 1
    if row.vector == 1 and row.dst_strides[1:] == (1,) and row.width >= _LONG_ROW:
        sector = layout.SECTOR // itemsize
    return Plan(
        rows_kernel,
        cdiv(count, sizes["BLOCK_R"]) * cdiv(row.width + sector - 1, sizes["BLOCK_C"]),
        layout.as_words(itemsize),
        count=count,
        dst_len=0 if dst is None else len(dst),
        src_len=len(src),
        index_strides=(0 if dst_rows is None else dst_rows.stride(0), src_rows.stride(0)),
        vectors=row.width // row.vector,
        sizes=row.sizes,
        dst_strides=row.dst_strides,
        src_strides=row.src_strides,
        VECTOR=row.vector,
        **indices.padding(pad),
        STAGED=staged,
        SECTOR=sector,
        FETCH=fetch,
        **sizes,
    )


def _check_table(name: str, value: Tensor, like: Tensor | None = None) -> None:
    checks.data(name, value, like)
    if value.ndim == 0:
        raise ValueError(f"{name} is 0-D, so it has no rows; it needs at least one dimension")


def check_gather(src: Tensor, rows: checks.Indices) -> Tensor:
    _check_table("src", src)
    return checks.indices("rows", rows)


def check_copy(
    dst: Tensor, dst_rows: checks.Indices, src: Tensor, src_rows: checks.Indices
) -> tuple[Tensor, Tensor]:
    _check_table("dst", dst)
    _check_table("src", src, like=dst)
    checks.same_dtype(dst, src)
    if src.shape[1:] != dst.shape[1:]:
        raise ValueError(
            f"src has rows of shape {tuple(src.shape[1:])} and dst of shape "
            f"{tuple(dst.shape[1:])}; they must be the same"
        )
    targets, sources = checks.indices("dst_rows", dst_rows), checks.indices("src_rows", src_rows)
    if targets.shape != sources.shape:
        raise ValueError(
            f"dst_rows has shape {tuple(targets.shape)} and src_rows {tuple(sources.shape)}; "
            "each source row needs one destination"
        )
    return targets, sources


def check_rows(
    dst_rows: Tensor | None,
    dst_len: int,
    src_rows: Tensor,
    src_len: int,
    pad: int | None,
) -> None:
    """Every index must be in range or be `pad`, and no destination may be written twice."""

    def used(name: str, rows: Tensor, table: str, length: int) -> Tensor:
        return indices.in_range(name, rows, length, pad, f"{table} has {length} rows", "rows")

    copied = used("rows" if dst_rows is None else "src_rows", src_rows.cpu().long(), "src", src_len)
    if dst_rows is not None:
        dst_rows = dst_rows.cpu().long()
        copied &= used("dst_rows", dst_rows, "dst", dst_len)
        indices.distinct("dst_rows", dst_rows, copied, "destination row")


def _stored_by_rows(src: Tensor, count: int) -> Tensor:
    """In a transposed table each element has a sector to itself. To take much of one, turn it."""
    takes_much = src.ndim == 2 and len(src) <= 2 * count and count * src.shape[1] >= _MANY_ELEMENTS
    if takes_much and src.shape[1] > 1 and layout.by_columns(src.shape, src.stride()):
        return transpose(src.detach().T)
    return src


def _gathered(src: Tensor, rows: Tensor, *_: object) -> Tensor:
    return src.new_empty(rows.shape + src.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    src, rows, ctx.pad, *_ = inputs
    ctx.length = src.shape[0]
    ctx.save_for_backward(rows)


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _sum_rows(grad, ctx.saved_tensors[0], ctx.pad, ctx.length), None, None, None, None


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gather(grad, ctx.saved_tensors[0], ctx.pad, "none", Config()), None, None, None


_sum_rows = operator(
    "sum_rows",
    fake=backward.empty_table,
    gradient=(_save, _sum_backward),
    tables=["result"],
    part_of="gather_rows",
)(backward.sum_rows)


@operator("gather_rows", fake=_gathered, gradient=(_save, _gather_backward), tables=["src"])
def _gather(src: Tensor, rows: Tensor, pad: int | None, check: str, config: Config) -> Tensor:
    sources, length = indices.flat_on(src.device, rows), src.shape[0]
    src = _stored_by_rows(src, len(sources))
    plan = _plan(None, src, None, sources, pad, False, config)
    on_host = partial(check_rows, None, 0, rows, length, pad)
    out = _gathered(src, rows)
    on_gpu = src.is_cuda and rows.is_cuda and plan.programs > 0
    alarm, finish = alarms.start(check, src, on_gpu, on_host, _BAD_INDEX)
    host_flag = None
    if alarm and out.nbytes >= _LONG_GATHER and len(sources) <= _FEW_INDICES:
        indices.validate(alarm, sources, length, None, 0, pad)  # the host returns as the rows move
    elif alarm:
        host_flag = alarm.host_flag
    plan(out, src, None, sources, host_flag)
    finish()
    return out


@operator("copy_rows", fake=lambda *_: None, mutates=["dst"], tables=["dst", "src"])
def _copy(
    dst: Tensor,
    dst_rows: Tensor,
    src: Tensor,
    src_rows: Tensor,
    pad: int | None,
    check: str,
    config: Config,
) -> None:
    device, dst_len, src_len = src.device, dst.shape[0], src.shape[0]
    targets, sources = indices.flat_on(device, dst_rows), indices.flat_on(device, src_rows)
    if dst.dtype in checks.INDEX_DTYPES:  # the indices might be among the rows written
        targets, sources = (i.clone() if layout.overlap(dst, i) else i for i in (targets, sources))
    staged = layout.overlap(dst, src) and not _writes_no_row_read(dst, dst_rows, src, src_rows, pad)
    on_host = partial(check_rows, dst_rows, dst_len, src_rows, src_len, pad)
    on_gpu = src.is_cuda and (dst_rows.is_cuda or src_rows.is_cuda)
    alarm, finish = alarms.start(check, src, on_gpu, on_host, _BAD_INDEX)
    if in_buckets := buckets.help_with(dst, src, len(sources), alarm is not None):
        targets, sources = buckets.by_destination(targets, dst_len, sources, src_len, pad, alarm)
    elif alarm:
        indices.validate(alarm, sources, src_len, targets, dst_len, pad)
    fetch = buckets.ends_to_fetch(dst, len(sources)) if in_buckets else 0
    plan = _plan(dst, src, targets, sources, pad, staged, config, fetch)
    if staged:
        src = _gather(src, sources, pad, "none", config)
    plan(dst, src, targets, sources, alarm.device_flag if alarm else None)
    finish()


def _writes_no_row_read(
    dst: Tensor, dst_rows: Tensor, src: Tensor, src_rows: Tensor, pad: int | None
) -> bool:
    """Whether the host can tell that a copy within one tensor writes no row that it reads."""
    same = dst.data_ptr() == src.data_ptr() and dst.stride() == src.stride()
    if not same or len(dst) < len(src) or dst_rows.is_cuda or src_rows.is_cuda:
        return False
    return set(np.intersect1d(dst_rows.numpy(), src_rows.numpy()).tolist()) <= {pad}


@repeatable()
def gather_rows(
    src: Tensor,
    rows: checks.Indices,
    *,
    pad: int | None = None,
    check: bool = True,
    config: checks.Config | None = None,
) -> Tensor:
    """`src[rows]`, bit for bit. Differentiable: repeated rows are summed in float32 or wider.

    Args:
        src: Any rank from 1, any dtype, any strides. Rows run along dimension 0.
        rows: A list, range, NumPy array, or int32 or int64 tensor on either device, of any shape.
        pad: An index that gives a row of zeros. Any other negative index is out of range.
        check: Raise IndexError for an index out of range, which costs one synchronisation if
            the indices are on the GPU. If False, such an index gives zeros.
        config: Any of `BLOCK_R` (rows per program), `BLOCK_C` (columns) and `num_warps`.
    """
    rows, pad = check_gather(src, rows), checks.padding(pad)
    return _gather(src, rows, pad, checks.index_mode(check), checks.config(config, _LIMITS))


@repeatable(writes="dst")
def copy_rows(
    dst: Tensor,
    dst_rows: checks.Indices,
    src: Tensor,
    src_rows: checks.Indices,
    *,
    pad: int | None = None,
    check: bool = True,
    config: checks.Config | None = None,
) -> Tensor:
    """`dst[dst_rows] = src[src_rows]`, bit for bit, as if every row were read first. Returns `dst`.

    The arguments are those of `gather_rows`. A pair in which either index is `pad` is skipped.
    With `check`, an index out of range (IndexError) or a repeated destination (ValueError) leaves
    `dst` untouched. Without, the first is skipped and the second gets a mixture of its sources.
    """
    targets, sources = check_copy(dst, dst_rows, src, src_rows)
    pad = checks.padding(pad)
    checks.no_gradient("copy_rows", "use dst.index_copy with labkit.gather_rows", dst=dst, src=src)
    sizes = checks.config(config, _LIMITS)
    _copy(dst, targets, src, sources, pad, checks.index_mode(check), sizes)
    return dst
