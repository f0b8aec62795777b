"""Sum the diagonals of matrices: the gradient of a relative-position bias.

A tile that moves down and right by its own height keeps every lane on one diagonal. So a program
sums many tiles in registers, with aligned loads, and needs atomics only once, at its end.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit._runtime import checks, layout, zeroing
from labkit._runtime.dispatch import operator
from labkit._runtime.launch import Plan, cdiv, planned, power_of_two, warps_for
from labkit._runtime.rounding import accumulator, atomic_add
from labkit.language._spin import wait_for_earlier_launch

_LARGEST_TILE = 2**15  # bytes of sums, which pass through shared memory
_LARGE = 2**25  # elements, above which wide tiles pay
_THIN = 64  # rows
_LONG = 2**18  # columns of all heads
_PER_WARP = 512  # elements of a tile, until it has four warps
_ENOUGH_WARPS = 4096  # to fill a GPU
_MOST_SHARES = 4096  # programs that add to one sum, by atomics that take turns
_FEW_SHARES = 32  # up to which those sums can be float32
_SCRATCH_CELLS = 2**21
_DEEP = 32  # bytes of a batch for each element of its sum, from which that sum is cheap to store
_FOLDERS = 2048  # programs that keep memory busy. More would only write more partial sums
_FEWEST_FOLDED = 32  # items of a batch for each program of `fold_kernel`


@triton.jit
def diagonals_kernel(
    out_ptr: tl.tensor, grad_ptr: tl.tensor, Z: tl.tensor, M: tl.tensor, N: tl.tensor,
    strides: tl.tuple, out_strides: tl.tuple,  # (z, h, m, n), and (share, h)
    bands: tl.tensor, shares: tl.tensor, walks: tl.tensor, walk: tl.tensor, depth: tl.tensor,
    TOTAL: tl.constexpr, TURNED: tl.constexpr, VECTOR: tl.constexpr, STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_earlier_launch()
    # These are multiples of VECTOR. Rounding them shows the compiler that loads can be wide.
    N, stride_z = N // VECTOR * VECTOR, strides[0] // VECTOR * VECTOR
    stride_h, stride_m = strides[1] // VECTOR * VECTOR, strides[2] // VECTOR * VECTOR

    # A band is BLOCK_N neighbouring diagonals. A share of it is `walk` steps in `depth` matrices.
    pid = tl.program_id(0)
    band, share, h = pid % bands, pid // bands % shares, pid // bands // shares
    steps = (M - 1) // BLOCK_M + 1
    left = band.to(tl.int64) * (BLOCK_N // BLOCK_M) - (steps - 1)  # its column at step 0, in steps
    low = tl.maximum(1 - left - BLOCK_N // BLOCK_M, 0)  # the steps at which it is in the matrix
    high = tl.minimum((N - 1) // BLOCK_M + 1 - left, steps)
    # Neighbouring programs take the same rows, so that together they read long runs of memory.
    skipped = (low // walk).to(tl.int32)
    first = (skipped + (share + walks - skipped % walks) % walks).to(tl.int64) * walk
    low, high = tl.maximum(low, first), tl.minimum(high, first + walk)
    if low >= high:
        return

    r, c = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    z = (share // walks).to(tl.int64) * depth
    grad_ptr += z * stride_z + h.to(tl.int64) * stride_h
    total = tl.zeros([BLOCK_M, BLOCK_N], TOTAL)
    for step in range(low, high):
        m, n = step * BLOCK_M + r, (left + step) * BLOCK_M + c
        ptrs, inside = grad_ptr + m * stride_m + n * strides[3], (m < M) & (n >= 0) & (n < N)
        for _ in tl.range(tl.minimum(Z - z, depth).to(tl.int32), num_stages=STAGES):
            total += tl.load(ptrs, mask=inside, other=0).to(total.dtype)
            ptrs += stride_z

    # Rotate row r left by r, so that a column holds one diagonal, or two where it wraps round.
    total = total.to(tl.float64 if grad_ptr.dtype.element_ty == tl.float64 else tl.float32)
    lined_up = tl.gather(total, (c + r) % BLOCK_N, axis=1)
    out_ptr += share.to(tl.int64) * out_strides[0] + h.to(tl.int64) * out_strides[1]
    column = tl.arange(0, BLOCK_N)
    for wraps in tl.static_range(2):
        sums = tl.sum(tl.where((c + r) // BLOCK_N == wraps, lined_up, 0), axis=0)
        d = left * BLOCK_M + column - wraps * BLOCK_N + (M - 1)
        exists = (d >= 0) & (d - M < N - 1) & (column > wraps * (BLOCK_N - BLOCK_M + 1) - 1)
        atomic_add(out_ptr, M - d + (N - 2) if TURNED else d, sums, exists)


@triton.jit(do_not_specialize=["words", "programs"])
def fold_kernel(
    out_ptr: tl.tensor, grad_ptr: tl.tensor, zeros_ptr: tl.tensor, words: tl.tensor,
    programs: tl.tensor, Z: tl.tensor, vectors: tl.tensor, stride: tl.tensor, depth: tl.tensor,
    TOTAL: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sum each `depth` of a batch's items. Seen as flat rows, they have no odd edges to mask."""
    wait_for_earlier_launch()
    if tl.program_id(0) >= programs:  # the rest clear what the next launch adds to
        zeroing.fill(zeros_ptr, words, tl.program_id(0) - programs)
        return
    share, first = layout.corner(vectors, 1, BLOCK // VECTOR)
    c, in_row = layout.tile_columns(first, vectors, VECTOR, BLOCK)
    total = tl.zeros([1, BLOCK], TOTAL)
    for z in tl.range(share * depth, tl.minimum(share * depth + depth, Z), loop_unroll_factor=8):
        total += tl.load(grad_ptr + z * stride * VECTOR + c, mask=in_row).to(total.dtype)
    tl.store(out_ptr + share * vectors * VECTOR + c, total, mask=in_row)


class Config(NamedTuple):
    BLOCK_M: int | None = None
    BLOCK_N: int | None = None
    TILES: int | None = None  # per program
    num_warps: int | None = None


_LIMITS = Config(BLOCK_M=64, BLOCK_N=4096, TILES=2**20, num_warps=32)


def _is_thin(rows: int, columns: int, given: Config) -> bool:
    """Whether to lay tiles along a matrix of a few long rows. Square ones would hang over it."""
    return rows <= _THIN and columns >= 4 * rows and not (given.BLOCK_M or given.BLOCK_N)


def _choose(
    batch: int, heads: int, rows: int, columns: int, itemsize: int, strided: bool, given: Config
) -> tuple[int, int, int]:
    """Fill the gaps in (BLOCK_M, BLOCK_N, num_warps), by rules drawn from sweeps."""
    block_m, block_n = given.BLOCK_M, given.BLOCK_N
    if _is_thin(rows, columns, given):
        if strided:  # memory runs down its few rows, so a tile takes them all, or 32
            block_m = min(power_of_two(rows), 32)
        else:  # flat tiles load best, but make fewer programs. A single row needs no rotating
            block_m = 1 if rows <= 5 else 4 if heads * columns >= _LONG else 8 if rows <= 8 else 16
        warps = 2 if block_m == 32 else 1
        return block_m, min(512 * warps // block_m, 256), given.num_warps or warps
    large = columns >= 128 and batch * heads * rows * columns > _LARGE
    if large and columns % 2 and batch > 1 and given == Config():
        return 8, 128, 2  # odd rows start within sectors, which a flat tile wastes least of
    # In a tall, narrow matrix every diagonal is short, and large tiles mostly hang over its sides.
    side = 16 if 4 * columns <= rows and columns < 128 else 32
    block_m = block_m or min(side, power_of_two(rows), block_n or side, 4096 // (block_n or 1))
    wide = block_m < side or (large and batch >= 8)
    widest = 1024 if block_m == 1 else 128 if wide else 64 if large else side
    block_n = block_n or max(min(power_of_two(columns), widest), block_m)
    if block_m > block_n or block_m * block_n * itemsize > _LARGEST_TILE:
        raise ValueError(
            f"config asks for tiles of {block_m} × {block_n}; BLOCK_M must be at most BLOCK_N, "
            f"and a tile can have at most {_LARGEST_TILE // itemsize:,} elements"
        )
    return block_m, block_n, given.num_warps or min(warps_for(block_m * block_n, _PER_WARP), 4)


@planned
def _plan(grad: Tensor, deterministic: bool, config: Config) -> tuple[Plan, int]:
    """A launch, and how many rows of partial sums it needs."""
    full = grad[None, None] if grad.ndim == 2 else grad[:, None] if grad.ndim == 3 else grad
    shape, strides, itemsize = full.shape, full.stride(), checks.sum_dtype(grad).itemsize
    batch, heads, rows, columns = shape
    length = rows + columns - 1
    turned = layout.by_columns(shape[2:], strides[2:]) and not _is_thin(rows, columns, config)
    if turned := turned or _is_thin(columns, rows, config):  # that only reverses the result
        rows, columns, strides = columns, rows, (*strides[:2], strides[3], strides[2])
    block_m, block_n, warps = _choose(batch, heads, rows, columns, itemsize, strides[3] > 1, config)
    steps = cdiv(rows, block_m)
    bands = cdiv(columns + (steps - 1) * block_m, block_n)
    longest = min(steps, cdiv(columns + block_n, block_m))  # the most steps of a band
    total = batch * heads * steps * (cdiv(columns, block_n) + (steps > 1))
    # With a row for each share, a cell gets two adds at most, and a + b is b + a.
    most = min(max(_SCRATCH_CELLS // (heads * length), 2), _MOST_SHARES)
    fills = total * warps / _ENOUGH_WARPS
    tiles = config.TILES or (8 if fills > 4 else 2 if fills > 1 else 1)
    least_walk = steps if _is_thin(rows, columns, config) and not config.TILES else 1
    tiles *= least_walk  # a thin matrix's diagonals are short, so a program takes them whole
    while True:
        depth = min(tiles // least_walk, batch)
        walk = min(tiles // depth, steps)
        walks = min(cdiv(longest - 1, walk) + 1, cdiv(steps, walk))
        if (shares := cdiv(batch, depth) * walks) <= (most if deterministic else _MOST_SHARES):
            break
        tiles *= 2
    vector = layout.widest_vector(grad.itemsize, columns, *strides[:3]) if strides[3] == 1 else 1
    # Left to itself, the compiler waits for each load of a tile that is not float32 in turn.
    staged = vector * grad.itemsize == 16 and depth > 1 and grad.itemsize != 4
    small = block_m * block_n <= _PER_WARP * warps
    plan = Plan(
        diagonals_kernel,
        heads * shares * bands,
        Z=batch,
        M=rows,
        N=columns,
        strides=strides,
        out_strides=(heads * length if deterministic else 0, length),
        bands=bands,
        shares=shares,
        walks=walks,
        walk=walk,
        depth=depth,
        TOTAL=(total_dtype := accumulator(grad, depth * walk)),
        TURNED=turned,
        VECTOR=vector,
        STAGES=3 if staged else None,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=warps,
        launch_pdl=True,
        # Unless it is given a limit, the compiler may spill to fit such a tile in 32 registers.
        maxnreg=64 if vector == 8 and small and total_dtype == tl.float32 else None,
    )
    return plan, shares if deterministic else 1


@planned
def _is_worth_folding(grad: Tensor) -> bool:
    """Tiles load short or odd rows badly, so a deep batch of them is first made a shallow one."""
    deep, row = len(grad) * grad.itemsize, grad.shape[-1] * grad.itemsize  # in bytes
    if grad.ndim == 2 or deep < _DEEP or row % 4096 == 0 or (row % 16 == 0 and deep <= 2 * _DEEP):
        return False
    return grad[0].is_contiguous() or grad[0].mT.is_contiguous()


@planned
def _fold_plan(grad: Tensor, words: int) -> Plan:
    size = grad[0].numel()
    vector = layout.widest_vector(grad.itemsize, size, grad.stride(0))
    warps = 1 if vector > 1 else 2  # a longer run wastes less of the sectors at its ends
    block = 32 * warps * max(16 // grad.itemsize, 4)
    shares = max(_FOLDERS // cdiv(size, block), 1)
    depth = max(cdiv(len(grad), 8 * shares) * 8, _FEWEST_FOLDED)  # the loop is unrolled 8 times
    programs = cdiv(len(grad), depth) * cdiv(size, block)
    return Plan(
        fold_kernel,
        programs + zeroing.pieces(words),
        words=words,
        programs=programs,
        Z=len(grad),
        vectors=size // vector,
        stride=grad.stride(0) // vector,
        depth=depth,
        TOTAL=accumulator(grad, depth),
        VECTOR=vector,
        BLOCK=block,
        num_warps=warps,
        launch_pdl=True,
    )


def check_arguments(grad: Tensor) -> None:
    checks.floats("grad", grad)
    if grad.ndim not in (2, 3, 4):
        raise ValueError(
            f"grad has shape {tuple(grad.shape)}; it must be (M, N), (Z, M, N) or (Z, H, M, N)"
        )


def result_shape(grad: Tensor) -> tuple[int, ...]:
    return (*grad.shape[1:-2], max(grad.shape[-2] + grad.shape[-1] - 1, 0))


def _empty_sums(grad: Tensor, *_: object) -> Tensor:
    return grad.new_empty(result_shape(grad), dtype=checks.sum_dtype(grad))


@operator("diagonal_sums", fake=_empty_sums)
def _diagonal_sums(grad: Tensor, deterministic: bool, config: Config) -> Tensor:
    shape, dtype = result_shape(grad), checks.sum_dtype(grad)
    if not grad.numel():
        return grad.new_zeros(shape, dtype=dtype)
    deterministic |= torch.are_deterministic_algorithms_enabled()
    folds: list[tuple[Tensor, Tensor]] = []
    while config == Config() and _is_worth_folding(grad):
        shares = cdiv(len(grad), _fold_plan(grad, 0).arguments["depth"])
        strides = grad[0].numel(), *grad.stride()[1:]
        folded = grad.new_empty_strided((shares, *grad.shape[1:]), strides, dtype=dtype)
        folds.append((folded, grad))
        grad = folded
        if _plan(grad, deterministic, config)[0].arguments["shares"] <= _FEW_SHARES:
            break
    plan, rows = _plan(grad, deterministic, config)
    total = dtype if plan.arguments["shares"] <= _FEW_SHARES else torch.float64
    make = grad.new_empty if folds else grad.new_zeros  # a fold fills it with zeros on the side
    out = make((rows, *shape) if rows > 1 else shape, dtype=total)
    for folded, batch in folds:
        zeros = zeroing.words(out)
        _fold_plan(batch, len(zeros))(folded, batch, zeros)
    plan(out, grad)
    return (out.sum(0) if rows > 1 else out).to(dtype)


def diagonal_sums(
    grad: Tensor, *, deterministic: bool = False, config: checks.Config | None = None
) -> Tensor:
    """`out[n - m + M - 1] += grad[..., m, n]`: the gradient of a relative-position bias.

    Args:
        grad: `(M, N)` or `(Z, M, N)`, which give `(M + N - 1,)`; or `(Z, H, M, N)`, which gives
            `(H, M + N - 1)`. Any strides.
        deterministic: Give the same bits on every run, as
            `torch.use_deterministic_algorithms(True)` does too.
        config: Any of `BLOCK_M` and `BLOCK_N` (a tile's rows and columns), `TILES` (per program)
            and `num_warps`.

    Returns:
        The sums in float32, or float64 if `grad` is.
    """
    check_arguments(grad)
    checks.no_gradient("diagonal_sums", "use labkit.reference.diagonal_sums", grad=grad)
    sizes = checks.config(config, _LIMITS, counts=["TILES"])
    return _diagonal_sums(grad, bool(deterministic), sizes)
