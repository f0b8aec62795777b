"""Cuts each access into requests: one instruction of one warp, with at least one live thread."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import SECTOR, WARP
from labkit.sim.internals.ir.outline import Instruction
from labkit.sim.memory import Ints
from labkit.sim.placement import OFF, Placement, addresses, lanes_of
from labkit.sim.profile.assembler import Assembler
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site

BANKS, _BANK_BYTES = 32, 4
_KINDS = {"ld": "load", "cp": "load", "st": "store", "atom": "atomic", "red": "atomic"}


@dataclass
class Line:
    """What one source line did to one tensor, over the whole launch."""

    site: Site
    kind: str  # "load", "store", "atomic", "shared add", or "TMA" and one of the first three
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
        if access.buffer.on_chip and access.kind == "load":
            continue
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
    return "shared add" if access.buffer.on_chip else _KINDS[instruction.opcode]


def _count_sectors(line: Line, starts: Ints, widths: list[int]) -> None:
    starts = np.sort(starts, axis=-1)
    line.requests += int((starts[..., -1] != OFF).sum())
    line.sectors += int(_distinct(starts // SECTOR).sum())
    line.bytes += int((_distinct(starts) * widths).sum())


def _distinct(rows: Ints) -> Ints:
    """How many values other than `OFF` each sorted row has, with repeats counted once."""
    counts: Ints = (np.diff(rows, axis=-1, prepend=OFF) != 0).sum(axis=-1)
    return counts


def banks_of(access: Access, instruction: Instruction) -> Ints:
    """The bank of each add to shared bins, or `OFF`: indexed by warp, thread and request."""
    bins = access.buffer
    copies = (*bins.shape, 1)[2]
    block = np.full(instruction.size, OFF)
    block[lanes_of(access)] = access.indices[1]
    thread = np.arange(len(instruction.threads))[:, None]
    chosen = np.where(instruction.threads[:, None], block[instruction.elements], OFF)
    words = (chosen * copies + thread % copies) * (bins.itemsize // _BANK_BYTES)
    # With int32 bins, a thread that has nothing to add adds 0 to a word of its own.
    idle = thread % WARP if bins.itemsize == 4 and not bins.tensor.is_floating_point() else OFF
    banks = np.where(chosen == OFF, idle, words % BANKS)
    return banks.reshape(-1, WARP, banks.shape[1])


def turns_at(banks: Ints) -> Ints:
    """By warp and request. Atomics on one bank take turns, even if they are on one address."""
    turns: Ints = (banks[..., None] == np.arange(BANKS)).sum(axis=1).max(axis=-1)
    return turns


def _count_bank_conflicts(line: Line, access: Access, instruction: Instruction) -> None:
    bins, banks = access.buffer, banks_of(access, instruction)
    turns = turns_at(banks)
    live = (banks != OFF).sum(axis=1)
    fewest = -(-live * bins.itemsize // (BANKS * _BANK_BYTES))  # 64-bit bins need two anyway
    line.requests += int((turns > 0).sum())
    line.bank_conflicts += int((turns - fewest).sum())
