"""The pairs of accesses that could race within a program, found with no compiler.

They touch one address, one of them writes, not both are atomic, and no `tl.debug_barrier()` lies
between them. Most launches have none.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from labkit.sim.access import Access
from labkit.sim.memory import Ints, Mask
from labkit.sim.races import programs
from labkit.sim.record import LaunchRecord


class Pair(NamedTuple):
    """Two accesses in the order of the source, and which of their live lanes meet where."""

    first: Access
    second: Access
    first_lanes: Ints
    second_lanes: Ints
    addresses: Ints


def within_programs(launch: LaunchRecord) -> Iterator[Pair]:
    # A barrier does not wait for a descriptor store, so with one of those any pair may matter.
    descriptors = any(access.by_descriptor for access in launch.accesses)
    stretches = defaultdict(list)
    for access in launch.accesses:
        anywhere = descriptors and not access.buffer.on_chip
        stretches[access.program, -1 if anywhere else access.barriers].append(access)
    for stretch in stretches.values():
        for run in programs.overlapping(stretch):
            if (
                len(run) > 1
                and any(a.kind != "load" for a in run)
                and not all(a.order for a in run)
            ):
                for pair in among(run):
                    if pair.first.by_descriptor or pair.first.barriers == pair.second.barriers:
                        yield pair


def among(run: list[Access]) -> Iterator[Pair]:
    """Each touch of an address, with the write before it and the write after it."""
    run = sorted(run, key=lambda access: access.step)
    cell, address, who, order = programs.by_address(run)
    if (address[1:] > address[:-1]).all():
        return
    lane = np.concatenate([np.arange(a.byte_offsets.size).repeat(a.width // cell) for a in run])[
        order
    ]
    writes = np.concatenate([programs.writes(a).repeat(a.width // cell) for a in run])[order]
    atomic = np.array([access.order is not None for access in run])[who]
    stores = np.array([access.kind == "store" for access in run])[who]

    # An atomic can only meet a plain write, which other atomics may hide.
    entry = np.arange(address.size)
    before = np.where(atomic, _last(writes & ~atomic), _last(writes))
    after = np.where(atomic, _next(writes & ~atomic), _next(writes))
    first, second = np.concatenate([before, entry]), np.concatenate([entry, after])
    met = (first >= 0) & (second < address.size)
    first, second = first[met], second[met]
    met = (address[first] == address[second]) & (who[first] != who[second])
    first, second = first[met], second[met]
    if (both := stores[first] & stores[second]).any():  # storing one value twice does no harm
        values = np.concatenate([programs.stored(a).view(f"u{cell}") for a in run])[order]
        met = ~both | (values[first] != values[second])
        first, second = first[met], second[met]

    couple = who[first].astype(np.int64) * len(run) + who[second]
    by_couple = np.argsort(couple, kind="stable")
    for group in np.split(by_couple, np.flatnonzero(np.diff(couple[by_couple])) + 1):
        if group.size:
            a, b = first[group], second[group]
            yield Pair(run[who[a[0]]], run[who[b[0]]], lane[a], lane[b], address[a])


def _last(marked: Mask) -> Ints:
    """For each position, the nearest marked one before it, or -1."""
    upto = np.maximum.accumulate(np.where(marked, np.arange(marked.size), -1))
    return np.concatenate([[-1], upto[:-1]])


def _next(marked: Mask) -> Ints:
    """For each position, the nearest marked one after it, or the length."""
    return marked.size - 1 - _last(marked[::-1])[::-1]
