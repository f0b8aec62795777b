"""Reductions, scans and `tl.flip`, which the builder never sees, and how marks pass through."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import ReduceOps, ScanOps, TensorHandle, interpreter_builder

from labkit.sim.internals.interpreter.contract import Array, is_unknown, marks_of, put_marks
from labkit.sim.internals.interpreter.numerics import as_tuple, plain
from labkit.sim.internals.interpreter.taint import derive

_REDUCTIONS = {"sum": "sum", "max": "maximum", "min": "minimum"}  # by a part of Triton's name
# `tl.sort` makes many xors, which NumPy does quicker. Triton's maximum warns of a row of NaNs.
_UFUNCS: dict[str, np.ufunc] = {
    "_xor_combine": np.bitwise_xor,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}
# Triton's own call the combining function once for each lane, which takes far longer.
_REDUCE_BY_LANE, _SCAN_BY_LANE = ReduceOps.generic_reduce, ScanOps.generic_scan


def reduction(
    original: Any, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any
) -> Any:
    axis = plain(axis)
    run = partial(original, axis=axis, combine_fn=_rewritten(combine_fn), keep_dims=keep_dims)
    if ufunc := _UFUNCS.get(_name_in_triton(combine_fn)):
        run = partial(_by_numpy, ufunc, axis=axis, keep_dims=bool(keep_dims))
    _note_reduction(as_tuple(input)[0].handle.marks, axis, _name_in_triton(combine_fn))

    def back(layer: Array, shape: tuple[int, ...]) -> Array:
        kept = [1 if axis is None or i == axis % len(shape) else n for i, n in enumerate(shape)]
        return np.broadcast_to(layer.reshape(kept), shape)

    return _combine(run, input, combine_fn, lambda marks: marks.max(axis), back)


def _note_reduction(marks: Array | None, axis: int | None, name: str) -> None:
    """Say where marked lanes are mixed with sound ones, since the cure depends on the reduction."""
    for part, reduction in _REDUCTIONS.items():
        if marks is not None and part in name:
            mixed = marks * (marks == 0).any(axis, keepdims=True)
            interpreter_builder.machine.taints.reduced(mixed, reduction)


def scan(
    original: Any, input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any
) -> Any:
    def running(ufunc: np.ufunc, lanes: Array, backwards: bool) -> Array:
        turned = (plain(axis),) if backwards else ()
        return np.flip(ufunc.accumulate(np.flip(lanes, turned), plain(axis)), turned)

    run = partial(original, axis=axis, combine_fn=_rewritten(combine_fn), reverse=reverse)
    on = partial(running, np.maximum, backwards=reverse)
    return _combine(
        run, input, combine_fn, on, lambda lanes, _: running(np.add, lanes, not reverse)
    )


def reduce_by_halves(self: Any, blocks: Any) -> Any:
    """Combine neighbours a whole block at a time, in a tree as a GPU does."""
    axis, whole = self.axis or 0, self.axis is None
    arrays = [each.handle.data.ravel() if whole else each.handle.data for each in blocks]
    try:
        while (size := arrays[0].shape[axis]) > 1:
            left, right = ([a.take(range(i, size, 2), axis) for a in arrays] for i in (0, 1))
            arrays = _combined(self, blocks, left, right)
    except ValueError:  # the function branches on its operands
        return _REDUCE_BY_LANE(self, blocks)
    shape = blocks[0].handle.data.sum(self.axis, bool, keepdims=bool(self.keep_dims)).shape
    return [self.to_tensor(a.reshape(shape), b.dtype) for a, b in zip(arrays, blocks, strict=True)]


def scan_by_doubling(self: Any, blocks: Any) -> Any:
    """Combine every lane with the one that is 1, 2, 4 and so on before it, as a GPU does."""
    arrays = [each.handle.data for each in blocks]
    index, step = np.indices(arrays[0].shape, sparse=True)[self.axis], 1
    try:
        while step < index.size:
            joined = _combined(self, blocks, [np.roll(a, step, self.axis) for a in arrays], arrays)
            arrays, step = [*map(partial(np.where, index < step), arrays, joined)], 2 * step
    except ValueError:  # the function branches on its operands
        return _SCAN_BY_LANE(self, blocks)
    return [self.to_tensor(a, b.dtype) for a, b in zip(arrays, blocks, strict=True)]


def _combined(operation: Any, blocks: Any, left: list[Array], right: list[Array]) -> list[Array]:
    operands = map(operation.to_tensor, left + right, [each.dtype for each in blocks] * 2)
    values = map(plain, as_tuple(operation.combine_fn.fn(*operands)))
    return [np.full_like(like, value) for like, value in zip(left, values, strict=True)]


def flip(x: Any, dim: Any = None) -> Any:
    """Triton's own swaps lanes by sums of bits, which would mix all their marks."""
    axis = -1 if plain(dim) is None else plain(dim)
    flipped = TensorHandle(np.flip(x.handle.data, axis).copy(), x.handle.dtype)
    if interpreter_builder.machine.tape is not None:
        interpreter_builder.moved(flipped, x.handle, lambda lanes: np.flip(lanes, axis))
    return tl.tensor(put_marks(flipped, np.flip(marks_of(x.handle), axis)), x.type)


def _name_in_triton(combine_fn: Any) -> str:
    """In Triton's own combining functions every lane counts. A kernel's own gives ""."""
    return combine_fn.__name__ if combine_fn.fn.__module__ == tl.standard.__name__ else ""


def _rewritten(combine_fn: Any) -> Any:
    """Triton would call its bare Python, in which an `if` does not look at its condition."""
    return combine_fn if _name_in_triton(combine_fn) else SimpleNamespace(fn=combine_fn)


def _by_numpy(ufunc: np.ufunc, blocks: Any, axis: int | None, keep_dims: Any) -> tuple[Any]:
    data = ufunc.reduce(blocks[0].handle.data, axis, keepdims=keep_dims)
    return (ReduceOps(axis, None, keep_dims).to_tensor(data, blocks[0].dtype),)


def _combine(run: Callable[[Any], Any], input: Any, combine_fn: Any, on: Any, back: Any) -> Any:
    """`on` takes marks from the lanes to the result, and `back` takes a signal the other way."""
    machine, name = interpreter_builder.machine, _name_in_triton(combine_fn)
    machine.combined()
    results = run(blocks := as_tuple(input))
    made, given = ([each.handle for each in side] for side in (results, blocks))
    shape = made[0].data.shape
    for each in made if machine.tracks_taint else ():
        derive(each, given, lambda arrays: np.reshape(on(reduce(np.maximum, arrays)), shape))
    if not name and any(each.marks is not None for each in made):
        _clear_unaffected(results, run(tuple(map(_disturbed, blocks))))
    if machine.tape is not None:
        is_extreme = made[0].data.size < given[0].data.size and ("max" in name or "min" in name)
        how = "sum" if name == "_sum_combine" else "extreme" if is_extreme else "combine"
        interpreter_builder.combined(
            made, given, how, lambda lanes: back(lanes, given[0].data.shape)
        )
    return results if isinstance(input, tuple | tl.tuple) else results[0]


def _disturbed(block: Any) -> Any:
    """The block with other values in its marked lanes."""
    data = block.handle.data
    other = np.where(data == 0, 101, 0).astype(data.dtype)
    changed = np.where(marks_of(block.handle) > 0, other, data)
    return tl.tensor(TensorHandle(changed, block.handle.dtype), block.type)


def _clear_unaffected(results: Sequence[Any], disturbed: Sequence[Any]) -> None:
    """A kernel's own combining function may pass over some lanes, as by a flag or a weight."""
    for result, other in zip(results, disturbed, strict=True):
        affected = (result.handle.data != other.handle.data) | is_unknown(result.handle)
        put_marks(result.handle, marks_of(result.handle) * affected)
