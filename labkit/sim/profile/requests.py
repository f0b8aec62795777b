"""Cuts each access into requests: one instruction of one warp, with at least one live thread."""

import itertools
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from labkit.sim.access import Access
from labkit.sim.cards import CACHE_LINE, SECTOR, WARP
from labkit.sim.internals.interpreter.contract import Place
from labkit.sim.internals.ir.outline import LOADED, Instruction
from labkit.sim.memory import Ints
from labkit.sim.placement import OFF, Placement, addresses, block_size
from labkit.sim.profile.assembler import Assembler
from labkit.sim.profile.weights import Weights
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
    sectors: int = 0  # of each request, added up
    distinct: int = 0  # sectors, each counted once however often it is asked for
    bytes: int = 0  # wanted. Those that several threads of a request want count once
    vector_bytes: int = 0  # what a thread moves at once: the width that carries the most
    atomics: int = 0  # lanes
    longest_queue: int = 0  # the most of those on one address
    bank_conflicts: int = 0  # the turns that its requests take, beyond one each
    retries: bool = False  # whether it adds floats in shared memory, by compare-and-swap
    exact: bool = True  # not if the compiler has merged its loads with others, or copied them
    lanes: float = field(default=0, repr=False)  # of its blocks, and how many of those were off
    masked: float = field(default=0, repr=False)
    share: dict[str, float] = field(default_factory=dict, repr=False, compare=False)  # of `Work`
    places: set[Place] = field(default_factory=set, repr=False, compare=False)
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


@dataclass
class Requests:
    """What the requests from one place in a kernel add up to, over the whole launch."""

    kind: str  # "load", "store" or "atomic"
    is_cached: bool  # whether it is a load that L1 may serve
    is_gathered: bool  # whether its addresses come from memory
    returns: bool  # whether it is an atomic whose thread waits for the answer
    is_single: bool  # whether each thread makes one request for its part of the block
    times: float = 0  # that a program makes it
    sectors: float = 0
    cache_lines: float = 0
    bank_turns: float = 0  # L1 is made of banks, as shared memory is
    atomic_turns: float = 0  # one for each sector, and one more for each repeat of an address


def count(
    launch: LaunchRecord, placement: Placement, weights: Weights
) -> tuple[list[Line], dict[Place, Requests]]:
    lines: dict[tuple[Site, str, str], Line] = {}
    places: dict[Place, Requests] = {}
    targets: dict[object, list[Access]] = defaultdict(list)  # of each line's atomics
    assembler = Assembler(launch, placement)
    # Pointers into several tensors make several accesses, of one step.
    for _, group in itertools.groupby(launch.accesses, key=lambda access: access.step):
        access, *_ = parts = list(group)
        weight = weights.of_access(access)
        if not weight or (access.buffer.is_bins and access.kind == "load"):
            continue  # labkit.language reads its bins in a way that nobody can tune
        for instruction in placement.instructions(access, hoisted=False):
            key = access.site, _kind(access, instruction), ", ".join(a.argument for a in parts)
            line = lines.setdefault(key, Line(*key))
            line.places.add(access.place)
            line.lanes += weight * (size := block_size(access))
            line.masked += weight * (size - sum(a.byte_offsets.size for a in parts))
            if access.buffer.on_chip:
                _count_bank_conflicts(line, access, instruction, weight)
                line.retries = access.kind == "atomic" and access.buffer.tensor.is_floating_point()
            else:
                if not (made := places.get(access.place)):
                    made = places[access.place] = _no_requests(access, instruction)
                made.times += weight * (not access.spread)  # inline PTX may make several
                if instruction.path == "tma":
                    _count_tile(made, line, access, weight)
                    continue
                starts, widths = assembler.remake(
                    addresses(parts, instruction), instruction, access
                )
                _count_sectors(made, line, starts, widths, weight)
                line.exact &= assembler.is_exact(instruction, access)
            line.widths[instruction.width] += access.bytes
            sample = line.samples.setdefault(instruction.width, (access, instruction))
            if access.byte_offsets.size > sample[0].byte_offsets.size:
                line.samples[instruction.width] = access, instruction
            if line.kind in ("atomic", "shared add"):
                targets[key] += parts
                line.atomics += round(weight * sum(a.byte_offsets.size for a in parts))
    for key, line in lines.items():
        line.vector_bytes = max(line.widths, key=line.widths.__getitem__, default=0)
        if key in targets:
            share = busiest_share(targets[key], targets[key][0].width, weights)
            line.longest_queue = round(line.atomics * share)
    first_use = {a.site: a.place.calls for a in reversed(launch.accesses)}
    return sorted(lines.values(), key=lambda line: first_use[line.site]), places


def _no_requests(access: Access, instruction: Instruction) -> Requests:
    return Requests(
        access.kind,
        is_cached=access.kind == "load" and instruction.is_cached,
        is_gathered=LOADED in instruction.address_inputs,
        returns=bool(access.order and access.order.acquires),
        is_single=instruction.requests == 1,
    )


def busiest_share(atomics: list[Access], size: int, weights: Weights) -> float:
    """The share of some atomics that go to the busiest piece of memory of `size` bytes.

    In a sample, a piece may be hit twice by chance. So it counts only if many programs hit it, and
    otherwise all pieces are taken to be equally busy, as often as two programs meet.
    """
    by_program = defaultdict(list)
    for access in atomics:
        by_program[access.program].append(access.gpu_addresses // size)
    own = [np.unique(np.concatenate(each), return_counts=True) for each in by_program.values()]
    pieces, counts = map(np.concatenate, zip(*own, strict=True))
    piece = np.unique(pieces, return_inverse=True)[1]
    hits, programs, total = np.bincount(piece, counts), np.bincount(piece), max(counts.sum(), 1)
    if weights.programs is None or not hits.size:
        return float(hits.max(initial=0) / total)
    # If all programs are as skewed as these, the pieces that they span are at least this busy.
    skew = statistics.median(each.max() / each.mean() for _, each in own if each.size)
    least = float(skew / (np.ptp(pieces) + 1))
    if programs.max() < min(len(own), 4):
        return least
    pairs = total**2 - sum(each.sum() ** 2 for _, each in own)
    meeting = ((hits**2).sum() - (counts**2).sum()) / max(pairs, 1)
    most = hits[programs > len(own) / 2].max(initial=0)
    return float(max(least, meeting, (most - 4 * most**0.5) / total))


def _kind(access: Access, instruction: Instruction) -> str:
    if instruction.path == "tma":
        return f"TMA {access.kind}"
    if access.buffer.on_chip:
        return "shared add" if access.kind == "atomic" else f"shared {access.kind}"
    return _KINDS[instruction.opcode]


def _count_sectors(
    made: Requests, line: Line, starts: Ints, widths: list[int], weight: float
) -> None:
    starts = np.sort(starts, axis=-1)
    different, sectors = _distinct(starts), _distinct(starts // SECTOR).sum()
    line.requests += round(weight * (different > 0).sum())
    line.sectors += round(weight * sectors)
    line.bytes += round(weight * (different * widths).sum())
    made.sectors += weight * sectors
    made.cache_lines += weight * _distinct(starts // CACHE_LINE).sum()
    made.bank_turns += weight * bank_turns(starts.reshape(-1, WARP), max(widths, default=0))
    if made.kind == "atomic":
        made.atomic_turns += weight * (sectors + (starts != OFF).sum() - different.sum())


def bank_turns(starts: Ints, width: int) -> int:
    """The turns that requests take, given a sorted row for each. A bank gives one word a turn."""
    width = max(width, _BANK_BYTES)
    words, banks = starts // width, BANKS * _BANK_BYTES // width
    request, thread = np.nonzero(np.diff(words, prepend=OFF))
    hits = np.bincount(request * banks + words[request, thread] % banks, None, len(words) * banks)
    return int(hits.reshape(-1, banks).max(axis=1).sum())


def _count_tile(made: Requests, line: Line, access: Access, weight: float) -> None:
    """The TMA fetches a whole tile, and makes no requests to L1."""
    line.bytes += round(weight * access.bytes)
    made.sectors += weight * (sectors := access.pieces(SECTOR).size)
    made.cache_lines += weight * access.pieces(CACHE_LINE).size
    made.atomic_turns += weight * sectors * (made.kind == "atomic")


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


def _count_bank_conflicts(
    line: Line, access: Access, instruction: Instruction, weight: float
) -> None:
    words = np.sort(_words(access, instruction), axis=1)
    if access.kind != "atomic":  # threads that load or store one word do so together
        words = np.where(np.diff(words, axis=1, prepend=OFF) == 0, OFF, words)
    turns = turns_at(np.where(words == OFF, OFF, words % BANKS))
    live = (words != OFF).sum(axis=1)
    fewest = -(-live * instruction.width // (BANKS * _BANK_BYTES))  # wide ones need more anyway
    line.requests += round(weight * (turns > 0).sum())
    line.bank_conflicts += round(weight * (turns - fewest).sum())
