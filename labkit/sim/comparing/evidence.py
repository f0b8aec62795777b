"""The inputs that reached a wrong element in the kernels, against those that it needs."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from labkit.sim.access import Access
from labkit.sim.comparing import needs
from labkit.sim.comparing.calls import Call, Outcome
from labkit.sim.comparing.patterns import writers_of
from labkit.sim.flow.tracing import Flow
from labkit.sim.internals.fake_gpu import unseen
from labkit.sim.internals.interpreter.tape import COUNTS, SEEN, WEIGHT, Node, Signal
from labkit.sim.memory import Index, Ints, Mask, addresses_of, along, region

Symptom = Literal["misplaced", "masked off", "dropped", "unread", "surplus", "twice"]

_NEGLIGIBLE = 1e-5  # of the largest weight: less may be what is left of two that cancel
_WHY_MISSING = {
    "masked off": ": lanes point there, with their mask off",
    "dropped": ": that is loaded, and then left out",
}


class Fault(NamedTuple):
    symptom: Symptom
    text: str
    # A fault in one input changes the weights of those that it is multiplied by. One that could
    # be such an echo has a higher rank, and only the faults of the lowest rank are kept.
    rank: int = 0
    strides: frozenset[int] = frozenset()  # of the tensor's axes along which it goes wrong


@dataclass
class Evidence:
    outcome: Outcome
    index: Index
    flow: Flow  # of the element, or of the nearest that is written to one that is not
    stored: Fault | None = None  # in storing the element, or one in a tensor on the way to it
    faults: dict[str, Fault] = field(default_factory=dict)  # by input
    sound: list[str] = field(default_factory=list)  # the inputs that are read as they should be
    leaks: list[Node] = field(default_factory=list)  # the loads whose `other` counts in the element

    @property
    def names_a_fault(self) -> bool:
        return bool(self.stored or self.faults or self.leaks)

    def lines(self) -> list[str]:
        found = [fault.text for fault in (*self.faults.values(), self.stored) if fault]
        for site in dict.fromkeys(node.site for node in self.leaks):
            found.append(f"Masked lanes of the load at {site.name} count in it, with their other=.")
        if self.sound:
            found.append(f"It reads the elements of {', '.join(self.sound)} that it needs.")
        return found


def gather(
    outcome: Outcome, key: str, reference: Call, their_key: str, index: Index, wrong: Mask
) -> Evidence:
    trace, tensor = outcome.trace, outcome.results[key]
    with unseen():
        if writers_of(tensor, trace).programs[index] < 0:
            return _unwritten(outcome, index, tensor, wrong, "it")
        flow = Flow(trace.launches, trace.operations, tensor, index)
    evidence, needed = Evidence(outcome, index, flow), needs.of(reference, their_key, index)
    with unseen():
        _weigh(evidence, needed, bool(tensor[index].isfinite()))
        if any(fault.symptom == "unread" for fault in evidence.faults.values()):
            for blank, used in flow.blanks:  # such as partial sums that kept their zeros
                writers = writers_of(blank, trace)
                if (gaps := used & (writers.programs < 0)).any():
                    what = f"{region('', gaps)} of a tensor on its way"
                    return replace(
                        _unwritten(outcome, index, blank, gaps, what), faults=evidence.faults
                    )
    return evidence


def _weigh(evidence: Evidence, needed: dict[str, needs.Need], is_finite: bool) -> None:
    flow, inputs = evidence.flow, evidence.outcome.inputs
    loads = [a for run in flow.runs for n in run.tape if n.op == "load" for a in n.accesses]
    signals = {name: flow.signal_of(inputs[name]) for name in needed}
    weights = [need.weights for need in needed.values() if need.weights is not None]
    floor = _NEGLIGIBLE * max((abs(each).max(initial=0) for each in weights), default=0)
    faults = {}
    for name, need in needed.items():
        at = addresses_of(inputs[name])
        if fault := _fault(name, need, signals[name], floor, flow, at, loads, is_finite):
            faults[name] = fault
        elif flow.is_complete and (need.elements & (signals[name][SEEN] > 0)).any():
            evidence.sound.append(name)
    rank = min((fault.rank for fault in faults.values()), default=math.inf)
    if rank > 0:
        evidence.leaks = [n for run in flow.runs for n, s in run.signals.items() if _leaks(n, s)]
    evidence.faults = {name: fault for name, fault in faults.items() if fault.rank == rank}


def _fault(
    name: str,
    need: needs.Need,
    signal: Signal,
    floor: float,
    flow: Flow,
    addresses: Ints,
    loads: list[Access],
    is_finite: bool,
) -> Fault | None:
    """The weights of an element that is not finite mean nothing, and so are not compared."""
    ours, theirs, seen = np.nan_to_num(signal[WEIGHT], nan=np.inf), need.weights, signal[SEEN] > 0
    needed = need.elements if theirs is None else abs(theirs) > floor
    missing = needed & ~seen & flow.is_complete
    # Perturbing may miss what an element needs, so then a surplus counts only beside a lack.
    surplus = seen & missing.any() if theirs is None else (abs(ours) > 10 * floor) & flow.is_exact
    ratios, both = np.ones(needed.shape), needed & seen
    surplus = surplus & ~need.elements & (not (need.is_partial and both.any()))
    if theirs is not None and flow.is_exact and flow.is_complete and is_finite:
        ratios = np.where(both, ours / np.where(needed, theirs, 1), 1)
    twice = both & _are_multiples(ratios, both)
    counted = f"It counts {region(name, twice)} more than once." if twice.any() else ""
    if missing.any() and surplus.any():
        text = f"It reads {region(name, surplus)} in place of {region(name, missing)}."
        return Fault("misplaced", text, 0, _strides(addresses, missing, surplus))
    if missing.any():
        selects = any(node.op == "select" for run in flow.runs for node in run.signals)
        symptom = _why_missing(addresses[missing], loads, selects)
        text = (
            f"It needs {region(name, missing)}, and does not get it{_WHY_MISSING.get(symptom, '')}."
        )
        strides = _strides(addresses, missing, needed)
        return Fault("twice" if counted else symptom, f"{text} {counted}".strip(), 0, strides)
    if surplus.any():
        return Fault("surplus", f"It reads {region(name, surplus)}, which it does not need.", 1)
    if counted and (needed & ~twice).any():
        return Fault("twice", counted, 1)
    if (idle := needed & (ratios == 0)).any():
        return Fault("dropped", f"It needs {region(name, idle)}, which has no effect on it.", 2)
    if (odd := abs(ratios - 1) > 1e-2).any() and theirs is not None:
        if np.allclose(np.sort(ours, None), np.sort(theirs, None), 1e-3, floor):
            return Fault("misplaced", f"It reads {region(name, needed)}, but in another order.", 2)
        if 4 * odd.sum() <= needed.sum():
            return Fault("misplaced", f"Only {region(name, odd)} weighs other than it should.", 3)
    if theirs is None and not need.is_partial:  # an integer has no weight that could be doubled
        shared = both & _have_several_readers(addresses, loads)
        if shared.any() and (both & ~shared).any():
            text = f"Several programs read {region(name, shared)}, so that may count twice."
            return Fault("twice", text, 3)
    return None


def _have_several_readers(addresses: Ints, loads: list[Access]) -> Mask:
    readers: dict[int, Mask] = {}
    for load in loads:
        readers[load.program] = np.isin(addresses, load.addresses) | readers.get(
            load.program, False
        )
    return np.asarray(sum(readers.values()) > 1)


def _strides(addresses: Ints, some: Mask, others: Mask) -> frozenset[int]:
    """In bytes, for the axes along which two sets of a tensor's elements differ."""
    axes = [axis for axis in range(some.ndim) if (along(some, axis) != along(others, axis)).any()]
    return frozenset(int(np.diff(addresses, axis=axis).flat[0]) for axis in axes)


def _are_multiples(ratios: Signal, among: Mask) -> Mask:
    """The ratios that are 2, 3 and so on times the usual one, if most are whole multiples of it."""
    for usual in (1, *np.sort(ratios[among & (ratios > 0)])[:2]):
        times = ratios / usual
        is_whole = among & (abs(times - times.round()) < 1e-3)
        if (is_whole & (times.round() == 1)).any() and is_whole.sum() > 0.75 * among.sum():
            return np.asarray(is_whole & (times > 1.5))
    return np.zeros(among.shape, bool)


def _why_missing(addresses: Ints, accesses: list[Access], selects: bool = False) -> Symptom:
    """What holds for all of them. Any few may lie under another row's lanes by chance."""
    on = np.concatenate([np.zeros(0, np.int64), *(access.addresses for access in accesses)])
    if np.isin(addresses, on).all():  # if no `tl.where` drops them, they are for other elements
        return "dropped" if selects else "unread"
    off = [
        access.block.ravel()[~access.mask] + access.buffer.address
        for access in accesses
        if access.block is not None and access.mask is not None
    ]
    return "masked off" if np.isin(addresses, np.concatenate([on, *off])).all() else "unread"


def _leaks(node: Node, signal: Signal) -> bool:
    mask = node.accesses[0].mask if node.op == "load" and node.accesses else None
    return mask is not None and bool((signal[COUNTS] * signal[WEIGHT]).ravel()[~mask].any())


def _unwritten(outcome: Outcome, index: Index, tensor: Tensor, wanted: Mask, what: str) -> Evidence:
    trace, addresses = outcome.trace, addresses_of(tensor)
    written = writers_of(tensor, trace).programs >= 0
    writes = [a for launch in trace.launches for a in launch.accesses if a.kind != "load"]
    symptom = _why_missing(gaps := addresses[wanted & ~written], writes)
    why = "Lanes point there, with their mask off." if symptom == "masked off" else ""
    if symptom == "unread" and any(each.kind == "same-value" for each in trace.all_findings):
        symptom, why = "misplaced", "Others are written by several programs."
    distances = np.where(written, abs(addresses - gaps[0]), np.inf)
    nearest = tuple(int(i) for i in np.unravel_index(distances.argmin(), distances.shape))
    flow = Flow(trace.launches, trace.operations, tensor, nearest)
    strides = _strides(addresses, wanted & ~written, np.ones_like(written))
    fault = Fault(symptom, f"No program writes {what}. {why}".strip(), 0, strides)
    return Evidence(outcome, index, flow, fault)
