"""Loads, stores and atomics. Each instruction is one access by the simulated machine."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from labkit.sim.internals.interpreter.contract import Mask, Order, Spread
from labkit.sim.memory import TAG_SHIFT
from labkit.sim.ptx import UnknownPtx
from labkit.sim.ptx.formats import FLOATS, is_float, is_type, storage, unsigned
from labkit.sim.ptx.parsing import Statement

NAMES = ("ld", "ldu", "st", "atom", "red")
_UPDATES = {"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"}
_SEMANTICS = {"relaxed", "acquire", "release", "acq_rel"}
_SCOPES = {"cta", "gpu", "sys"}
# Cache hints, and the other words that make no difference here.
_IGNORED = re.compile(r"global|weak|nc|noftz|c[agsv]|lu|w[bt]|L[12]::\w+")


class _Form(NamedTuple):
    type: str
    vector: int  # registers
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
        raise UnknownPtx(f"the PTX instruction `{mnemonic}`")
    order = None
    if name in ("atom", "red") or given & {"volatile", *_SEMANTICS}:
        scope = "cta" if "shared" in given else min(given & _SCOPES, default="gpu")
        order = Order(min(given & _SEMANTICS, default="relaxed"), scope)
    update = "xchg" if "exch" in given else min(given & _UPDATES, default=None)
    return _Form(types.pop(), int(min(vectors, default="v1")[1]), update, order, "shared" in given)


def access(threads: Any, statement: Statement, on: Mask) -> None:
    form, machine = _form(statement.mnemonic), threads.machine
    operands = [(each,) if isinstance(each, str) else each for each in statement.operands]
    results = operands.pop(0) if statement.writes else ()
    address, *sources = operands[: 1 + (statement.name[:2] != "ld") + (form.update == "cas")]
    threads.reach([address], on, "address")
    threads.reach(sources, on, "value")

    # An element is a register, but for a pair such as f16x2, whose halves are updated apart.
    type = form.type.removesuffix("x2")
    dtype = np.dtype(FLOATS[type]) if is_float(type) else storage(type)
    size = form.vector * storage(form.type).itemsize
    count = size // dtype.itemsize
    runs = np.broadcast_to(on, threads.shape)
    starts = np.broadcast_to(sum(threads.read(each, "s64") for each in address), threads.shape)
    values = [
        np.stack([np.broadcast_to(threads.read(r, form.type), runs.shape) for r in each], -1)
        .view(dtype)
        .ravel()
        for each in sources
    ]
    if (starts & size - 1)[runs].any():
        problem = f"has `{statement.mnemonic}` at an address that is no multiple of {size}"
        cure = "An address counts bytes. If it is right, use a narrower access."
        raise machine.fault("misaligned", f"{problem}, which is a fault on a GPU. {cure}")
    live, marks = runs, None
    if form.is_shared or machine.shared.holds(int(starts[runs][0])):
        array = machine.shared.array_at(starts[runs], size)
        if form.update:
            live = runs & ~array.idle(starts, values[0])
        marks = array.touch(starts, runs, size, reads=statement.name != "st")
        starts = array.pointers(np.where(runs, starts, array.address))
    elif not (starts[runs] >> TAG_SHIFT).all():  # it came as an integer, and not as a pointer
        starts = machine.to_pointers(np.where(runs, starts, starts[runs][0]))
    # The record shows values, such as a flag's, in the tensor's own dtype.
    own = machine.space.owner(int(starts[runs][0]))
    if own and own.itemsize == dtype.itemsize and form.update in (None, "xchg", "cas"):
        dtype = _dtype_of(own.tensor.dtype, dtype)
        values = [each.view(dtype) for each in values]

    pointers = starts[..., None] + np.arange(0, size, dtype.itemsize)
    mask = None if live.all() else live.repeat(count)
    found = np.zeros(pointers.size, dtype)
    machine.route.spread = Spread(
        statement.name.removesuffix("u"), count, runs if threads.by_thread else None
    )
    if form.update:
        if marks is not None and form.update != "xchg":
            machine.taints.reach(marks, "value")
        compare = values[0] if form.update == "cas" else None
        found = machine.atomic(form.update, pointers, mask, values[-1], form.order, compare)
        if unknown := machine.mark_if_unknown(starts[runs]):
            marks = np.full((1, 1), unknown)
    elif values:
        machine.store(pointers, mask, values[0], form.order)
    elif (unwritten := machine.load(pointers, mask, found, form.order)) is not None:
        marks = unwritten.reshape(pointers.shape).max(axis=-1)
    machine.route.spread = None
    registers = unsigned(found).reshape(pointers.shape).view(storage(form.type))
    for i, result in enumerate(results):
        threads.write(result, registers[..., i], on, marks)


@cache
def _dtype_of(torch_dtype: Any, otherwise: np.dtype[Any]) -> np.dtype[Any]:
    name = str(torch_dtype).removeprefix("torch.")
    return np.dtype(name) if re.fullmatch(r"(u?int|b?float)\d+", name) else otherwise
