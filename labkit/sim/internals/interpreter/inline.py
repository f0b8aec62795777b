"""`tl.inline_asm_elementwise`: deals the elements out to threads, and collects their results."""

import math
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

from labkit.sim.cards import WARP
from labkit.sim.internals.interpreter.contract import (
    Array,
    Ints,
    Taint,
    Unsupported,
    has_taint,
    put_marks,
)
from labkit.sim.internals.interpreter.functions import in_library
from labkit.sim.internals.interpreter.numerics import numpy_dtype, plain
from labkit.sim.internals.interpreter.taint import derive
from labkit.sim.internals.ir.lowering import Layout
from labkit.sim.ptx import memory
from labkit.sim.ptx.constraints import Register, registers_of
from labkit.sim.ptx.execution import Threads, needs_threads, resized, step_of
from labkit.sim.ptx.formats import storage, unsigned
from labkit.sim.ptx.parsing import Code, parse

_FROM_PTX = "labkit.ptx"


class _Form(NamedTuple):
    """What all the calls with one text and one signature have in common."""

    code: Code
    results: list[list[Register]]
    inputs: list[list[Register]]
    dtypes: dict[str, np.dtype[Any]]  # of those registers
    changed: list[tuple[int, str]]  # the inputs that the text writes to, with their registers


@lru_cache(1024)
def _form(text: str, letters: str, results: Any, inputs: Any, pack: int, size: int) -> _Form:
    found, count = registers_of(text, letters, results, inputs, pack, size), len(results)
    bits = {register.name: register.bits for each in found for register in each}
    if (pack > 1 and 1 in results + inputs) or 128 in bits.values():
        raise Unsupported("inline PTX with packed masks, or a 128-bit register")
    code = parse(text)
    written = {name for statement in code.statements for name in statement.writes}
    written -= {register.name for each in found[:count] for register in each}
    return _Form(
        code,
        found[:count],
        found[count:],
        {name: storage(f"b{n}" if n > 1 else "pred") for name, n in bits.items()},
        [(i, each[0].name) for i, each in enumerate(found[count:]) if each[0].name in written],
    )


@lru_cache(256)
def _dealt(layout: Layout | None, size: int, pack: int) -> tuple[Ints, Ints]:
    """The elements, by position in a pack, repeat and thread; and where in that each is first.

    With no layout, each pack of neighbours has a thread to itself.
    """
    held = layout.elements(distinct=False) if layout else np.arange(size).reshape(-1, pack)
    held = np.tile(held, max(pack // held.shape[1], 1))  # a pack that is short is filled up
    elements = held.reshape(len(held), -1, pack).T.copy()
    positions = np.arange(held.size).reshape(elements.shape).T.ravel()
    return elements, positions[np.unique(held, return_index=True)[1]]


def inline_asm_elementwise(
    asm: Any, constraints: Any, args: Any, dtype: Any, is_pure: Any, pack: Any, **_: Any
) -> Any:
    dtype = plain(dtype)
    dtypes = [dtype] if isinstance(dtype, tl.dtype) else list(map(plain, dtype))
    inputs = [a if type(a) is tl.tensor else interpreter_semantic.to_tensor(a) for a in args]
    shapes = {each.handle.data.shape for each in inputs if each.type.is_block()}
    shape = list(shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))
    handles = [each.handle for each in inputs]
    call = _Call(plain(asm), plain(constraints), handles, dtypes, shape, plain(pack))
    if plain(is_pure) and call.writes_memory:
        interpreter_builder.machine.warn(
            "pure-ptx",
            "has inline PTX that writes memory, and calls it pure. The compiler drops such a "
            "call if its result is unused, and may merge or move it. Pass is_pure=False.",
        )
    results = call.run()
    if interpreter_builder.machine.tape is not None:
        alike = [each for each in handles if each.data.shape == results[0].data.shape]
        interpreter_builder.mixed(results, alike, len(alike) < len(handles) or call.touches_memory)
    blocks = [tl.tensor(r, tl.block_type(r.dtype, shape) if shape else r.dtype) for r in results]
    return blocks[0] if isinstance(dtype, tl.dtype) else tuple(blocks)


def _bits(dtype: Any) -> int:
    return 64 if dtype.scalar.is_ptr() else int(dtype.scalar.primitive_bitwidth)


class _Call:
    """One call, on operands that are Triton's handles."""

    def __init__(
        self, text: str, letters: str, inputs: list[Any], dtypes: list[Any], shape: Any, pack: int
    ) -> None:
        self._machine, self._inputs, self._dtypes = interpreter_builder.machine, inputs, dtypes
        self._shape, self._size, self._pack = shape, (size := math.prod(shape)), pack
        widths = tuple(map(_bits, dtypes)), tuple(_bits(each.dtype) for each in inputs)
        self._form = form = _form(text, letters, *widths, pack, size)
        # A scalar has one register for all of a thread's repeats, in which they can count.
        self._steps = {
            name: _step(form.code, name) for i, name in form.changed if inputs[i].data.size < size
        }
        self._layout, self.touches_memory = None, not form.code.names.isdisjoint(memory.NAMES)
        self.writes_memory = not form.code.names.isdisjoint(("st", "red", "atom"))
        if needs_threads(form.code) or self._steps or (self.touches_memory and pack > 1):
            in_order = Layout.in_order(size, WARP * interpreter_builder.options.num_warps)
            self._layout = (shape and self._machine.layout_here(size)) or in_order
        self._elements, self._first = _dealt(self._layout, size, pack)
        runs = self._elements.shape[1:]
        self._threads = Threads(form.code, self._machine, runs, bool(self._layout), form.dtypes)

    def run(self) -> list[Any]:
        form, threads = self._form, self._threads
        for value, registers in zip(self._inputs, form.inputs, strict=True):
            data = self._deal(value.data)
            for name, _, part in registers:
                threads.values[name] = _joined(data[part], form.dtypes[name])
                if value.marks is not None:
                    threads.marks[name] = self._deal(value.marks)[part].max(axis=0)
        for name, step in self._steps.items():
            counted = step * np.arange(threads.shape[0])[:, None]
            threads.values[name] = threads.values[name] + counted.astype(form.dtypes[name])
        threads.run()
        # An input that the text changes stays changed. Other scalars may be all the programs'.
        for i, name in form.changed if self._pack == 1 else ():
            if (value := self._inputs[i]).data.size == 1 and value.attr.get(_FROM_PTX):
                last = threads.values[name][-1:, 0].astype(f"u{value.data.itemsize}")
                value.data = last.view(value.data.dtype).reshape(value.data.shape)
            elif value.data.size == self._size > 1:
                value.data = self._collect(value.dtype, form.inputs[i]).data
        return list(map(self._collect, self._dtypes, form.results))

    def _deal(self, data: Array) -> Array:
        if data.size == 1:
            return data.reshape(1, 1, 1).repeat(self._pack, 0)
        flat = (data if data.size == self._size else np.broadcast_to(data, self._shape)).ravel()
        return flat[self._elements] if self._layout or self._pack > 1 else flat.reshape(1, 1, -1)

    def _collect(self, dtype: Any, registers: list[Register]) -> Any:
        """An element's value is the one that its first holder has."""
        result = TensorHandle(np.zeros(self._shape or 1, numpy_dtype(dtype)), dtype.scalar)
        result.attr[_FROM_PTX] = result.is_bits = True
        width, values = result.data.itemsize, self._threads.values
        if not any(register.name in values for register in registers):
            return result
        held = np.zeros(self._elements.shape, bool if dtype.is_int1() else f"u{width}")
        for name, _, part in (each for each in registers if each.name in values):
            for i, position in enumerate(range(part.start, part.stop)):
                bits = values[name] >> 8 * width * i if i else values[name]
                held[position] = resized(bits, held.dtype)
        flat = held.ravel()[self._first]
        if width == 8 and dtype.is_int() and any(each.dtype.is_ptr() for each in self._inputs):
            result.data.flat = self._machine.space.to_addresses(flat.view(np.int64))
        else:
            result.data = flat.view(result.data.dtype).reshape(result.data.shape)
        if self._machine.tracks_taint and (self._threads.marks or self._layout or self._pack > 1):
            marks = self._marks(registers)
            # labkit.language is written to need only the first holder's value.
            if (split := self._elements[held != flat[self._elements]]).size and not in_library():
                marks[split] = self._machine.taints.mark(Taint.BY_THREAD)
            derive(result, [put_marks(result, marks.reshape(result.data.shape))])
        return result

    def _marks(self, registers: list[Register]) -> Array:
        marks = np.zeros(self._elements.shape, np.int32)
        if self._pack > 1 and not self.touches_memory:  # one does not spoil its whole pack
            tainted = [self._deal(each.marks) for each in self._inputs if each.marks is not None]
            marks = reduce(np.maximum, tainted, marks)
        else:
            for name, _, part in registers:
                marks[part] = self._threads.marks.get(name, 0)
        marks[has_taint(marks, Taint.WRAPPED, Taint.NARROWED)] = 0  # it may well be a hash
        first: Array = marks.ravel()[self._first]
        return first


def _joined(elements: Array, dtype: np.dtype[Any]) -> Array:
    if elements.dtype == bool:  # LLVM widens a true mask to all ones
        return np.asarray(elements[0] if dtype.kind == "b" else -elements[0].astype(dtype))
    elements = unsigned(elements)
    register = resized(elements[0], dtype)
    for i in range(1, len(elements)):
        register = register | resized(elements[i], dtype) << 8 * elements.itemsize * i
    return register


def _step(code: Code, name: str) -> int:
    """A thread's repeats run side by side here, so all that they can hand on is a count."""
    first, *others = (each for each in code.statements if name in each.writes)
    if others or code.labels or (step := step_of(first)) is None:
        raise Unsupported(
            f"inline PTX that changes its input {name}, which a block's elements share"
        )
    return step
