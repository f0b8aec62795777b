"""Follows one warp through the machine code, as if its program had an SM to itself.

That gives how long one program takes, and how many cycles it keeps each unit of the SM busy.
"""

import math
import re
from collections import Counter, defaultdict, deque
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


class Timeline:
    def __init__(self, runs: Runs, costs: Mapping[int, Cost], warps: int, rates: Rates) -> None:
        self.cycles = 0.0
        self.busy: dict[str, float] = defaultdict(float)  # cycles of the whole SM, by unit
        self.lines: dict[str, Counter[int]] = defaultdict(Counter)  # those, by line of TTGIR
        self.waits = 0.0  # how often the warp stops for memory
        self.waited = 0.0  # and for how many cycles
        self.spilled_bytes = 0.0  # that the program stores
        self._runs, self._costs, self._warps, self._rates = runs, costs, warps, rates
        self._turns = banks.turns(runs.that_run())
        self._now, self._free = 0.0, defaultdict[str, float](float)
        self._boards = [(0.0, 0)] * 6  # when each is ready, and the line of a load that it awaits
        self._latest = {"copies": (0.0, 0), "products": (0.0, 0), "writes": (0.0, 0)}
        self._groups: dict[str, deque[tuple[float, int]]] = defaultdict(deque)
        for each, weight in runs.in_order():
            before, self._weight = self._now, weight
            self._issue(each)
            self.cycles += weight * (self._now - before)
        self.cycles += max(max(self._free.values()) - self._now, 0)

    @property
    def busiest_arithmetic(self) -> str:
        """The name of a kind of arithmetic, or "issue" if it is the schedulers that are busiest."""
        return max(("issue", *self._rates.lanes), key=self.busy.__getitem__)

    def _wait(self, until: float, load: int = 0) -> None:
        if (cycles := until - self._now) > 0:
            self._now = until
            if load:
                self.waits += self._weight * (cycles > self._rates.l2_latency / 2)
                self.waited += self._weight * cycles
                self.lines["waiting"][load] += self._weight * cycles  # type: ignore[assignment]

    def _use(self, unit: str, cycles: float, each: Sass, queue: str = "") -> float:
        """Each warp keeps a unit busy for so many `cycles`. Gives when the unit is done.

        A `queue` names a path that the whole SM shares. Otherwise each scheduler has its own.
        """
        total = self._weight * cycles * self._warps / (1 if queue else SCHEDULERS)
        self.busy[unit] += total
        self.lines[unit][each.line] += total  # type: ignore[assignment]
        sharing = self._warps if queue else math.ceil(self._warps / SCHEDULERS)
        done = self._free[queue or unit] = (
            max(self._free[queue or unit], self._now) + cycles * sharing
        )
        return done

    def _issue(self, each: Sass) -> None:
        rates, opcode = self._rates, each.opcode
        for board, ready in enumerate(self._boards):
            if each.waits_on >> board & 1:
                self._wait(*ready)
        self._wait(self._free["issue"])
        self._use("issue", 1, each)
        done, load = self._now + rates.shared_latency, 0
        if unit := _UNITS.get(opcode):
            self._wait(self._free[unit])
            cycles = (
                WARP
                * SCHEDULERS
                / rates.lanes[unit]
                * (1 + (".WIDE" in each.name or ".HI" in each.name and opcode == "IMAD"))
            )
            done = self._use(unit, cycles, each) + rates.shared_latency / 2
        elif each.is_global:
            done, load = self._access(each), each.line
        elif opcode in _SHARED and not each.operands.startswith(" RZ"):
            matrices = re.search(r"^\w\wSM.*\.([24])$", each.name)
            cycles = int(matrices[1]) if matrices else max(each.width * WARP / L1_BYTES, 1)
            cycles = self._turns.get(each, cycles)
            done = self._use("shared memory", cycles, each, "L1") + rates.shared_latency
        elif opcode in ("LDL", "STL"):
            size = each.width * WARP
            self.spilled_bytes += self._weight * size * self._warps * (opcode == "STL")
            done = self._use("spills", max(size / L1_BYTES, 1), each, "L1") + rates.l1_latency
        elif opcode.endswith("MMA"):
            self._multiply(each)
        else:
            self._synchronise(each)
        if each.sets is not None:
            self._boards[each.sets] = max(self._boards[each.sets], (done, load))
        self._now += each.stall

    def _access(self, each: Sass) -> float:
        cost = self._costs.get(each.line, Cost())
        self._wait(self._free["L1"] - self._rates.l2_latency)  # the queue is only so long
        through = self._use("L1 cache", cost.l1_cycles, each, "L1")
        fetched = self._use("link", cost.link_cycles, each, "link")
        done = max(through, fetched) + cost.latency
        if each.opcode in ("LDGSTS", "UTMALDG"):
            self._latest["copies"] = max(self._latest["copies"], (done, each.line))
        if each.opcode == "UTMALDG" and self._groups["tiles"]:
            self._groups["tiles"][-1] = self._latest["copies"]
        if each.opcode not in ("LDG", "LDGSTS", "UTMALDG"):
            self._latest["writes"] = done, each.line
        return done

    def _multiply(self, each: Sass) -> None:
        flops, shared = tensor_work(each)
        rate = self._rates.tensor_flops * self._rates.tensor_share / SCHEDULERS
        if "GMMA" not in each.opcode:  # the warp waits for the unit, and needs no group
            self._wait(self._free["tensor cores"])
            self._use("tensor cores", flops / rate / self._rates.mma_share, each)
            return
        read = self._use("shared memory", shared / L1_BYTES, each, "operands")
        done = max(self._use("tensor cores", flops / rate, each), read)
        if "gsb0" in each.operands:
            self._groups["products"].append((done + self._rates.wgmma_latency, 0))

    def _synchronise(self, each: Sass) -> None:
        """Copies and products go on in the background, in groups that the warp then waits for."""
        name = each.name
        if name == "LDGDEPBAR":
            self._groups["copies"].append(self._latest["copies"])
        elif name.startswith("SYNCS.ARRIVE.TRANS"):
            self._groups["tiles"].append((self._now, 0))
        elif name.startswith("SYNCS.PHASECHK") and self._groups["tiles"]:
            self._wait(*self._groups["tiles"].popleft())
        elif name in ("DEPBAR.LE", "WARPGROUP.DEPBAR.LE"):
            groups = self._groups["copies" if name == "DEPBAR.LE" else "products"]
            while len(groups) > int(each.operands.split(",")[1], 16):
                self._wait(*groups.popleft())
        elif each.opcode == "BAR":
            self._now += self._rates.barrier_latency
        elif each.opcode == "MEMBAR" and not name.endswith("CTA"):
            self._wait(*self._latest["writes"])
            self._wait(self._now + self._rates.fence_latency, each.line)
