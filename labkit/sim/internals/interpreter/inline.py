"""`tl.inline_asm_elementwise`: deals the elements out to threads, and collects their results."""

from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

from labkit.sim.cards import WARP
from labkit.sim.internals.interpreter import functions
from labkit.sim.internals.interpreter.contract import Array, Ints, Taint
from labkit.sim.internals.interpreter.marks import has_taint, put_marks
from labkit.sim.internals.interpreter.numerics import Unsupported, numpy_dtype
from labkit.sim.internals.interpreter.taint import derive
from labkit.sim.internals.ir.lowering import Layout
from labkit.sim.ptx import UnknownPtx, constraints, memory
from labkit.sim.ptx.execution import Threads, needs_threads, resized, step_of
from labkit.sim.ptx.formats import storage, unsigned
from labkit.sim.ptx.parsing import Code, parse

_FROM_PTX = "labkit.ptx"
_plain = tl.core._unwrap_if_constexpr


class _Dealt(NamedTuple):
    elements: Ints  # indexed by the position in a pack, by the thread's repeat, and by the thread
    first: Ints  # for each element, where in that its first holder has it


@cache
def _deal(layout: Layout | None, size: int, pack: int) -> _Dealt:
    """With no layout, each pack of neighbours has a thread to itself."""
    held = (
        layout.elements(distinct=False) if layout else np.arange(size).reshape(-1, min(pack, size))
    )
    held = np.tile(held, max(pack // held.shape[1], 1))  # a pack that is short is filled up
    elements = held.reshape(len(held), -1, pack).T.copy()
    positions = np.arange(held.size).reshape(elements.shape).T.ravel()
    return _Dealt(elements, positions[np.unique(held, return_index=True)[1]])


def inline_asm_elementwise(
    asm: Any, constraints: Any, args: Any, dtype: Any, is_pure: Any, pack: Any, **_: Any
) -> Any:
    dtype = _plain(dtype)
    dtypes = [dtype] if isinstance(dtype, tl.dtype) else list(map(_plain, dtype))
    inputs = [interpreter_semantic.to_tensor(arg) for arg in args]
    shapes = {each.handle.data.shape for each in inputs if each.type.is_block()}
    shape = list(np.broadcast_shapes(*shapes))
    try:
        handles = [each.handle for each in inputs]
        results = _run(_plain(asm), _plain(constraints), handles, dtypes, shape, _plain(pack))
    except UnknownPtx as error:
        raise Unsupported(str(error)) from None
    blocks = [tl.tensor(r, tl.block_type(r.dtype, shape) if shape else r.dtype) for r in results]
    return blocks[0] if isinstance(dtype, tl.dtype) else tuple(blocks)


def _bits(dtype: Any) -> int:
    return 64 if dtype.scalar.is_ptr() else int(dtype.scalar.primitive_bitwidth)


def _run(
    text: str, letters: str, inputs: list[Any], dtypes: list[Any], shape: list[int], pack: int
) -> list[Any]:
    machine, size = interpreter_builder.machine, int(np.prod(shape))
    widths = tuple(map(_bits, dtypes)), tuple(_bits(each.dtype) for each in inputs)
    registers = constraints.registers(text, letters, *widths, pack)
    if (pack > 1 and 1 in sum(widths, ())) or any(r.bits > 64 for rs in registers for r in rs):
        raise UnknownPtx("inline PTX with packed masks, or a 128-bit register")
    code, names = parse(text), {r.name for each in registers[: len(dtypes)] for r in each}
    given = list(zip(inputs, registers[len(dtypes) :], strict=True))
    # An input that the text changes stays changed, and a scalar has one register for all repeats.
    changed = [(v, rs[0].name) for v, rs in given if rs[0].name in code.writes - names]
    counters = {name: _step(code, name) for v, name in changed if v.data.size < size}
    touches_memory = any(each.name in memory.NAMES for each in code.statements)
    by_thread = needs_threads(code) or bool(counters) or (touches_memory and pack > 1)
    threads = WARP * interpreter_builder.options.num_warps
    layout = None
    if by_thread:
        layout = (shape and machine.layout_here(size)) or Layout.in_order(size, threads)
    elements, first = _deal(layout, size, pack)

    def deal(data: Array) -> Array:
        if data.size == 1:
            return data.reshape(1, 1, 1).repeat(pack, 0)
        flat = (data if data.size == size else np.broadcast_to(data, shape)).ravel()
        return flat[elements] if layout or pack > 1 else flat.reshape(1, 1, -1)

    kinds = {r.name: storage(f"b{r.bits}" if r.bits > 1 else "pred") for e in registers for r in e}
    run = Threads(code, machine, elements.shape[1:], by_thread, kinds)
    for value, its_registers in given:
        # LLVM widens a true mask to all ones.
        data = deal(
            -value.data.astype(np.int64) if value.data.dtype == bool else unsigned(value.data)
        )
        for name, _, part in its_registers:
            run.values[name] = _joined(data[part], kinds[name])
            if value.marks is not None:
                run.marks[name] = deal(value.marks)[part].max(axis=0)
    for name, step in counters.items():
        repeats = np.arange(run.shape[0])[:, None]
        run.values[name] = run.values[name] + (step * repeats).astype(kinds[name])
    run.run()

    def collect(dtype: Any, its_registers: list[constraints.Register]) -> Any:
        result = TensorHandle(np.zeros(shape or 1, numpy_dtype(dtype)), dtype.scalar)
        result.attr[_FROM_PTX] = result.is_bits = True
        if not any(register.name in run.values for register in its_registers):
            return result
        held = np.zeros(elements.shape, bool if dtype.is_int1() else f"u{result.data.itemsize}")
        marks = np.zeros(elements.shape, np.int32)
        for name, _, part in its_registers:
            bits, marks[part] = run.read(name, "b64"), run.marks.get(name, 0)
            for i in range(part.start, part.stop):
                held[i] = resized(bits >> 8 * held.itemsize * (i - part.start), held.dtype)
        flat = held.ravel()[first]
        result.data = flat.view(result.data.dtype).reshape(result.data.shape)
        if held.itemsize == 8 and dtype.is_int() and any(each.dtype.is_ptr() for each in inputs):
            result.data = machine.to_addresses(result.data.view(np.int64)).view(result.data.dtype)
        if not machine.tracks_taint:
            return result
        if pack > 1 and not touches_memory:  # an element is not spoilt by the rest of its pack
            tainted = [deal(each.marks) for each in inputs if each.marks is not None]
            marks[:] = reduce(np.maximum, tainted, 0)
        elif not run.marks and held.size == size:
            return result
        marks = marks.ravel()[first]
        marks[has_taint(marks, Taint.WRAPPED, Taint.NARROWED)] = 0  # it may well be a hash
        # A value here has one number for each element. labkit.language needs only the first's.
        if (split := elements[held != flat[elements]]).size and not functions.in_library():
            marks[split] = machine.taints.mark(Taint.BY_THREAD)
        return derive(result, [put_marks(result, marks.reshape(result.data.shape))])

    for value, name in changed if pack == 1 else ():
        if value.attr.get(_FROM_PTX) and value.data.size == 1:  # other scalars may be all programs'
            last = run.values[name][-1:, 0].astype(f"u{value.data.itemsize}")
            value.data = last.view(value.data.dtype).reshape(value.data.shape)
        elif value.data.size == size > 1:
            value.data = collect(value.dtype, [constraints.Register(name, 64, slice(0, 1))]).data
    return list(map(collect, dtypes, registers))


def _joined(elements: Array, dtype: np.dtype[Any]) -> Array:
    register = resized(elements[0], dtype)
    for i in range(1, len(elements)):
        register = register | resized(elements[i], dtype) << 8 * elements.itemsize * i
    return register


def _step(code: Code, name: str) -> int:
    """A thread's repeats run side by side here, so all that they can hand on is a count."""
    first, *others = (each for each in code.statements if name in each.writes)
    if others or code.labels or (step := step_of(first)) is None:
        raise UnknownPtx(
            f"inline PTX that changes its input {name}, which a block's elements share"
        )
    return step
