"""Finds the data races of a finished launch in its record of accesses.

A race is a pair of accesses that nothing orders, whether or not it did harm on this schedule.
The search narrows in three stages so that race-free kernels pay little: runs of accesses whose
address ranges overlap; then the addresses that several programs share; then, once for each
distinct history of such an address, the pairs.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from labkit.sim.access import Access
from labkit.sim.findings import Finding
from labkit.sim.internals.interpreter.contract import Array, Ints, Mask
from labkit.sim.ptx.formats import unsigned
from labkit.sim.races import program_wording
from labkit.sim.races.ordering import Ordering
from labkit.sim.record import LaunchRecord


@dataclass
class AddressHistory:
    """Addresses that were touched by the same accesses, which are listed in order of time."""

    addresses: Ints
    accesses: list[Access]
    writes: Mask
    values: Array  # what each store wrote: one row per address, one column per access


class HandOver(NamedTuple):
    """Two programs' accesses that would race, but for a release and an acquire."""

    first: Access
    second: Access
    addresses: Ints


def find(launch: LaunchRecord) -> tuple[list[Finding], list[HandOver]]:
    """One finding per kind, argument and pair of source lines; and the pairs that are in order."""
    findings = {}
    hand_overs: list[HandOver] = []
    for access in launch.accesses:
        key: object = (access.argument, access.site)
        if key not in findings and (offset := _lanes_collide(access)) is not None:
            findings[key] = program_wording.lanes_collide(launch, access, offset)
    histories = [history for run in _contested(launch.accesses) for history in _histories(run)]
    if histories:
        ordering = Ordering(launch, {a for history in histories for a in history.accesses})
        for history in histories:
            for first, second, address, same in _unordered(history, ordering, hand_overs):
                key = (second.argument, frozenset((first.site, second.site)), same)
                if key not in findings:
                    findings[key] = program_wording.conflict(launch, first, second, address, same)
    return list(findings.values()), hand_overs


def _lanes_collide(access: Access) -> int | None:
    offsets = access.byte_offsets
    if access.values is None or (offsets[1:] > offsets[:-1]).all():
        return None
    order = np.argsort(offsets, kind="stable")
    offsets, values = offsets[order], unsigned(access.values)[order]
    clashes = np.flatnonzero((offsets[1:] == offsets[:-1]) & (values[1:] != values[:-1]))
    return int(offsets[clashes[0]]) if clashes.size else None


def _is_atomic(access: Access) -> bool:
    return access.order is not None and access.order.crosses_programs


def overlapping(accesses: list[Access]) -> list[list[Access]]:
    """Runs of accesses with overlapping ranges."""
    runs: list[list[Access]] = []
    end = 0
    for access in sorted(accesses, key=lambda a: a.buffer.address + a.start):
        if access.byte_offsets.size:
            if access.buffer.address + access.start >= end:
                runs.append([])
            runs[-1].append(access)
            end = max(end, access.buffer.address + access.end)
    return runs


def _contested(accesses: list[Access]) -> Iterator[list[Access]]:
    """The runs in which a race between programs is at least conceivable."""
    for run in overlapping(accesses):
        if (
            any(a.program != run[0].program for a in run)
            and any(a.kind != "load" for a in run)
            and not all(map(_is_atomic, run))
        ):
            yield sorted(run, key=lambda a: a.step)


def by_address(run: list[Access]) -> tuple[int, Ints, Ints, Ints]:
    """Every touch of a cell, sorted. Accesses of different widths meet in cells of the narrowest.

    Gives the cell's size; then each touch's address, its access, and its place before sorting.
    """
    cell = min(access.width for access in run)
    cells = [a.addresses[:, None] + np.arange(0, a.width, cell) for a in run]
    address = np.concatenate(cells, axis=None)
    who = np.repeat(np.arange(len(run), dtype=np.int32), [c.size for c in cells])
    del cells
    order = np.argsort(address, kind="stable")
    return cell, address[order], who[order].astype(np.int64), order


def _histories(run: list[Access]) -> Iterator[AddressHistory]:
    cell, address, who, order = by_address(run)
    if (address[1:] > address[:-1]).all():
        return
    written = np.concatenate([writes(a).repeat(a.width // cell) for a in run])[order]

    starts = np.flatnonzero(np.diff(address, prepend=0))
    program = np.array([a.program for a in run])[who]
    contested = (
        (np.minimum.reduceat(program, starts) != np.maximum.reduceat(program, starts))
        & np.logical_or.reduceat(written, starts)
        & ~np.logical_and.reduceat(np.array([_is_atomic(a) for a in run])[who], starts)
    )
    if not contested.any():
        return
    values = np.concatenate([stored(a).view(f"u{cell}") for a in run])[order]

    # Addresses with the same history get the same sum of random labels, one per (access, writes).
    labels = np.random.default_rng(0).integers(2**63, size=2 * len(run), dtype=np.uint64)
    signature = np.add.reduceat(labels[2 * who + written], starts)[contested]
    lengths = np.diff(starts, append=address.size)[contested]
    starts = starts[contested]
    by_signature = np.argsort(signature, kind="stable")
    groups = np.split(by_signature, np.flatnonzero(np.diff(signature[by_signature])) + 1)
    for group in sorted(groups, key=lambda group: group[0]):
        entries = starts[group, None] + np.arange(lengths[group[0]])
        accesses = [run[i] for i in who[entries[0]].tolist()]
        yield AddressHistory(address[starts[group]], accesses, written[entries[0]], values[entries])


def writes(access: Access) -> Mask:
    if access.swapped is not None:
        return access.swapped
    return np.full(access.byte_offsets.size, access.kind != "load")


def stored(access: Access) -> Array:
    if access.values is None:
        return np.zeros(access.byte_offsets.size, f"u{access.width}")
    return np.ascontiguousarray(access.values)


def _unordered(
    history: AddressHistory, ordering: Ordering, hand_overs: list[HandOver]
) -> Iterator[tuple[Access, Access, int, bool]]:
    """Yield (first, second, address, stored the same value), up to the first harmful pair."""
    accesses, values = history.accesses, history.values
    # An access that misses an earlier one also misses any plain store that came between them,
    # and any later access of the same sort by the same program. So only these need checking:
    stores: list[int] = []  # the last plain store, and those of its value that it did not follow
    since: dict[tuple[bool, bool], dict[int, int]] = defaultdict(dict)  # by (writes, atomic)
    # Except that missing a store of the same value is harmless, and proves nothing. Then all
    # the accesses that are no such store are checked, and those are kept here for the next echo.
    dissent: list[int] | None = None

    def agree(a: int, b: int) -> bool:
        both_store = accesses[a].kind == accesses[b].kind == "store"
        return both_store and bool((values[:, a] == values[:, b]).all())

    def missed(earlier: list[int], now: int) -> list[int]:
        unordered = []
        for then in earlier:
            first, second = accesses[then], accesses[now]
            if not ordering.before(first, second):
                unordered.append(then)
            elif first.program != second.program and not agree(then, now):
                hand_overs.append(HandOver(first, second, history.addresses))
        return unordered

    for now, (access, is_write) in enumerate(zip(accesses, history.writes.tolist(), strict=True)):
        atomic = _is_atomic(access)
        plain_store = is_write and not atomic
        repeats = bool(stores) and agree(stores[-1], now)
        rivals = stores[-1:] if repeats else list(stores)
        for (other_writes, other_atomic), by_program in since.items():
            if (is_write or other_writes) and not (atomic and other_atomic):
                rivals += by_program.values()
        unordered = missed(rivals, now)
        if unordered and all(agree(then, now) for then in unordered):
            if dissent is None or not repeats:
                dissent = [then for then in range(now) if not agree(then, now)]
            unordered += missed(dissent, now)
        for then in unordered:
            address = history.addresses[(values[:, now] != values[:, then]).argmax()]
            yield accesses[then], access, int(address), agree(then, now)
            if not agree(then, now):
                return
        if plain_store and repeats:
            stores[-1:] = [*unordered, now]
        elif plain_store:
            stores, dissent = [*unordered, now], None
        else:
            since[is_write, atomic][access.program] = now
            if dissent is not None:
                dissent.append(now)
        if plain_store:
            since.clear()
