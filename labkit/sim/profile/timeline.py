"""Follows one warp through the machine code, as if its program had an SM to itself.

That gives how long one program takes, and how many cycles it keeps each unit of the SM busy.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

from labkit.sim.cards import WARP
from labkit.sim.internals.ir.assembly import Sass
from labkit.sim.profile import banks
from labkit.sim.profile.runs import Runs
from labkit.sim.rates import Rates

SCHEDULERS = 4  # of one SM. Each issues one instruction a cycle, and has its own arithmetic units
L1_BYTES = 128  # a cycle: L1 and shared memory are one memory, with one path to the threads

_UNITS = {
    opcode: unit
    for unit, opcodes in {
        "float32": "FFMA FMUL FADD",
        "16-bit float": "HFMA2 HADD2 HMUL2",
        "integer multiply": "IMAD IDP",
        "integer and logic": "IADD3 LOP3 SHF LEA ISETP FSETP HSETP2 SEL FSEL PRMT IABS IMNMX "
        "VIMNMX FMNMX HMNMX2 F2FP I2FP SGXT P2R R2P PLOP3",
        "special function and conversion": "MUFU F2F F2I I2F FRND POPC FLO BREV FCHK",
        "float64": "DFMA DMUL DADD DSETP",
    }.items()
    for opcode in opcodes.split()
}
_SHARED = {"LDS", "STS", "LDSM", "STSM", "SHFL", "ATOMS", "REDUX", "MATCH"}
_PRODUCT = re.compile(r"(\w)G?MMA\.(?:(\d+)x(\d+)x(\d+)|(16|8)(8)(\d+))")


class Cost(NamedTuple):
    """What one run of an access's instruction, by one warp, costs on average."""

    l1_cycles: float = 0
    link_cycles: float = 0
    latency: float = 0  # cycles


def tensor_work(each: Sass) -> tuple[float, float]:
    """A warp's FLOPs, weighed as float16 ones, and the bytes that they read from shared memory."""
    if not (found := _PRODUCT.match(each.name)):
        return 0, 0
    m, n, k = (int(size) for size in found.groups()[1:] if size)
    width = {"I": 1, "Q": 1, "D": 32}.get(found[1], 4 if "TF32" in each.name else 2)
    if "GMMA" not in each.opcode:
        return m * n * k * width, 0
    rows_in_shared = n + m * each.operands.split(",")[1].strip().startswith("gdesc")
    return m * n * k * width / SCHEDULERS, rows_in_shared * k * width / SCHEDULERS


class _Done(NamedTuple):
    """When something that goes on in the background will have ended."""

    cycle: float = 0
    load: int = 0  # if it is an access to global memory, its line of TTGIR


class Timeline:
    def __init__(self, runs: Runs, costs: Mapping[int, Cost], warps: int, rates: Rates) -> None:
        self.cycles = 0.0
        # For each unit, the cycles that it is busy for, by line of TTGIR. Under "waiting" are those
        # for which the warp waits for global memory.
        self.spent: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self.waits = 0.0  # how often it stops for that
        self.spilled_bytes = 0.0  # that the program stores
        self._costs, self._warps, self._rates = costs, warps, rates
        self._turns = banks.turns(runs.that_run())
        self._now = 0.0
        self._free: dict[str, float] = defaultdict(float)  # when each unit or path next is
        self._scoreboards = [_Done()] * 6
        self._last_copy = self._last_write = _Done()
        self._groups: dict[str, deque[_Done]] = defaultdict(deque)
        for each, self._weight in runs.in_order():
            before = self._now
            self._issue(each)
            self.cycles += self._weight * (self._now - before)
        self.cycles += max([self._now, *self._free.values()]) - self._now

    def total(self, unit: str) -> float:
        return sum(self.spent[unit].values())

    @property
    def busiest_arithmetic(self) -> str:
        """The name of a kind of arithmetic, or "issue" if it is the schedulers that are busiest."""
        return max(("issue", *self._rates.lanes), key=self.total)

    def _wait(self, until: float, load: int = 0) -> None:
        if (cycles := until - self._now) > 0:
            self._now = until
            if load:
                self.waits += self._weight * (cycles > self._rates.l2_latency / 2)
                self.spent["waiting"][load] += self._weight * cycles

    def _use(self, unit: str, cycles: float, each: Sass, path: str = "") -> float:
        """Every warp keeps a unit busy for so many `cycles`. Gives when the unit is free again.

        A `path` is one that the whole SM shares. Otherwise each scheduler has a unit of its own.
        """
        sharing = self._warps if path else self._warps / SCHEDULERS
        self.spent[unit][each.line] += self._weight * cycles * sharing
        queue = path or unit
        self._free[queue] = max(self._free[queue], self._now) + cycles * math.ceil(sharing)
        return self._free[queue]

    def _issue(self, each: Sass) -> None:
        rates, opcode = self._rates, each.opcode
        for number, awaited in enumerate(self._scoreboards):
            if each.waits_on >> number & 1:
                self._wait(*awaited)
        self._wait(self._free["issue"])
        self._use("issue", 1, each)
        done = _Done(self._now + rates.shared_latency)
        if unit := _UNITS.get(opcode):
            self._wait(self._free[unit])
            passes = 2 if each.name.startswith(("IMAD.WIDE", "IMAD.HI")) else 1
            cycles = passes * WARP * SCHEDULERS / rates.lanes[unit]
            done = _Done(self._use(unit, cycles, each) + rates.shared_latency / 2)
        elif each.is_global:
            done = self._access(each)
        elif opcode in _SHARED and each.guard != "!PT":
            matrices = re.search(r"^\w\wSM.*\.([24])$", each.name)
            usual = int(matrices[1]) if matrices else max(each.width * WARP / L1_BYTES, 1)
            free = self._use("shared memory", self._turns.get(each, usual), each, "L1")
            done = _Done(free + rates.shared_latency)
        elif opcode in ("LDL", "STL"):
            size = each.width * WARP
            self.spilled_bytes += self._weight * size * self._warps * (opcode == "STL")
            free = self._use("spills", max(size / L1_BYTES, 1), each, "L1")
            done = _Done(free + rates.l1_latency)
        elif opcode.endswith("MMA"):
            self._multiply(each)
        else:
            self._synchronise(each)
        if each.sets is not None:
            self._scoreboards[each.sets] = max(self._scoreboards[each.sets], done)
        self._now += each.stall

    def _access(self, each: Sass) -> _Done:
        cost = self._costs.get(each.line, Cost())
        self._wait(self._free["L1"] - self._rates.l2_latency)  # the queue is only so long
        looked_up = self._use("L1 cache", cost.l1_cycles, each, "L1")
        carried = self._use("link", cost.link_cycles, each, "link")
        done = _Done(max(looked_up, carried) + cost.latency, each.line)
        if each.opcode in ("LDGSTS", "UTMALDG"):
            self._last_copy = max(self._last_copy, done)
        elif each.opcode != "LDG":
            self._last_write = done
        if each.opcode == "UTMALDG" and self._groups["tiles"]:
            self._groups["tiles"][-1] = self._last_copy
        return done

    def _multiply(self, each: Sass) -> None:
        flops, shared = tensor_work(each)
        rates = self._rates
        cycles = flops * SCHEDULERS / (rates.tensor_flops * rates.tensor_share)
        if "GMMA" not in each.opcode:
            self._wait(self._free["tensor cores"])
            self._use("tensor cores", cycles / rates.mma_share, each)
            return
        read = self._use("shared memory", shared / L1_BYTES, each, "operands")
        done = max(self._use("tensor cores", cycles, each), read)
        if "gsb0" in each.operands:  # it is the last of a group
            self._groups["products"].append(_Done(done + rates.shared_latency))

    def _synchronise(self, each: Sass) -> None:
        """Copies and products go on in the background, in groups that the warp then waits for."""
        name = each.name
        if name == "LDGDEPBAR":
            self._groups["copies"].append(self._last_copy)
        elif name.startswith("SYNCS.ARRIVE.TRANS"):  # it announces tiles that the TMA will bring
            self._groups["tiles"].append(_Done())
        elif name.startswith("SYNCS.PHASECHK") and self._groups["tiles"]:
            self._wait(*self._groups["tiles"].popleft())
        elif name in ("DEPBAR.LE", "WARPGROUP.DEPBAR.LE"):  # until at most so many are left
            groups = self._groups["copies" if name == "DEPBAR.LE" else "products"]
            while len(groups) > int(each.operands.split(",")[1], 16):
                self._wait(*groups.popleft())
        elif each.opcode == "BAR":
            self._now += self._rates.barrier_latency
        elif each.opcode == "MEMBAR" and not name.endswith("CTA"):
            self._wait(*self._last_write)
            self._wait(self._now + self._rates.fence_latency, each.line)
