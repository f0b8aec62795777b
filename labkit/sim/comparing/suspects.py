"""Ranks the lines that could have made a wrong element.

It takes there to be one faulty line. That line must have a part in every input that is read
wrongly, of a kind that fits the symptom, and is less likely if it also serves one that is read
rightly. A line with more arithmetic has more room for a mistake.
"""

import linecache
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from labkit.sim.comparing.evidence import Evidence, Fault, Symptom
from labkit.sim.comparing.patterns import Relation
from labkit.sim.findings import Finding
from labkit.sim.flow.replay import tape_of
from labkit.sim.flow.tracing import ProgramRun
from labkit.sim.internals.interpreter.tape import WEIGHT, Node, upstream
from labkit.sim.memory import TAG_SHIFT
from labkit.sim.source import Site

# How well a fault in each part fits each symptom. The parts are a load's address and its mask, the
# condition of a `tl.where`, a loop's bound or a branch, a store's address, and the launch.
_PARTS = "address", "mask", "condition", "bound", "destination", "launch"
_FIT: dict[Symptom, tuple[float, ...]] = {
    "misplaced": (1, 0.1, 0.1, 0.3, 0.4, 0.4),
    "masked off": (0.6, 1, 0.1, 0.3, 0.1, 0.2),
    "dropped": (0.6, 0.3, 1, 0.3, 0.2, 0.2),
    "unread": (0.8, 0.3, 0.1, 1, 0.2, 0.5),
    "surplus": (0.6, 1, 1, 0.6, 0.2, 0.2),
    "twice": (1, 0.3, 0.2, 1, 0.3, 0.4),
}
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_NO_PART = 0.02  # the fit of a line that has no part in an input
_CLEARED = 0.4  # for each input that is read rightly through an address that the line serves
_OTHER_AXIS = 0.4  # for a line that serves only axes along which nothing goes wrong
_NO_ARITHMETIC = {"move", "index", "cast_impl", "untraced"}

Lines = dict[str, set[Site]]  # by part


def rank(found: list[Evidence], findings: list[Finding], relation: Relation | None) -> list[Site]:
    scores: dict[Site, float] = defaultdict(float)
    behind = [*map(_runs, found)]
    room = _room_for_mistakes(runs := [run for each in behind for run in each])
    for evidence, its_runs in zip(found, behind, strict=True):
        for site, fit in _fits(evidence, its_runs).items():
            scores[site] += fit * room[site]
    ranked = sorted(scores, key=lambda site: (-scores[site], -site.line))
    # A warning about values has followed them from their origin to the result.
    warned = [f.site for f in findings if f.site and f.reaches and f.severity == "warning"]
    rest = _arithmetic(runs, relation) + [n.site for run in runs[::-1] for n in run.tape[::-1]]
    launches = [launch.site for launch in found[0].outcome.trace.launches if launch.site]
    lines = dict.fromkeys([*ranked[:2], *warned, *ranked, *rest, *launches])
    # Where labkit launches a reader's kernel, as in a task, the launch is not theirs to mend.
    return [site for site in lines if site not in launches or not site.file.startswith(_PACKAGE)]


def _fits(evidence: Evidence, runs: list[ProgramRun]) -> dict[Site, float]:
    """How well a fault on each line would explain the evidence."""
    if evidence.stored:
        last = [run for run in runs if run.launch is runs[-1].launch]
        return _fit(last, _accesses(last, "store"), evidence.stored)
    fits = _by_inputs(evidence, runs) if evidence.faults else {}
    selects = [node for run in runs for node in run.signals if node.op == "select"]
    for load in evidence.leaks:  # its `other` is wrong, or a later `tl.where` lets it through
        guards = [node.site for node in selects if load in upstream([node])]
        fits |= dict.fromkeys([load.site, *guards], 1.0)
    return fits


def _runs(evidence: Evidence) -> list[ProgramRun]:
    """The programs behind the element. If there are none, the first of each launch stands in."""
    if evidence.flow.runs:
        return evidence.flow.runs
    runs = []
    for launch in {each.kernel: each for each in evidence.outcome.trace.launches}.values():
        if tape := tape_of(launch, 0, [each for each in launch.accesses if each.program == 0]):
            runs.append(run := ProgramRun(launch, 0, tape))
            for store in (node for node in tape if node.op == "store"):
                run.add(store, np.ones((3, *store.data.shape)))
            run.unwind(0)
    return runs


def _by_inputs(evidence: Evidence, runs: list[ProgramRun]) -> dict[Site, float]:
    sources = _sources(evidence)

    def read_by(load: Node) -> set[str]:
        """Inputs may share a storage, as q, k and v often do."""
        start, inputs = load.accesses[0].buffer.address, evidence.outcome.inputs.items()
        return {name for name, each in inputs if each.data_ptr() == start} or sources[
            _storage(load)
        ]

    def accesses(name: str) -> tuple[list[ProgramRun], list[Node]]:
        """The loads of an input and of whatever is made from it on the way, and their programs."""
        loads = [node for node in _accesses(runs, "load") if name in read_by(node)]
        return [run for run in runs if not set(run.tape).isdisjoint(loads)] or runs, loads

    fits = [_fit(*accesses(name), fault) for name, fault in evidence.faults.items()]
    sound = [_parts(*accesses(name)) for name in evidence.sound]
    return {
        site: math.prod(fit.get(site, _NO_PART) for fit in fits) ** (1 / len(fits))
        * _CLEARED ** sum(site in each["address"] | each["destination"] for each in sound)
        for site in set().union(*fits)
    }


def _sources(evidence: Evidence) -> dict[int, set[str]]:
    """By a storage's address, the inputs that its values come from."""
    sources: dict[int, set[str]] = defaultdict(set)
    for name, tensor in evidence.outcome.inputs.items():
        sources[tensor.untyped_storage().data_ptr()].add(name)
    for step in evidence.flow.steps:
        if isinstance(step, ProgramRun):
            for store in _accesses([step], "store"):
                values = upstream(store.operands[2:])
                read = [_storage(node) for node in values if node.op == "load" and node.accesses]
                sources[_storage(store)].update(*(sources[each] for each in read))
        else:
            for written in step.wrote:
                read = [each.untyped_storage().data_ptr() for each in step.reads]
                sources[written.untyped_storage().data_ptr()].update(*(sources[r] for r in read))
    return sources


def _storage(node: Node) -> int:
    return int(node.accesses[0].buffer.tensor.untyped_storage().data_ptr())


def _accesses(runs: list[ProgramRun], op: str) -> list[Node]:
    """All the loads of these programs, or those of their stores that the element came through."""
    nodes = ((run, node) for run in runs for node in run.tape if node.op == op and node.accesses)
    return [node for run, node in nodes if op == "load" or node in run.signals]


def _parts(runs: list[ProgramRun], accesses: list[Node]) -> Lines:
    weighty = [n for run in runs for n, signal in run.signals.items() if signal[WEIGHT].any()]
    selects, stores = [n for n in weighty if n.op == "select"], _accesses(runs, "store")
    steering = [node for run in runs for node in run.tape if node.op == "steer"]
    sites = {node.site for node in accesses}
    return {
        "address": _lines(accesses, 0),
        "mask": _lines(accesses, 1),
        "condition": _lines(selects, 0),
        "bound": _lines([each for each in steering if _governs(each.site, sites)], 0),
        "destination": _lines(stores, 0),
        "launch": {site for run in runs if run.launch.site for site in _launching(run.launch.site)},
    }


def _governs(steering: Site, sites: set[Site]) -> bool:
    """Whether a loop may have one of these lines in it. A branch may return, so it governs all."""
    if not sites or steering.text.startswith(("if", "elif")):
        return True
    first, *rest = linecache.getlines(steering.file)[steering.line - 1 :] or [""]
    indent = " " * (len(first) - len(first.lstrip()) + 1)
    end = steering.line + len([*takewhile(lambda t: t.startswith(indent) or not t.strip(), rest)])
    return any(s.function != steering.function or steering.line <= s.line <= end for s in sites)


def _lines(nodes: Iterable[Node], operand: int) -> set[Site]:
    """The lines of some nodes, and of all that went into one of their operands."""
    nodes = list(nodes)
    return {node.site for node in (*nodes, *upstream(each.operands[operand] for each in nodes))}


def _fit(runs: list[ProgramRun], accesses: list[Node], fault: Fault) -> dict[Site, float]:
    fit: dict[Site, float] = defaultdict(float)
    parts = _parts(runs, accesses)
    for part, weight in zip(_PARTS, _FIT[fault.symptom], strict=True):
        for site in parts[part]:
            fit[site] = max(fit[site], weight)
    for site, strides in _axes_served(runs[:1], accesses).items():
        is_index = all(site != access.site for access in accesses)
        if is_index and fault.strides and strides.isdisjoint(fault.strides):
            fit[site] *= _OTHER_AXIS
    return fit


def _axes_served(runs: list[ProgramRun], accesses: list[Node]) -> dict[Site, set[int]]:
    """For each line, the strides of the axes along which its values move these accesses.

    They come from the derivative of one lane's offset by each value that went into it.
    """
    served: dict[Site, set[int]] = defaultdict(set)
    for run in runs:
        for access in {node.site: node for node in accesses if node in run.signals}.values():
            buffer, again = access.accesses[0].buffer, ProgramRun(run.launch, run.program, run.tape)
            for step in (each for each in upstream(access.operands[:1]) if each.op == "addptr"):
                is_own = step.data.item(0) >> TAG_SHIFT == buffer.pointer >> TAG_SHIFT
                if is_own and (offset := step.operands[1]):
                    again.add(offset, np.eye(1, offset.data.size).repeat(3, 0))
            again.unwind(0)
            strides = sorted(s for s, n in zip(buffer.strides, buffer.shape, strict=True) if n > 1)
            for node, signal in again.signals.items():
                if below := [s for s in strides if s <= round(abs(signal[WEIGHT]).max())]:
                    served[node.site].add(below[-1] * buffer.itemsize)
    return served


def _room_for_mistakes(runs: list[ProgramRun]) -> dict[Site, float]:
    kinds: dict[Site, set[str]] = defaultdict(set)
    for node in (node for run in runs for node in run.tape):
        kinds[node.site] |= {node.op} - _NO_ARITHMETIC
    room = {site: 0.6 + 0.1 * min(len(ops), 4) if ops else 0.3 for site, ops in kinds.items()}
    return defaultdict(lambda: 0.6, room)


def _arithmetic(runs: list[ProgramRun], relation: Relation | None) -> list[Site]:
    """The lines that computed the value: first those that could make the relation, latest first."""
    weighty = [
        n for run in runs for n in run.tape if n in run.signals and run.signals[n][WEIGHT].any()
    ]
    fitting = {
        "factor": ("multiply", "divide"),
        "offset": ("add", "subtract"),
        "rounding": ("cast_impl", "dot"),
    }.get(relation.kind if relation else "", ())
    computing = [
        n for n in weighty[::-1] if n.op not in {*_NO_ARITHMETIC, "load", "store"} - {*fitting}
    ]
    return [node.site for node in sorted(computing, key=lambda node: node.op not in fitting)]


def _launching(site: Site) -> Iterator[Site]:
    """A launch's line, and the one that works out its grid if that has a name."""
    yield site
    name = site.text.partition("[")[2].partition("]")[0]
    for line in range(site.line - 1, max(site.line - 20, 0), -1) if name.isidentifier() else ():
        if (text := linecache.getline(site.file, line).strip()).startswith(f"{name} = "):
            yield replace(site, line=line, text=text)
            return
