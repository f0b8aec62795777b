"""Follows tainted lanes through a kernel's arithmetic, to see whether they reach a result.

Of two marks the greater, which is the graver, carries on.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from labkit.sim.internals.interpreter.builder import Builder, flat_lanes, live_lanes
from labkit.sim.internals.interpreter.contract import (
    TAINT_SHIFT,
    Array,
    Mask,
    Order,
    Taint,
    has_taint,
    marks_of,
    put_marks,
)
from labkit.sim.internals.interpreter.numerics import remainder
from labkit.sim.internals.patching import changed

# Takes one array for each operand. Gives, for each lane of the result, the greatest that feeds it.
Spread = Callable[[Sequence[Array]], Array]

_ONE_GRAVER = 1 << TAINT_SHIFT
_ON_BITS = np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift
LANE_BY_LANE = (
    "create_addptr", "create_bitcast", "create_erf", "create_fabs", "create_fma",
    "create_int_to_ptr", "create_ptr_to_int", "ternary_op",
)  # fmt: skip
MOVES = (
    "create_broadcast", "create_cat", "create_expand_dims", "create_join", "create_reshape",
    "create_splat", "create_trans", "create_unsplat",
)  # fmt: skip


def _lane_by_lane(arrays: Sequence[Array]) -> Array:
    return reduce(np.maximum, arrays)


def _is_float(value: Any) -> bool:
    return value.data.dtype.kind in "fV"  # bfloat16 is of kind V


def _wildness(value: Any) -> Array:
    """0 for a finite lane, 1 for an infinite one, and 2 for NaN."""
    if not _is_float(value):
        return np.zeros(value.data.shape, np.int32)
    return np.where(np.isnan(value.data), 2, np.isinf(value.data))


def derive(
    result: Any,
    operands: Sequence[Any],
    spread: Spread = _lane_by_lane,
    *,
    steep: bool = False,
    divides: bool = False,
) -> Any:
    """Give `result` its operands' marks, and a new one where it is the first to be inf or NaN.

    A `steep` operation, such as exp, is often left to run to infinity. One that `divides` turns
    an infinity into a finite number that is wrong.
    """
    if _is_float(result):
        finite = np.isfinite(result.data).all()
    else:
        finite, result.is_bits = True, any(operand.is_bits for operand in operands)
    if finite and all(operand.marks is None for operand in operands):
        return result
    marks, wild = spread([marks_of(operand) for operand in operands]), _wildness(result)
    if divides:
        marks = marks + _ONE_GRAVER * (has_taint(marks, Taint.OVERFLOW) & (wild == 0))
    marks = np.where(has_taint(marks, Taint.BY_ZERO, Taint.OVERFLOW) & (wild == 0), 0, marks)
    marks = marks + _ONE_GRAVER * has_taint(marks, Taint.UNWRITTEN)
    if not finite:
        given = spread([_surely(each, _wildness(each) == 2) for each in operands]) > 0  # NaN anyway
        marks = np.where(has_taint(marks, Taint.BY_ZERO, Taint.OVERFLOW) & given, 0, marks)
        before = spread([_wildness(operand) for operand in operands])
        if (new := (wild > before) & (marks == 0)).any():
            made = "NaN" if wild[new].max() == 2 else "inf"
            source = "infinities" if before[new].all() else "finite values"
            taint = Taint.POLE if steep else Taint.OVERFLOW
            what = f"{made} from {source}, in {result.data.dtype}"
            if divides and (spread([operands[-1].data == 0]) & new).any():
                taint, what = Taint.BY_ZERO, made
            marks = np.where(new, interpreter_builder.machine.taints.mark(taint, what), marks)
    return put_marks(result, marks)


def _follow_integers(result: Any, lhs: Any, rhs: Any, op: Any) -> None:
    """Mark a product that wraps. Hashes and packed bits wrap by design, as their use shows."""
    if op is np.multiply and result.data.dtype == np.int32:
        exact = np.multiply(lhs.data, rhs.data, dtype=np.int64)
        if not result.is_bits and (wrapped := exact != result.data).any():
            what = f"{exact[wrapped][0]:,} wraps to {result.data[wrapped][0]:,}"
            _add_marks(result, wrapped, Taint.WRAPPED, what)
    elif op in _ON_BITS or op is remainder:
        result.is_bits |= op is not remainder
        if result.marks is not None:
            _forget(result, has_taint(result.marks, Taint.WRAPPED, Taint.NARROWED))


def _add_marks(result: Any, lanes: Mask, taint: Taint, details: str) -> None:
    mark = interpreter_builder.machine.taints.mark(taint, details)
    put_marks(result, np.maximum(marks_of(result), lanes * mark))


def _forget(result: Any, lanes: Mask) -> None:
    put_marks(result, np.where(lanes, 0, marks_of(result)))


def _surely(value: Any, lanes: Mask) -> Mask:
    sure: Mask = lanes & (marks_of(value) == 0)
    return sure


class TaintingBuilder(Builder):
    def binary_op(self, lhs: Any, rhs: Any, op: Any) -> Any:
        divides = op is np.divide
        result = super().binary_op(lhs, rhs, op)
        derive(result, (lhs, rhs), steep=divides, divides=divides)
        if result.data.dtype.kind in "iu":
            _follow_integers(result, lhs, rhs, op)
        for side in (lhs, rhs) if result.marks is not None else ():
            # One side may settle the result, whatever the other holds.
            if op in (np.multiply, np.bitwise_and):
                _forget(result, _surely(side, side.data == 0) & (result.data == 0))
            elif op is np.bitwise_or:
                _forget(result, _surely(side, ~side.data == 0))
            elif op is np.add and _is_float(side):
                _forget(result, _surely(side, np.isinf(side.data)) & (result.data == side.data))
        return result

    def unary_op(self, arg: Any, op: Any) -> Any:
        return derive(super().unary_op(arg, op), (arg,), steep=True)

    def create_rsqrt(self, arg: Any) -> Any:
        return derive(super().create_rsqrt(arg), (arg,), steep=True, divides=True)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: list[Any], result_type: Any, pure: bool
    ) -> Any:
        result = super().create_extern_elementwise(library, path, symbol, args, result_type, pure)
        return derive(result, args, steep=True, divides="rsqrt" in symbol or "div" in symbol)

    def cast_impl(self, src: Any, dst_type: Any) -> Any:
        result = derive(super().cast_impl(src, dst_type), (src,), divides=dst_type.scalar.is_int())
        wide, narrow = src.data, result.data
        if narrow.itemsize < wide.itemsize and {wide.dtype.kind, narrow.dtype.kind} <= {*"iu"}:
            changed = (narrow != wide) & (narrow.view(f"i{narrow.itemsize}") != wide)
            if not src.is_bits and changed.any():
                what = f"{wide[changed][0]} into {narrow[changed][0]} by a cast to {narrow.dtype}"
                _add_marks(result, changed, Taint.NARROWED, what)
        return result

    def create_select(self, condition: Any, first: Any, second: Any) -> Any:
        result = Builder.ternary_op(self, condition, first, second, np.where)
        result.is_bits = first.is_bits or second.is_bits
        if condition.marks is first.marks is second.marks is None:
            return result
        chosen = np.where(condition.data, marks_of(first), marks_of(second))
        return put_marks(result, np.maximum(chosen, marks_of(condition)))

    def create_split(self, block: Any) -> Any:
        halves = super().create_split(block)
        return tuple(put_marks(half, marks_of(block)[..., i]) for i, half in enumerate(halves))

    def create_gather(self, source: Any, indices: Any, axis: int) -> Any:
        marks = np.maximum(
            np.take_along_axis(marks_of(source), indices.data, axis), marks_of(indices)
        )
        return put_marks(super().create_gather(source, indices, axis), marks)

    def create_histogram(self, values: Any, bins: int, mask: Any) -> Any:
        marks = marks_of(values) * (True if mask is None else mask.data)
        return put_marks(super().create_histogram(values, bins, mask), np.full(bins, marks.max()))

    def create_dot(self, a: Any, b: Any, acc: Any, *options: Any) -> Any:
        def spread(arrays: Sequence[Array]) -> Array:
            left, right, added = arrays
            from_rows = left.max(-1, keepdims=True) * _meet(left > 0, _matters(b))
            from_columns = right.max(-2, keepdims=True) * _meet(_matters(a), right > 0)
            spoilt = _wildness(result) > 0  # even zero times NaN is NaN
            anywhere = np.maximum(left.max(-1, keepdims=True), right.max(-2, keepdims=True))
            return _lane_by_lane([from_rows, from_columns, anywhere * spoilt, added])

        result = super().create_dot(a, b, acc, *options)
        return derive(result, (a, b, acc), spread)

    def load(self, pointers: Any, mask: Any, other: Any, order: Order | None) -> Any:
        on, taints = live_lanes(mask, pointers), self.machine.taints
        misled = self._check_address(pointers, mask, on, passing=True)
        result = super().load(pointers, mask, other, order)
        found = [marks.ravel() for marks in (misled, result.marks) if marks is not None]
        if on is not None and other is None:
            found.append(~on * np.int32(taints.mark(Taint.MASKED)))
        elif on is not None and other.marks is not None:
            found.append(~on * flat_lanes(other.marks, pointers))
        return (
            put_marks(result, _lane_by_lane(found).reshape(result.data.shape)) if found else result
        )

    def store(self, pointers: Any, mask: Any, values: Any, order: Order | None) -> None:
        self._check_write(pointers, mask, values)
        super().store(pointers, mask, values, order)

    def atomic(self, op: str, pointers: Any, mask: Any, values: Any, *how: Any) -> Any:
        self._check_write(pointers, mask, values)
        found = super().atomic(op, pointers, mask, values, *how)
        mark = self.machine.mark_if_unknown(pointers.data.view(np.int64))
        return put_marks(found, np.full(found.data.shape, mark)) if mark else found

    def _check_write(self, pointers: Any, mask: Any, values: Any) -> None:
        if pointers.marks is values.marks is getattr(mask, "marks", None) is None:
            return
        on = live_lanes(mask, pointers)
        self._check_address(pointers, mask, on, passing=False)
        marks = flat_lanes(marks_of(values), pointers)
        self.machine.taints.reach(marks if on is None else marks * on, "value")

    def _check_address(self, pointers: Any, mask: Any, on: Any, passing: bool) -> Array | None:
        """Gives the marks of false hints if `passing`: what such a load fetches may go unused."""
        in_mask = getattr(mask, "marks", None)
        if pointers.marks is None and in_mask is None:
            return None
        live = True if on is None else on
        marks = marks_of(pointers).ravel() * live
        if in_mask is not None:
            marks = np.maximum(marks, flat_lanes(in_mask, pointers))
        hinted = has_taint(marks, Taint.LOOSE_HINT, Taint.HINT)
        self.machine.taints.reach(marks * ~(hinted & (passing | ~np.asarray(live))), "address")
        passed: Array = marks * hinted * live
        return passed


def _matters(value: Any) -> Mask:
    """The lanes that could make a product anything but zero."""
    return ~_surely(value, value.data == 0)


def _meet(left: Mask, right: Mask) -> Mask:
    met: Mask = np.matmul(left.astype(np.float32), right.astype(np.float32)) > 0
    return met


def _computing(name: str) -> Callable[..., Any]:
    def operation(self: Any, *args: Any) -> Any:
        operands = [arg for arg in args if type(arg) is TensorHandle]
        return derive(getattr(Builder, name)(self, *args), operands)

    return operation


def _moving(name: str) -> Callable[..., Any]:
    """The marks are moved just as the values are."""

    def operation(self: Any, *args: Any) -> Any:
        move = partial(getattr(Builder, name), self)
        result = move(*args)
        result.is_bits = any(getattr(arg, "is_bits", False) for arg in args)
        if any(type(arg) is TensorHandle and arg.marks is not None for arg in args):
            marks = [
                TensorHandle(marks_of(a), tl.int32) if type(a) is TensorHandle else a for a in args
            ]
            result.marks = move(*marks).data
        return result

    return operation


for _name in (*LANE_BY_LANE, *MOVES):
    if not hasattr(Builder, _name):  # marks would be lost in whatever has taken its place
        raise changed(f"Triton's interpreter has no {_name}")
    setattr(TaintingBuilder, _name, _moving(_name) if _name in MOVES else _computing(_name))
