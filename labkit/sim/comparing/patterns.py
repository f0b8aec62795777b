"""Where a result is wrong, and whether it is wrong in some simple way."""

from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.memory import Ints, Mask, addresses_of, along, region
from labkit.sim.record import LaunchRecord
from labkit.sim.trace import Trace

_FARTHEST = 64  # the longest shift that is looked for
_FEWEST = 3  # wrong elements, for a factor or an offset to be more than chance


class Writers(NamedTuple):
    programs: Ints  # for each element, the last program that wrote it, or -1
    launch: LaunchRecord | None  # the last that wrote any; None if the tensor is PyTorch's work


class Relation(NamedTuple):
    kind: Literal["unwritten", "factor", "offset", "moved", "not finite", "rounding"]
    text: str


def writers_of(tensor: Tensor, trace: Trace) -> Writers:
    addresses, storage = addresses_of(tensor), tensor.untyped_storage()
    cells, last = np.full(storage.nbytes() // tensor.element_size(), -1), None
    for launch in trace.launches:
        for buffer in launch.buffers:  # an output that is never even loaded was meant to be written
            if buffer.tensor.untyped_storage() is storage and not launch.select(
                buffer.name, "load"
            ):
                last = launch
        for access in launch.accesses:
            if access.kind != "load" and access.buffer.tensor.untyped_storage() is storage:
                parts = np.arange(0, access.width, tensor.element_size())
                offsets = np.add.outer(access.addresses - storage.data_ptr(), parts)
                cells[offsets // tensor.element_size()], last = access.program, launch
    if last is None:
        return Writers(np.zeros(tensor.shape, np.int64), None)
    return Writers(
        np.asarray(cells[(addresses - storage.data_ptr()) // tensor.element_size()]), last
    )


def where(name: str, wrong: Mask, writers: Writers) -> str:
    if wrong.all():
        return "everywhere"
    box = region(name, wrong)
    found = [
        "all over it" if box.endswith(f"[{', '.join(':' * wrong.ndim)}]") else box,
        *_periods(wrong),
    ]
    if launch := writers.launch:
        everyone = set(np.unique(writers.programs).tolist()) - {-1}
        faulty = set(np.unique(writers.programs[wrong]).tolist()) - {-1}
        if len(everyone) > 1 and faulty:
            found.append(_programs(launch, faulty, everyone))
    return "; ".join(found)


def _periods(wrong: Mask) -> list[str]:
    """The axes along which the wrong elements come at the same places in every tile."""
    found = []
    for axis, size in enumerate(wrong.shape):
        hit = along(wrong, axis)
        for period in (2**n for n in range(1, size.bit_length() - 1)):
            if not hit.all() and (hit[period:] == hit[:-period]).all():
                places = region("", hit[:period]).strip("[]")
                found.append(f"along axis {axis}, at {places} in each tile of {period}")
                break
    return found


def _programs(launch: LaunchRecord, faulty: set[int], everyone: set[int]) -> str:
    if faulty == everyone:
        return "in every program"
    if faulty == everyone - {min(everyone)} and len(faulty) > 1:
        return "in every program but the first"
    if faulty == {max(everyone)}:
        return "only in the last program"
    for axis, size in enumerate(launch.grid):
        ids = {p: int(np.unravel_index(p, launch.grid, order="F")[axis]) for p in everyone}
        if len(launch.grid) > 1 and faulty == {p for p in everyone if ids[p] == size - 1}:
            return f"only in the last programs of grid axis {axis}"
        if len(launch.grid) > 1 and faulty == {p for p in everyone if ids[p]}:
            return f"in all but the first programs of grid axis {axis}"
    return f"in {launch.name_programs(faulty)}"


def relation(actual: Tensor, expected: Tensor, wrong: Mask, writers: Writers) -> Relation | None:
    if unwritten := int((wrong & (writers.programs < 0)).sum()):
        share = "they are" if unwritten == wrong.sum() else f"{unwritten:,} of them are"
        return Relation("unwritten", f"{share} never written")
    if actual.is_complex():
        return None
    noise = _noise(actual)
    ours, theirs = (each.detach().double().numpy() for each in (actual, expected))
    got, wanted = ours[wrong], theirs[wrong]
    if not np.isfinite(got).any():
        return Relation("not finite", "they are NaN or infinite")
    if not (np.isfinite(got).all() and np.isfinite(wanted).all()):
        return None
    margin = noise * np.maximum(abs(wanted), abs(wanted).mean())

    def fits(values: Array) -> bool:
        return bool((abs(got - values) <= margin).all())

    if not got.any():
        return Relation("factor", "they are zero")
    if np.unique(wanted).size >= _FEWEST:
        if fits((factor := got @ wanted / (wanted @ wanted)) * wanted):
            return Relation("factor", f"each is {factor:.5g} times the right value")
        if fits(wanted + (offset := (got - wanted).mean())):
            return Relation(
                "offset",
                f"each is the right value {'plus' if offset > 0 else 'minus'} {abs(offset):.5g}",
            )
        if moved := _moved(ours, theirs, wrong, margin):
            return Relation("moved", moved)
    if actual.element_size() > 2 and (abs(got - wanted) <= margin / noise * 2**-7).all():
        text = "a float64 run sides with the reference, by no more than rounding to 16 bits gives"
        return Relation("rounding", text) if got.size >= _FEWEST else None
    return None


def is_stored_as_contiguous(actual: Tensor, expected: Tensor, writers: Writers) -> bool:
    """Whether a result with other strides holds the right values in a contiguous one's order."""
    room = actual.untyped_storage().nbytes() // actual.element_size() - actual.storage_offset()
    if actual.is_contiguous() or room < actual.numel() or not writers.launch:
        return False
    # In a square, a load that ignores its own strides leaves the same values.
    stores = (each for each in writers.launch.accesses if each.kind != "load")
    is_square = len(set(actual.shape)) < actual.ndim
    if is_square and not any(each.width in np.diff(each.addresses[:2]) for each in stores):
        return False
    flat, wanted = actual.as_strided([actual.numel()], [1]), expected.flatten().to(actual.dtype)
    return flat.allclose(wanted, _noise(actual), _noise(actual) * wanted.abs().max().item() / 10)


def _noise(tensor: Tensor) -> float:
    return 1e-4 if tensor.element_size() > 2 else 2e-2


def _moved(ours: Array, theirs: Array, wrong: Mask, margin: Array) -> str | None:
    def matches(values: Array) -> Mask:
        return abs(ours[wrong] - values[wrong]) <= margin

    if ours.ndim > 1 and matches(theirs.swapaxes(-1, -2).reshape(ours.shape)).all():
        return "it is the right result, transposed"
    for axis, size in enumerate(ours.shape):
        places = np.indices(ours.shape)[axis][wrong]
        for shift in sorted(range(-min(size - 1, _FARTHEST), min(size, _FARTHEST + 1)), key=abs):
            inside = (places + shift >= 0) & (places + shift < size)
            if (
                2 * inside.sum() > inside.size
                and matches(np.roll(theirs, -shift, axis))[inside].all()
            ):
                way = "later" if shift > 0 else "earlier"
                return (
                    f"each has the right value of the element {abs(shift)} {way} along axis {axis}"
                )
    if (abs(np.sort(ours[wrong]) - np.sort(theirs[wrong])) <= margin.min()).all():
        return "they are the right values, in the wrong places"
    return None
