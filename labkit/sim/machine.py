"""The simulated GPU for one launch: it checks, performs and records each memory access."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from labkit._runtime.simulated import H100_SMS
from labkit._triton.interpreter import contract
from labkit._triton.interpreter.contract import Doubt
from labkit._triton.interpreter.functions import first_line, way_to_memory, whereabouts
from labkit._triton.interpreter.numerics import Unsupported
from labkit._triton.interpreter.patches import explain, interpret
from labkit.sim import atomics, reports
from labkit.sim.atomics import Array, bits
from labkit.sim.compiled import arch_number
from labkit.sim.doubts import Doubts
from labkit.sim.errors import UNSUPPORTED, KernelError, Site, unchecked
from labkit.sim.memory import TAG_SHIFT, AddressSpace, Buffer, Ints, Lookup, Mask
from labkit.sim.scheduler import Reading, Scheduler
from labkit.sim.shared import SharedMemory
from labkit.sim.stand_ins import STAND_INS
from labkit.sim.trace import Access, Kind, Launch, Order, RelativeAccess
from labkit.sim.unwritten import Unwritten
from labkit.sim.walks import Walks

MAX_STEPS = 500_000
MAX_LANES = 2**25
_WORTH_SHARING = 1024  # lanes

Lanes = Mask | slice


@dataclass(frozen=True)
class Settings:
    resident: int = H100_SMS
    shuffle: bool = False
    undefined: float = 0.0
    max_steps: int = MAX_STEPS
    max_lanes: int = MAX_LANES
    follows_values: bool = True  # whether doubtful lanes are followed to the results
    raises_on_values: bool = False  # whether one that is certainly wrong is an error
    unwritten: Unwritten | None = None  # the memory from `torch.empty`, if that is watched
    lookup: Lookup | None = None


class Machine:
    """The interpreter's `contract.Machine`."""

    def __init__(self, launch: Launch, settings: Settings, rng: random.Random) -> None:
        self.launch = launch
        self.settings = settings
        self.undefined = settings.undefined
        self.follows_values = settings.follows_values
        self.has_tf32 = arch_number(launch._arch) >= 80
        self.doubts = Doubts(self)
        self.walks = Walks(launch)
        self.space = AddressSpace(settings.lookup)
        self.shared = SharedMemory(self)
        self._rng = rng
        self._places: dict[contract.Place, contract.Place] = {}  # one copy of each
        self._arrays: dict[bytes, bytes] = {}  # likewise
        self._steps = self._lanes = 0
        launch._buffers = self.space.buffers

    def execute(self) -> None:
        """Run the launch. An error inside a program is restated at the kernel's own line."""
        launch = self.launch
        if launch.kernel.is_gluon():
            name = launch.kernel.__name__
            message = f"the simulator cannot run {name}, which is a Gluon kernel"
            raise unchecked(KernelError(message, site=first_line(launch.kernel)), UNSUPPORTED)
        self.scheduler = self._schedule(math.prod(launch.grid))
        try:
            interpret(launch.kernel, launch.grid, launch.arguments, self, STAND_INS)
        except KernelError:
            raise
        except Exception as error:
            if explained := explain(error):
                why = UNSUPPORTED if isinstance(error, Unsupported) else ""
                raise unchecked(self.fault(*explained), why) from None
            raise

    def _schedule(self, count: int) -> Scheduler:
        if count > (limit := self.settings.max_steps):
            raise reports.too_large(self.launch, f"has {count:,} programs", "max_steps", limit)
        ids = self._rng.sample(range(count), count) if self.settings.shuffle else range(count)
        return Scheduler(iter(ids), self.settings.resident, self._rng)

    @property
    def program(self) -> int:
        return self.scheduler.current.id

    @property
    def route(self) -> contract.Route:
        return self.scheduler.current.route

    def site(self) -> Site:
        return whereabouts(self.route)[0]

    def run(self, body: Callable[[], object]) -> None:
        with np.errstate(all="ignore"):  # a GPU overflows and divides by zero in silence
            if not self.scheduler.run(body):
                raise reports.deadlock(self.launch, self.scheduler, self.settings.resident)

    def fault(self, problem: str, site: Site | None = None) -> KernelError:
        """An error in the running program, at `site` or else at the line that it has reached."""
        return reports.fault(self.launch, self.scheduler.current.id, site or self.site(), problem)

    def warn(self, kind: str, problem: str) -> None:
        site = self.site()
        self.launch._warn(kind, site, str(self.fault(problem, site)))

    def pointer_to(self, name: str, tensor: torch.Tensor) -> int:
        return self.space.add(name, tensor).pointer

    def to_addresses(self, pointers: Ints) -> Ints:
        return self.space.to_addresses(pointers)

    def to_pointers(self, addresses: Ints) -> Ints:
        return self.space.to_pointers(addresses)

    def computed(self) -> None:
        """Arithmetic has no limit of its own."""

    def combined(self) -> None:
        self.walks.lanes_combine = True

    def for_loop(self, values: range) -> Iterator[int]:
        for value in values:
            self._count(0)
            yield value

    def while_loop(self, same: Callable[[Any, Any], bool], trips: object = None) -> contract.Loop:
        return Loop(self, same)

    def _count(self, lanes: int) -> None:
        """Count one memory access of so many lanes, or with none, one trip round a loop."""
        self._steps += 1
        self._lanes += lanes
        if self._steps > (limit := self.settings.max_steps):
            problem = f"is still going after {limit:,} memory accesses and loop trips"
            raise reports.too_large(self.launch, problem, "max_steps", limit, self.site())
        if self._lanes > (limit := self.settings.max_lanes):
            problem = f"has accessed more than {limit:,} elements"
            raise reports.too_large(self.launch, problem, "max_lanes", limit, self.site())

    def timed_out(self) -> bool:
        """For a loop that can give up, once a trip: whether nothing else is left to happen."""
        program = self.scheduler.current
        late, program.timed_out = program.timed_out, False
        program.time_checks += 1
        return late

    def load(
        self, pointers: Ints, mask: Mask | None, out: Array, order: Order | None
    ) -> Array | None:
        marks = None
        for access, lanes in self._check("load", pointers, mask, out.itemsize, order):
            memory, cells = access._buffer.cells(access._offsets, out.dtype)
            out[lanes] = values = memory[cells]
            if (found := self._unwritten(access, out.dtype, Doubt.UNWRITTEN)) is not None:
                marks = np.zeros(out.size, np.int32) if marks is None else marks
                marks[lanes] = found
            if (readings := self.scheduler.current.readings) is not None:
                readings.append(Reading(access, memory, cells, values))
        self.scheduler.pause()
        return marks

    def _unwritten(self, access: Access, dtype: np.dtype[Any], doubt: Doubt) -> Array | None:
        """Marks for the lanes that read what nothing has written, if there are any."""
        watched = self.settings.unwritten
        if watched is None or (found := watched.find(access, dtype)) is None:
            return None
        lanes, details = found
        return lanes * np.int32(self.doubts.mark(doubt, details))

    def store(self, pointers: Ints, mask: Mask | None, values: Array, order: Order | None) -> None:
        for access, lanes in self._check("store", pointers, mask, values.itemsize, order):
            memory, cells = access._buffer.cells(access._offsets, values.dtype)
            before = memory[cells] if self.scheduler.current.readings is not None else None
            memory[cells] = access._values = values[lanes]
            self._wrote(access, memory, cells, before)
        self.scheduler.pause()

    def atomic(
        self,
        op: str,
        pointers: Ints,
        mask: Mask | None,
        values: Array,
        order: Order,
        compare: Array | None = None,
    ) -> Array:
        """Returns what each lane found in memory."""
        found = np.zeros_like(values)
        for access, lanes in self._check("atomic", pointers, mask, values.itemsize, order):
            memory, cells = access._buffer.cells(access._offsets, values.dtype)
            before = memory[cells]
            stale = self._unwritten(access, values.dtype, Doubt.FROM_UNWRITTEN)
            if stale is not None and op != "xchg":
                self.doubts.reach(stale, "the value stored")
            wanted = None if compare is None else compare[lanes]
            found[lanes] = atomics.apply(op, memory, cells, values[lanes], wanted)
            access._idle = memory[cells].tobytes() == before.tobytes()
            if wanted is not None:
                access._swapped = bits(found[lanes]) == bits(wanted)
            self._wrote(access, memory, cells, before)
        self.scheduler.pause()
        return found

    def _wrote(self, access: Access, memory: Array, cells: Ints, before: Array | None) -> None:
        program = self.scheduler.current
        if before is not None and program.readings is not None:
            reading = Reading(access, memory, cells, before)
            program.readings.append(reading)
            if not reading.outdated():
                return
            program.changes += 1
        start = access._buffer.address
        self.scheduler.written(start + access._low, start + access._high)

    def _check(
        self, kind: Kind, pointers: Ints, mask: Mask | None, width: int, order: Order | None
    ) -> list[tuple[Access, Lanes]]:
        """Check every lane before any is performed. Returns one access per tensor touched."""
        self._count(pointers.size)
        program, step = self.program, len(self.launch.accesses)
        route = self.launch._routes[program] = self.route
        site, place = whereabouts(route)
        if place not in self._places:
            self.launch._ways[place] = way_to_memory()
        place = self._places.setdefault(place, place)
        checked = []
        ends = _ends(pointers)
        for buffer, lanes in self._by_tensor(pointers.ravel(), mask, ends):
            block = pointers - buffer.pointer
            offsets = block.ravel()[lanes]
            if isinstance(lanes, slice):
                whole, on = None, None
                low, last = ends[0] - buffer.pointer, ends[1] - buffer.pointer
            else:
                whole, on = block, lanes
                low, last = _ends(offsets) if offsets.size else (0, -width)
            high = last + width
            if buffer.permuted and self.follows_values:
                self.walks.note(buffer, site, block, on)
            record = Access
            if block.size >= _WORTH_SHARING:
                record, offsets = RelativeAccess, self._shared(offsets - low)
                if whole is not None and on is not None:
                    whole, on = self._shared(whole - low), self._shared(on)
            access = record(
                step, program, kind, site, width, order, buffer, offsets, whole, on, low, high,
                _place=place, _trips=route.trips, _barriers=route.barriers,
                _lingers=route.in_descriptor,
            )  # fmt: skip
            if (
                not buffer.surely_holds(low, high)
                and not buffer.holds(access._offsets, width).all()
            ):
                raise reports.out_of_bounds(self.launch, access)
            if width != buffer.itemsize and ((access._offsets + buffer.address) % width).any():
                raise reports.misaligned(self.launch, access)
            checked.append((access, lanes))
        self.launch.accesses.extend(access for access, _ in checked)
        return [(access, lanes) for access, lanes in checked if access._offsets.size]

    def _shared(self, array: Array) -> Array:
        raw = array.tobytes()
        return np.frombuffer(self._arrays.setdefault(raw, raw), array.dtype).reshape(array.shape)

    def _by_tensor(
        self, pointers: Ints, mask: Mask | None, ends: tuple[int, int]
    ) -> Iterator[tuple[Buffer, Lanes]]:
        """Split the unmasked lanes by the tensor that they came from."""
        buffer = self.space.owner(ends[0])
        if buffer and ends[0] >> TAG_SHIFT == ends[1] >> TAG_SHIFT:
            yield buffer, slice(None) if mask is None else mask
            return
        on = np.ones(pointers.size, bool) if mask is None else mask
        tags = pointers >> TAG_SHIFT
        for tag in np.unique(tags).tolist():
            mine = tags == tag
            if buffer := self.space.owner(tag << TAG_SHIFT):
                yield buffer, mine & on
            elif (mine & on).any():
                raise reports.unknown_address(self.launch, self.scheduler.current.id, self.site())


def _ends(values: Ints) -> tuple[int, int]:
    """The least and the greatest. On small blocks `argmin` is several times quicker than `min`."""
    return values.item(values.argmin()), values.item(values.argmax())


class Loop:
    """One run of a `while` loop, watched for trips that can only repeat themselves.

    If a trip changed no memory, left the loop's variables as they were, and would read the same
    values again, then so would the next. The program waits until someone else writes.
    """

    def __init__(self, machine: Machine, same: Callable[[Any, Any], bool]) -> None:
        self._machine = machine
        self._same = same
        self._program = machine.scheduler.current
        if self._program.readings is None:
            self._program.readings = []
        self._readings = self._program.readings
        self._trips = self._mark = self._changes = self._time_checks = 0
        self._state: object = None

    def trip(self, state: object, has_timeout: bool = False) -> bool:
        """Call before each test of the loop's condition. False when a timeout has run out."""
        machine, program = self._machine, self._program
        asked = program.time_checks > self._time_checks  # the last trip called `timed_out`
        machine._count(0)
        if self._trips > (limit := machine.settings.max_steps // 10):
            raise machine.fault(
                f"has gone round this loop {limit:,} times, so it probably never ends. If it "
                "should, raise the limit, a tenth of labkit.simulate(max_steps=...)"
            )
        if self._trips and program.changes == self._changes and self._same(state, self._state):
            readings = self._readings[self._mark :]
            if not readings:
                raise machine.fault("is in an endless loop: nothing in it changes its condition")
            if not any(reading.outdated() for reading in readings):
                program.has_timeout, program.timed_out = has_timeout or asked, False
                machine.launch._waits.append((program.id, len(machine.launch.accesses)))
                machine.scheduler.park(readings)
        self._trips += 1
        self._time_checks = program.time_checks
        self._state, self._mark, self._changes = state, len(self._readings), program.changes
        return not (has_timeout and machine.timed_out())
