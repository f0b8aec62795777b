"""Add values into bins: with global atomics, into replicas of the bins, or in shared memory.

The bins in global memory are 64 bits wide where one of them may take any number of adds. Float32
bins in shared memory must not drift either. Few bins, with a copy for each thread of a warp, are
all emptied into global memory every so often. More would take too long, so they use `spills`.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

import labkit.language as ll
from labkit._runtime import alarms, checks, indices
from labkit._runtime.dispatch import operator
from labkit._runtime.launch import (
    Plan,
    cdiv,
    check_size,
    planned,
    power_of_two,
    processors,
    warps_for,
)
from labkit._runtime.rounding import LONGEST_CHAIN, atomic_add
from labkit.language import bins as shared
from labkit.ops.bincount import fixed_point, hot_bins, runs, spills
from labkit.ops.rows import gather_rows

METHODS = ("auto", "global", "replicated", "shared")
_MOST_WINDOWS = 16  # shared memory holds a window of the bins, and each window reads all the input
_WORTH_CACHING = 2**20  # values, from which looking for busy bins pays even with no replicas
_REGISTERS = 2**16  # of an SM
_REPLICA_CELLS = 2**21  # in all replicas together, which should stay in the L2 cache
_QUICK_CELLS = 2**14  # in replicas that take next to no time to sum


@triton.jit(do_not_specialize=["pad"])
def bincount_kernel(
    table_ptr: tl.tensor, index_ptr: tl.tensor, weights_ptr: tl.tensor,
    host_flag_ptr: tl.tensor, peaks_ptr: tl.tensor,
    n: tl.tensor, bins: tl.tensor, strides: tl.tuple, windows: tl.tensor, replicas: tl.tensor,
    digit: tl.tuple, pad: tl.tensor, STAGE: tl.constexpr,
    TRIPS: tl.constexpr, SPILLS: tl.constexpr,  # the two ways to keep float32 bins, if either
    BUSIEST: tl.constexpr,  # whether a bin that takes many of the values is summed in registers
    WINDOW: tl.constexpr, CACHED: tl.constexpr, COPIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    OP: tl.constexpr = "max" if STAGE == "peaks" else "add"
    program, programs = tl.program_id(0) // windows, tl.num_programs(0) // windows
    table_ptr += (program % replicas).to(tl.int64) * bins
    if WINDOW:  # this program keeps `WINDOW` bins in shared memory, from bin `first` on
        first = tl.program_id(0) % windows * WINDOW
        DTYPE: tl.constexpr = tl.int32 if weights_ptr is None else table_ptr.dtype.element_ty
        local = ll.shared_bins(WINDOW, tl.float32 if TRIPS or SPILLS else DTYPE, COPIES)
    if CACHED:  # or else it keeps those that look to be the busiest, and adds to the rest globally
        tags = hot_bins.choose(
            index_ptr, strides[0], program.to(tl.int64) * BLOCK, n, WINDOW, BLOCK
        )

    # How many neighbouring lanes a thread holds.
    SHARE: tl.constexpr = 2 if weights_ptr is None and index_ptr.dtype.element_ty == tl.int64 else 4
    lane = tl.arange(0, BLOCK)
    bad = lane < 0
    in_runs, busiest = runs.probe(index_ptr, strides[0], n)
    trips = 0
    for start in range(program.to(tl.int64) * BLOCK, n, programs.to(tl.int64) * BLOCK):
        left = tl.minimum(n - start, BLOCK).to(tl.int32)
        live = lane < left
        if left == BLOCK:  # with no mask, the loads stay wide whatever `n` is
            index, values = _load(index_ptr, weights_ptr, start + lane, strides, None)
        else:
            index, values = _load(index_ptr, weights_ptr, start + lane, strides, live)
        if pad is not None:
            live &= index.to(tl.int64) != pad
        inside = (index >= 0) & (index < bins)
        bad |= live & ~inside
        live &= inside
        if STAGE == "peaks":  # the two stages of a deterministic sum
            values = fixed_point.peak(values)
        elif STAGE == "digits":
            values = fixed_point.digit(values, tl.load(peaks_ptr + index, live), *digit)
        if in_runs:
            values, live = runs.merge(
                index.to(tl.int32) if WINDOW else index, values, live, OP, SHARE
            )
        elif BUSIEST and busiest >= 0:
            in_bin = live & (index.to(tl.int32) == busiest)
            values, live = runs.merge_bin(in_bin, values, live, 32 * SHARE)
        if CACHED:
            slot = tl.where(live, index.to(tl.int32), 0) & WINDOW - 1
            here = live & (hot_bins.bin_at(tags, slot) == index)
            if SPILLS:
                spilt, full = spills.add(local, slot, values, here)
                values, here = tl.where(here, spilt, values), here & ~full
            else:
                shared.update(local, OP, slot, values, here)
            _add_in_place(table_ptr, index, values, live & ~here, SHARE)
        elif WINDOW:
            live &= (index >= first) & (index < first + WINDOW)
            if SPILLS:
                spilt, full = spills.add(local, index - first, values, live)
                _add_in_place(table_ptr, index, spilt, full, SHARE)
            else:
                shared.update(local, OP, index - first, values, live)
        else:
            _update(table_ptr + index, OP, values, live)
        if TRIPS and table_ptr.dtype.element_ty == tl.float64:  # see `_float_for`
            trips += 1
            if trips % TRIPS == 0:
                # With one `turn`, the compiler would keep every copy's address in a register.
                _flush(table_ptr, local, bins, trips // TRIPS, OP, BLOCK)
                local.clear()

    if CACHED:
        for piece in range(0, WINDOW, 512):
            b = piece + tl.arange(0, 512)
            totals = shared.combine(local, OP, b)  # a slot that no bin took holds 0
            _update(table_ptr + hot_bins.bin_at(tags, b), OP, totals, totals != 0)
    elif WINDOW:
        _flush(table_ptr + first, local, bins - first, 0, OP, BLOCK)
    if host_flag_ptr is not None:
        tl.store(host_flag_ptr, 1, mask=tl.max(bad.to(tl.int32)) > 0)


@triton.jit
def _load(
    index_ptr: tl.tensor, weights_ptr: tl.tensor, i: tl.tensor, strides: tl.tuple, mask: tl.tensor
) -> tl.tuple:
    index = tl.load(index_ptr + i * strides[0], mask)
    if weights_ptr is None:
        return index, tl.full(i.shape, 1, tl.int32)
    else:
        values = tl.load(weights_ptr + i * strides[1], mask)
        return index, values if values.dtype == tl.float64 else values.to(tl.float32)


@triton.jit
def _update(ptrs: tl.tensor, OP: tl.constexpr, values: tl.tensor, mask: tl.tensor) -> None:
    if OP == "add":
        tl.atomic_add(ptrs, values.to(ptrs.dtype.element_ty), mask, sem="relaxed")
    else:
        tl.atomic_max(ptrs, values, mask, sem="relaxed")


@triton.jit
def _flush(
    table_ptr: tl.tensor, local: shared.SharedBins, bins: tl.tensor, turn: tl.tensor,
    OP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add the shared bins to the global ones. `turn` changes only which thread takes which."""
    PIECE: tl.constexpr = local.count if local.count < BLOCK else BLOCK
    for piece in range(0, local.count, PIECE):
        b = piece + (tl.arange(0, PIECE) ^ (turn & (PIECE - 1)))
        if table_ptr.dtype.element_ty == tl.float32:
            atomic_add(table_ptr, b, shared.combine(local, OP, b), b < bins)
        else:
            _update(table_ptr + b, OP, shared.combine(local, OP, b), b < bins)


@triton.jit
def _add_in_place(
    table_ptr: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor, SHARE: tl.constexpr
) -> None:
    """Add one of a thread's lanes at a time. All at once, they would first change threads."""
    SHAPE: tl.constexpr = (index.numel // SHARE, SHARE)
    index, values = ll.columns(index.reshape(SHAPE)), ll.columns(values.reshape(SHAPE))
    mask = ll.columns(mask.reshape(SHAPE))
    for j in tl.static_range(SHARE):
        _update(table_ptr + index[j], "add", values[j], mask[j])


class Config(NamedTuple):
    BLOCK: int | None = None
    PROGRAMS: int | None = None
    COPIES: int | None = None
    num_warps: int | None = None


_LIMITS = Config(BLOCK=8192, PROGRAMS=2**16, COPIES=1024, num_warps=32)


def _choose(n: int, bins: int, itemsize: int, method: str) -> str:
    """What "auto" stands for. Private bins must be cleared and summed, so they need enough work."""
    windows = cdiv(bins * itemsize, shared.BUDGET)
    if method == "shared" and windows > _MOST_WINDOWS:
        raise ValueError(
            f"method='shared' takes at most {_MOST_WINDOWS * shared.BUDGET // itemsize:,} bins of "
            f"{itemsize} bytes, and bins={bins:,}; use method='auto'"
        )
    if method != "auto" and bins:
        return method
    if not 0 < 32 * bins <= n or 2 * bins > _REPLICA_CELLS:
        return "global"
    # More windows would pay on uniform indices, but skew slows floats down badly in shared memory.
    return "shared" if windows <= 2 else "replicated"


@planned
def _plan(
    index: Tensor,
    weights: Tensor | None,
    bins: int,
    method: str,
    pad: int | None,
    config: Config,
    stage: str = "sums",
    digit: tuple[int, ...] = (),
) -> Plan:
    n, sms = len(index), processors(index.device)
    wide = stage != "sums" or checks.sum_dtype(weights) == torch.float64
    itemsize = 8 if wide else 4  # of a shared bin
    block, copies = config.BLOCK, config.COPIES
    is_free = method == "auto"  # a method that is asked for by name gets no help with skew
    automatic = is_free and config == Config()
    method = _choose(n, bins, itemsize, method)
    cached = automatic and not wide and bins > 0 and method != "shared"
    cached &= method == "replicated" or n >= _WORTH_CACHING
    window, windows, replicas, per_sm = 0, 1, 1, 32
    if method == "shared":
        window = min(power_of_two(bins), shared.BUDGET // itemsize)
        windows = cdiv(bins, window)
        copies = min(copies or 32, 32, shared.BUDGET // (window * itemsize))
        # Few bins: small programs, so that few warps compete. Many: few programs to flush them.
        usual, per_sm = (1024, 8) if window <= 128 else (2048, 4) if window <= 1024 else (4096, 2)
        block = block or min(max(power_of_two(n), 128), usual)
        # Shared memory is taken from the L1 cache, which the loads in flight need half of.
        per_sm = min(per_sm, 4 * shared.BUDGET // (window * copies * itemsize))
    elif cached:
        # The warps of a program retry each other's float adds, so floats take smaller programs.
        window, per_sm, block = (4096, 3, 2048) if weights is None else (4096, 4, 1024)
    block = block or min(max(power_of_two(n), 128), 1024)
    warps = config.num_warps or warps_for(block, 128)
    trips = 0
    if narrow := weights is not None and window > 0 and not wide:
        block = max(block, 128 * warps)  # each thread then has lanes of its own, as many as any
        if method == "shared" and copies == 32:
            trips = 2 * LONGEST_CHAIN * copies // block
    programs = min(config.PROGRAMS or max(per_sm * sms // windows, 1), cdiv(n, block))
    programs = max(programs, cdiv(n, 2**30))  # a program counts in 32 bits
    if method == "replicated":
        replicas = min(copies or min(256, n // (4 * bins), _REPLICA_CELLS // bins), programs) or 1
    elif narrow and n >= _WORTH_CACHING:  # what leaves shared memory would queue for a busy bin
        replicas = min(16, _QUICK_CELLS // bins, programs) or 1
    # Programs that keep bins must all fit at once, or a second wave would follow the first.
    registers = _REGISTERS // (32 * warps * per_sm) // 8 * 8
    tuned = window and not wide and config == Config() and programs * windows > sms
    return Plan(
        bincount_kernel,
        programs * windows,
        n=n,
        bins=bins,
        strides=(index.stride(0), 0 if weights is None else weights.stride(0)),
        windows=windows,
        replicas=replicas,
        digit=digit,
        pad=pad,
        STAGE=stage,
        TRIPS=trips,
        SPILLS=narrow and not trips,
        BUSIEST=is_free and narrow and not trips,  # a float add that meets another must try again
        WINDOW=window,
        CACHED=cached,
        COPIES=copies if method == "shared" else 1,
        BLOCK=block,
        num_warps=warps,
        maxnreg=min(registers, 128) if tuned else None,
    )


def _float_for(plan: Plan) -> torch.dtype:
    """The type of the global bins. Float32 spares a launch, where few enough adds reach them.

    That is so if the programs are few enough, and each has too few trips to flush on the way.
    """
    n, trips, block, replicas = (plan.arguments[k] for k in ("n", "TRIPS", "BLOCK", "replicas"))
    is_short = 0 < n <= plan.programs * trips * block and plan.programs <= LONGEST_CHAIN * replicas
    return torch.float32 if is_short else torch.float64


def check_arguments(
    index: checks.Indices, weights: Tensor | None, bins: int, method: str
) -> tuple[Tensor, int]:
    flat = checks.indices("index", index)
    if flat.ndim != 1:
        raise ValueError(
            f"index has shape {tuple(flat.shape)}; it must be 1-D, as .flatten() gives"
        )
    if weights is not None:
        checks.floats("weights", weights)
        if weights.shape != flat.shape:
            raise ValueError(
                f"weights has shape {tuple(weights.shape)} and index {tuple(flat.shape)}; "
                "each index needs one weight"
            )
    if type(bins) is bool or not isinstance(bins, int | np.integer):
        raise TypeError(f"bins={bins!r} must be an integer")
    if bins < 0:
        raise ValueError(f"bins={bins} must be at least 0")
    if method not in METHODS:
        raise ValueError(f"method={method!r} must be one of {METHODS}")
    return flat, int(bins) if isinstance(bins, np.integer) else bins


def check_index(index: Tensor, bins: int, pad: int | None) -> None:
    indices.in_range("index", index.cpu().long(), bins, pad, f"bins={bins}", "values")


def _empty_bins(index: Tensor, weights: Tensor | None, bins: int, *_: Any) -> Any:
    like = index if weights is None else weights
    return like.new_empty(bins, dtype=checks.sum_dtype(weights))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    index, weights, ctx.bins, _, _, ctx.pad, *_ = inputs
    ctx.dtype = weights.dtype
    ctx.save_for_backward(index)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    taken = gather_rows(
        grad.to(ctx.dtype).resolve_neg(), *ctx.saved_tensors, pad=ctx.pad, check=False
    )
    return None, taken, *[None] * 6


@operator("bincount", fake=_empty_bins, gradient=(_remember, _backward), tables=["result"])
def _bincount(
    index: Tensor,
    weights: Tensor | None,
    bins: int,
    method: str,
    deterministic: bool,
    pad: int | None,
    check: str,
    config: Config,
) -> Tensor:
    device, dtype = (index if weights is None else weights).device, checks.sum_dtype(weights)
    flat = indices.flat_on(device, index)
    plan_for = partial(_plan, flat, weights, bins, method, pad, config)
    on_host, on_gpu = partial(check_index, index, bins, pad), index.is_cuda and flat.is_cuda
    problem = "an index of bincount is out of range"
    alarm, finish = alarms.start(check, flat, on_gpu, on_host, problem)
    host_flag = alarm.host_flag if alarm else None

    def run(plan: Plan, dtype: torch.dtype, peaks: Tensor | None = None) -> Tensor:
        replicas = plan.arguments["replicas"]
        table = flat.new_zeros((replicas, bins) if replicas > 1 else bins, dtype=dtype)
        plan(table, flat, weights, host_flag, peaks)
        if alarm:
            alarm.mark_end_of_checks()
        if replicas == 1:
            return table
        return table.amax(0) if plan.arguments["STAGE"] == "peaks" else table.sum(0)

    if weights is not None and (deterministic or torch.are_deterministic_algorithms_enabled()):
        bits, digits = fixed_point.digits(len(flat), dtype)
        first, later = plan_for("peaks"), [plan_for("digits", (i, bits)) for i in range(digits)]
        blank = flat.new_empty(bins, dtype=torch.int32)  # stands for the tables of all the passes
        check_size([(plan, (blank, flat, weights, host_flag, blank)) for plan in (first, *later)])
        peaks = run(first, torch.int32)
        sums = [run(plan, torch.int64, peaks) for plan in later]
        out = fixed_point.to_float(sums, peaks, bits)
    else:
        plan = plan_for()
        out = run(plan, torch.int64 if weights is None else _float_for(plan))
    out = out.to(dtype)
    finish()
    return out


def bincount(
    index: checks.Indices,
    weights: Tensor | None = None,
    *,
    bins: int,
    method: str = "auto",
    deterministic: bool = False,
    pad: int | None = None,
    check: bool = True,
    config: checks.Config | None = None,
) -> Tensor:
    """`out[index[i]] += weights[i]`, or `+= 1`, from zeros. Differentiable in `weights`.

    Args:
        index: 1-D: a list, range, NumPy array, or int32 or int64 tensor on either device.
        weights: Floats, one for each index.
        bins: The length of the result.
        method: `"global"` atomics, `"replicated"` global bins, `"shared"` bins, or `"auto"`.
        deterministic: Give the same bits on every run, whatever the order of the values.
            `torch.use_deterministic_algorithms(True)` does too.
        pad: An index to skip. Any other negative index is out of range.
        check: Raise IndexError for an index out of range, which costs one synchronisation if
            the indices are on the GPU. If False, such an index is skipped.
        config: Any of `BLOCK` (values per loop trip), `PROGRAMS`, `num_warps`, and `COPIES`: the
            most replicas, or copies of each shared bin.

    Returns:
        int64 counts, or sums in float32 (float64 for float64 weights), where `weights` is.
    """
    index, bins = check_arguments(index, weights, bins, method)
    pad, sizes = checks.padding(pad), checks.config(config, _LIMITS, counts=["PROGRAMS"])
    mode = checks.index_mode(check)
    return _bincount(index, weights, bins, method, bool(deterministic), pad, mode, sizes)
