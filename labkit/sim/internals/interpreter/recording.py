"""A builder that writes each operation on the machine's tape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial, partialmethod
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from labkit.sim.internals.interpreter.builder import Builder, flat_lanes, live_lanes
from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.internals.interpreter.numerics import Arithmetic
from labkit.sim.internals.interpreter.taint import LANE_BY_LANE, MOVES
from labkit.sim.internals.interpreter.tape import (
    COUNTS,
    WEIGHT,
    Node,
    Pull,
    Signal,
    gathered,
    only_seen,
    scaled,
)

_COMPUTING = (
    *LANE_BY_LANE,
    *("binary_op", "unary_op", "cast_impl", "create_rsqrt", "create_extern_elementwise"),
)
_DESCRIBING = (
    "create_make_range", "create_get_program_id", "create_get_num_programs", "create_advance",
    "create_make_block_ptr", "create_make_tensor_descriptor",
)  # fmt: skip
_THROUGH_A_DESCRIPTION = (
    "create_descriptor_load", "create_descriptor_store", "create_descriptor_reduce",
    "create_descriptor_gather", "create_descriptor_scatter", "create_tensor_pointer_load",
    "create_tensor_pointer_store",
)  # fmt: skip
_PLAIN = Arithmetic()


def _handles(args: Sequence[Any]) -> Iterator[Any]:
    for arg in args:
        if isinstance(arg, list | tuple):
            yield from _handles(arg)
        elif type(arg) is TensorHandle or hasattr(arg, "block_shape"):
            yield arg


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.data.shape) if type(value) is TensorHandle else (1,)


class RecordingBuilder(Builder):
    _description: Sequence[Any] = ()  # the descriptor or block pointer in use, and its offsets

    def record(
        self, result: Any, op: str, operands: Sequence[Any], pull: Pull | None = None
    ) -> Node:
        """Give `result` its node. With no `pull`, the operands only steer it."""
        shapes = [_shape(each) for each in operands]
        node = Node(
            op,
            self.machine.site(),
            result.data if type(result) is TensorHandle else np.zeros(1),
            [self._node_of(each) for each in operands],
            pull or (lambda signal: [only_seen(signal, shape) for shape in shapes]),
        )
        self.machine.tape.append(node)
        if result is not None:
            result.node = node
        return node

    def _node_of(self, value: Any) -> Node | None:
        """A block that is no constant and has no node comes from an operation that is not taped."""
        is_untaped = type(value) is TensorHandle and not hasattr(value, "node")
        if is_untaped and (value.data != value.data.flat[0]).any() and value.data.size > 1:
            self.record(value, "untraced", []).is_opaque = True
        return getattr(value, "node", None)

    def create_select(self, condition: Any, first: Any, second: Any) -> Any:
        result = Builder.ternary_op(self, condition, first, second, np.where)

        def pull(signal: Signal) -> list[Signal]:
            chosen = np.broadcast_to(condition.data, signal.shape[1:])
            return [only_seen(signal, _shape(condition)), signal * chosen, signal * ~chosen]

        self.record(result, "select", [condition, first, second], pull)
        return result

    def create_dot(self, a: Any, b: Any, acc: Any, *options: Any) -> Any:
        def pull(signal: Signal) -> list[Signal]:
            sides = [np.nan_to_num(each.data.astype(np.float64)) for each in (a, b)]
            left, right = (np.stack([s, s != 0, np.ones_like(s)]).swapaxes(-1, -2) for s in sides)
            to_a, to_b = signal @ right, left @ signal
            to_a[COUNTS] *= sides[0] != 0
            to_b[COUNTS] *= sides[1] != 0
            return [to_a, to_b, scaled(signal, 1, acc.data != 0)]

        self.record(result := super().create_dot(a, b, acc, *options), "dot", [a, b, acc], pull)
        return result

    def create_split(self, block: Any) -> Any:
        halves = super().create_split(block)
        for i, half in enumerate(halves):
            self.moved(half, block, lambda lanes, i=i: lanes[..., i])
        return halves

    def create_gather(self, source: Any, indices: Any, axis: int) -> Any:
        def pull(signal: Signal) -> list[Signal]:
            lanes = np.take_along_axis(_lanes(source), indices.data, axis)
            return [gathered(signal, lanes, _shape(source)), only_seen(signal, _shape(indices))]

        result = super().create_gather(source, indices, axis)
        self.record(result, "gather", [source, indices], pull)
        return result

    def moved(self, result: Any, source: Any, move: Callable[..., Array]) -> None:
        pull = lambda signal: [gathered(signal, move(_lanes(source)), _shape(source))]  # noqa: E731
        self.record(result, "move", [source], pull)

    def mixed(self, results: Sequence[Any], inputs: Sequence[Any], is_opaque: bool) -> None:
        """For inline PTX: each lane of each result comes somehow from that lane of each input."""
        for result in results:
            node = self.record(result, "ptx", inputs, lambda signal: [signal] * len(inputs))
            node.is_exact, node.is_opaque = False, is_opaque

    def combined(
        self, results: Sequence[Any], blocks: Sequence[Any], how: str, spread: Callable[..., Array]
    ) -> None:
        """For a reduction or a scan. `spread` takes a result's signal to the lanes that feed it."""

        def pull(signal: Signal, position: int) -> list[Signal]:
            wide, first = np.stack([spread(layer) for layer in signal]), blocks[0].data
            if how == "sum":
                return [scaled(wide, 1, first != 0)]
            if how != "extreme":
                return [wide] * len(blocks)
            is_best = spread(results[0].data) == first
            return [
                scaled(wide, is_best * (position == 0)),
                *(only_seen(wide, first.shape) for _ in blocks[1:]),
            ]

        for position, result in enumerate(results):
            node = self.record(result, how, blocks, partial(pull, position=position))
            node.is_exact = how in ("sum", "extreme")

    def load(self, pointers: Any, mask: Any, other: Any, order: Any) -> Any:
        result = super().load(pointers, mask, other, order)
        self._accessed(result, "load", pointers, mask, other)
        return result

    def store(self, pointers: Any, mask: Any, values: Any, order: Any) -> None:
        super().store(pointers, mask, values, order)
        self._accessed(None, "store", pointers, mask, values)

    def atomic(self, op: str, pointers: Any, mask: Any, values: Any, *how: Any) -> Any:
        found = super().atomic(op, pointers, mask, values, *how)
        self._accessed(None, "store", pointers, mask, values).is_exact = op == "add"
        self.record(found, "atomic", [pointers]).is_opaque = True
        return found

    def _accessed(self, result: Any, op: str, pointers: Any, mask: Any, values: Any) -> Node:
        """The operands are the address, the mask, and what is stored or else the `other`."""
        shape, live = _shape(pointers), live_lanes(mask, pointers)
        on = np.ones(shape, bool) if live is None else live.reshape(shape)
        if self._description:
            pointers = TensorHandle(pointers.data, pointers.dtype)
            self.record(pointers, "address", self._description)
            mask = None

        def pull(signal: Signal) -> list[Signal]:
            passed = signal * (on if op == "store" else ~on)
            return [only_seen(signal * on, shape), only_seen(signal, shape), passed]

        node = self.record(result, op, [pointers, mask, values], pull)
        node.accesses = self.machine.latest_accesses
        if result is None:
            node.data = flat_lanes(values, pointers).reshape(shape)
        return node

    # Each of these stands for all the operations in one of the lists, and is given its name.

    def _computing(self, name: str, *args: Any) -> Any:
        result, operands = getattr(Builder, name)(self, *args), [*_handles(args)]
        op = getattr(args[-1], "__name__", name.removeprefix("create_")).strip("_")

        def pull(signal: Signal) -> list[Signal]:
            if result.data.dtype == bool or not signal[WEIGHT].any():
                return [only_seen(signal, _shape(each)) for each in operands]
            return [
                scaled(signal, _slope(name, args, i), each.data != 0 if op == "add" else True)
                for i, each in enumerate(operands)
            ]

        self.record(result, op, operands, pull)
        return result

    def _moving(self, name: str, *args: Any) -> Any:
        """The lanes' numbers are moved just as the values are."""
        result, operands = getattr(Builder, name)(self, *args), [*_handles(args)]

        def pull(signal: Signal) -> Iterator[Signal]:
            for operand in operands:
                numbered = [
                    TensorHandle(_lanes(a) if a is operand else np.full(_shape(a), -1), tl.int64)
                    if type(a) is TensorHandle
                    else a
                    for a in args
                ]
                lanes = getattr(Arithmetic, name)(_PLAIN, *numbered).data
                yield gathered(signal, lanes, _shape(operand))

        self.record(result, "move", operands, lambda signal: [*pull(signal)])
        return result

    def _describing(self, name: str, *args: Any) -> Any:
        result = getattr(Builder, name)(self, *args)
        if self.machine.has_started:  # a descriptor among the arguments is made before that
            op = "index" if "range" in name or "program" in name else "address"
            self.record(result, op, [*_handles(args)])
        return result

    def _through_a_description(self, name: str, description: Any, *args: Any, **named: Any) -> Any:
        offsets = [each for each in args if isinstance(each, list)]
        self._description = [description, *_handles(offsets)]
        result = getattr(Builder, name)(self, description, *args, **named)
        self._description = []
        return result


def _lanes(value: Any) -> Array:
    return np.arange(value.data.size).reshape(value.data.shape)


def _slope(name: str, args: Sequence[Any], operand: int) -> Array | float:
    """The derivative of a lane-by-lane operation by one of its operands, from a small step."""

    def at(step: Array | float) -> Array:
        count = iter(range(len([*_handles(args)])))

        def widened(arg: Any) -> Any:
            if type(arg) is TensorHandle:
                data = arg.data.astype(np.float64) + (step if next(count) == operand else 0)
                return TensorHandle(data, tl.float64)
            if isinstance(arg, list):
                return [*map(widened, arg)]
            return tl.float64 if isinstance(arg, tl.dtype) else arg

        data: Array = getattr(Arithmetic, name)(_PLAIN, *map(widened, args)).data
        return data.astype(np.float64)

    values = [*_handles(args)][operand].data.astype(np.float64)
    step = 1e-6 * np.maximum(abs(np.nan_to_num(values, posinf=0, neginf=0)), 1e-2)
    with suppress(TypeError, ValueError, RuntimeError):  # it works on bits
        return np.asarray((at(step) - at(-step)) / (2 * step))
    return 1.0


for _names, _method in (
    (_COMPUTING, RecordingBuilder._computing),
    (MOVES, RecordingBuilder._moving),
    (_DESCRIBING, RecordingBuilder._describing),
    (_THROUGH_A_DESCRIPTION, RecordingBuilder._through_a_description),
):
    for _name in _names:
        setattr(RecordingBuilder, _name, partialmethod(_method, _name))
