"""Loads, stores and atomics. Each instruction is one access by the simulated machine."""

import re
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from labkit.sim.internals.interpreter.contract import Array, Mask, Order, Spread, Unsupported
from labkit.sim.memory import TAG_SHIFT
from labkit.sim.ptx.formats import FLOATS, is_float, is_type, storage
from labkit.sim.ptx.parsing import Statement

EVERYONE = np.ones((1, 1), bool)  # as a mask of threads, it is known by its identity
NAMES = ("ld", "ldu", "st", "atom", "red")
_UPDATES = {"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"}
_SEMANTICS = {"relaxed", "acquire", "release", "acq_rel"}
_SCOPES = {"cta", "gpu", "sys"}
# Cache hints, and the other words that make no difference here.
_IGNORED = re.compile(r"global|weak|nc|noftz|c[agsv]|lu|w[bt]|L[12]::\w+")


class _Form(NamedTuple):
    opcode: str
    type: str  # of a register
    dtype: np.dtype[Any]  # of an element: a register, or one half of a pair such as f16x2
    elements: int
    update: str | None
    order: Order | None
    is_shared: bool


@cache
def _form(mnemonic: str) -> _Form:
    name, *words = mnemonic.replace("shared::cta", "shared").split(".")
    given = {word for word in words if not _IGNORED.fullmatch(word)}
    types, vectors = set(filter(is_type, given)), given & {"v2", "v4", "v8"}
    known = types | vectors | _UPDATES | _SEMANTICS | _SCOPES | {"volatile", "shared"}
    if len(types) != 1 or given - known:
        raise Unsupported(f"the PTX instruction `{mnemonic}`")
    order = None
    if name in ("atom", "red") or given & {"volatile", *_SEMANTICS}:
        scope = "cta" if "shared" in given else min(given & _SCOPES, default="gpu")
        order = Order(min(given & _SEMANTICS, default="relaxed"), scope)
    update = "xchg" if "exch" in given else min(given & _UPDATES, default=None)
    (type,), registers = types, int(min(vectors, default="v1")[1])
    dtype = np.dtype(FLOATS[type.removesuffix("x2")]) if is_float(type) else storage(type)
    count = registers * storage(type).itemsize // dtype.itemsize
    return _Form(name.removesuffix("u"), type, dtype, count, update, order, "shared" in given)


def access(threads: Any, statement: Statement, on: Mask) -> None:
    form, machine = _form(statement.mnemonic), threads.machine
    operands = [(each,) if isinstance(each, str) else each for each in statement.operands]
    results = operands.pop(0) if statement.writes else ()
    address, *sources = operands[: 1 + (form.opcode != "ld") + (form.update == "cas")]
    threads.reach([address], on, "address")
    threads.reach(sources, on, "value")

    live = on = _filled(threads.shape, on)
    starts = _filled(threads.shape, reduce(np.add, (threads.read(a, "s64") for a in address)))
    values = [_filled(threads.shape, *(threads.read(r, form.type) for r in s)) for s in sources]
    dtype, size, marks = form.dtype, form.elements * form.dtype.itemsize, None
    if np.bitwise_or.reduce(used := starts[on]) % size:
        problem = f"has `{statement.mnemonic}` at an address that is no multiple of {size}"
        cure = "An address counts bytes. If it is right, use a narrower access."
        raise machine.fault("misaligned", f"{problem}, which is a fault on a GPU. {cure}")
    if form.is_shared or machine.shared.holds(used.item(0)):
        array = machine.shared.array_at(used, size)
        if form.update and form.type == "s32":
            live = on & ~array.idle(starts, values[0])
        marks = array.touch(starts, on, size, reads=form.opcode != "st")
        if form.update == "xchg":  # it may find garbage, and leaves none
            array.touch(starts, on, size, reads=False)
        starts = array.pointers(np.where(on, starts, array.address))
    elif not (used >> TAG_SHIFT).all():  # it came as an integer, and not as a pointer
        starts = machine.space.to_pointers(np.where(on, starts, used[0]))
    # The record shows values, such as a flag's, in the tensor's own dtype.
    own = machine.space.owner(starts.item(on.argmax()))
    if own and own.itemsize == dtype.itemsize and form.update in (None, "xchg", "cas"):
        dtype = _dtype_of(own.tensor.dtype, dtype)
    values = [each.ravel().view(dtype) for each in values]

    pointers = starts[..., None] + np.arange(0, size, dtype.itemsize)
    mask = None if live.all() else live.repeat(form.elements)
    if own and own.is_bins and form.opcode == "st":  # a trace shows what is added to bins, and read
        contents, cells = own.cells(pointers[on].ravel() - own.pointer, dtype)
        contents[cells] = values[0][live.repeat(form.elements)]
        return
    found = np.zeros(pointers.size, dtype)
    machine.route.spread = Spread(form.opcode, form.elements, on if threads.by_thread else None)
    if form.update:
        if marks is not None and form.update != "xchg":
            machine.taints.reach(marks, "value")
        compare = values[0] if form.update == "cas" else None
        found = machine.atomic(form.update, pointers, mask, values[-1], form.order, compare)
        if results and (unknown := machine.mark_if_unknown(starts[on])):
            marks = np.full((1, 1), unknown)
    elif values:
        machine.store(pointers, mask, values[0], form.order)
    elif (tainted := machine.load(pointers, mask, found, form.order)) is not None:
        marks = tainted.reshape(pointers.shape).max(axis=-1)
    machine.route.spread = None
    registers = found.view(storage(form.type)).reshape(*threads.shape, -1)
    for i, result in enumerate(results):
        threads.write(result, registers[..., i], EVERYONE if mask is None else on, marks)


def _filled(shape: tuple[int, int], *registers: Array) -> Array:
    """With a value for each repeat of each thread. The parts of a vector go on a third axis."""
    full = np.empty((*shape, len(registers)), registers[0].dtype)
    for i, register in enumerate(registers):
        full[..., i] = register
    return full if registers[1:] else full[..., 0]


@cache
def _dtype_of(torch_dtype: Any, otherwise: np.dtype[Any]) -> np.dtype[Any]:
    name = str(torch_dtype).removeprefix("torch.")
    return np.dtype(name) if re.fullmatch(r"(u?int|b?float)\d+", name) else otherwise
