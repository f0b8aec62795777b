"""Cuts each access into requests: one instruction of one warp, with at least one live thread."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import SECTOR, WARP
from labkit.sim.internals.ir.outline import Instruction
from labkit.sim.memory import Ints
from labkit.sim.placement import OFF, Placement, addresses
from labkit.sim.profile.assembler import Assembler
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site

BANKS, _BANK_BYTES = 32, 4
_KINDS = {"ld": "load", "cp": "load", "st": "store", "atom": "atomic", "red": "atomic"}


@dataclass
class Line:
    """What one source line did to one tensor, over the whole launch."""

    site: Site
    kind: str  # "load", "store", "atomic"; "TMA" and one of those; "shared add", load or store
    argument: str
    requests: int = 0
    sectors: int = 0
    bytes: int = 0  # wanted. Those that several threads of a request want count once
    vector_bytes: int = 0  # what a thread moves at once: the width that carries the most
    atomics: int = 0  # lanes
    longest_queue: int = 0  # the most of those on one address
    bank_conflicts: int = 0  # the turns that its requests take, beyond one each
    exact: bool = True  # not if the compiler has merged its loads with others, or copied them
    widths: Counter[int] = field(default_factory=Counter, repr=False, compare=False)
    samples: dict[int, tuple[Access, Instruction]] = field(
        default_factory=dict, repr=False, compare=False
    )  # for each width, the access that had the most live lanes

    @property
    def wanted(self) -> float:
        """The share of the bytes moved that were asked for."""
        return self.bytes / (self.sectors * SECTOR) if self.sectors else 1.0

    @property
    def load_requests(self) -> int:
        return self.requests * (self.kind == "load")

    @property
    def load_sectors(self) -> int:
        return self.sectors * (self.kind == "load")

    @property
    def store_requests(self) -> int:
        return self.requests * (self.kind == "store")

    @property
    def store_sectors(self) -> int:
        return self.sectors * (self.kind == "store")


def count(launch: LaunchRecord, placement: Placement) -> list[Line]:
    lines: dict[tuple[Site, str, str], Line] = {}
    targets: dict[object, list[Ints]] = defaultdict(list)  # of each line's atomics
    assembler = Assembler(launch, placement)
    # Pointers into several tensors make several accesses, of one step.
    for _, group in itertools.groupby(launch.accesses, key=lambda access: access.step):
        access, *_ = parts = list(group)
        if access.buffer.is_bins and access.kind == "load":
            continue  # labkit.language reads its bins in a way that nobody can tune
        for instruction in placement.instructions(access, hoisted=False):
            key = access.site, _kind(access, instruction), ", ".join(a.argument for a in parts)
            line = lines.setdefault(key, Line(*key))
            if instruction.path == "tma":
                line.bytes += access.bytes
                continue
            if access.buffer.on_chip:
                _count_bank_conflicts(line, access, instruction)
            else:
                starts, widths = assembler.remake(
                    addresses(parts, instruction), instruction, access
                )
                _count_sectors(line, starts, widths)
                line.exact &= assembler.is_exact(instruction, access)
            line.widths[instruction.width] += access.bytes
            sample = line.samples.setdefault(instruction.width, (access, instruction))
            if access.byte_offsets.size > sample[0].byte_offsets.size:
                line.samples[instruction.width] = access, instruction
            if line.kind in ("atomic", "shared add"):
                targets[key] += [a.addresses for a in parts]
    for key, line in lines.items():
        line.vector_bytes = max(line.widths, key=line.widths.__getitem__, default=0)
        if key in targets:
            hits = np.unique(np.concatenate(targets[key]), return_counts=True)[1]
            line.atomics, line.longest_queue = int(hits.sum()), int(hits.max(initial=0))
    first_use = {a.site: a.place.calls for a in reversed(launch.accesses)}
    return sorted(lines.values(), key=lambda line: first_use[line.site])


def _kind(access: Access, instruction: Instruction) -> str:
    if instruction.path == "tma":
        return f"TMA {access.kind}"
    if access.buffer.on_chip:
        return "shared add" if access.kind == "atomic" else f"shared {access.kind}"
    return _KINDS[instruction.opcode]


def _count_sectors(line: Line, starts: Ints, widths: list[int]) -> None:
    starts = np.sort(starts, axis=-1)
    line.requests += int((starts[..., -1] != OFF).sum())
    line.sectors += int(_distinct(starts // SECTOR).sum())
    line.bytes += int((_distinct(starts) * widths).sum())


def _distinct(rows: Ints) -> Ints:
    """How many values other than `OFF` each sorted row has, with repeats counted once."""
    counts: Ints = (np.diff(rows, axis=-1, prepend=OFF) != 0).sum(axis=-1)
    return counts


def _words(access: Access, instruction: Instruction) -> Ints:
    """The first word of each thread's access to shared memory, or `OFF`."""
    assert access.spread
    block = access.byte_offsets if access.block is None else access.block.ravel()
    on = np.ones(block.size, bool) if access.mask is None else access.mask
    if access.spread.threads is not None:  # with those that add nothing, which take a turn too
        on = access.spread.threads.repeat(access.spread.vector)
    row = access.program * access.buffer.strides[0] * access.buffer.itemsize
    words = np.where(on, (block - row) // _BANK_BYTES, OFF)
    words = words[instruction.elements[:, :: access.spread.vector]]
    return words.reshape(-1, WARP, words.shape[1])


def banks_of(access: Access, instruction: Instruction) -> Ints:
    """The bank of each access to shared memory, or `OFF`: indexed by warp, thread and request."""
    words = _words(access, instruction)
    return np.where(words == OFF, OFF, words % BANKS)


def turns_at(banks: Ints) -> Ints:
    """By warp and request. Atomics on one bank take turns, even if they are on one address."""
    turns: Ints = (banks[..., None] == np.arange(BANKS)).sum(axis=1).max(axis=-1)
    return turns


def _count_bank_conflicts(line: Line, access: Access, instruction: Instruction) -> None:
    words = np.sort(_words(access, instruction), axis=1)
    if access.kind != "atomic":  # threads that load or store one word do so together
        words = np.where(np.diff(words, axis=1, prepend=OFF) == 0, OFF, words)
    turns = turns_at(np.where(words == OFF, OFF, words % BANKS))
    live = (words != OFF).sum(axis=1)
    fewest = -(-live * instruction.width // (BANKS * _BANK_BYTES))  # wide ones need more anyway
    line.requests += int((turns > 0).sum())
    line.bank_conflicts += int((turns - fewest).sum())
