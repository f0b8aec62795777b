"""The simulated GPU for one launch: it checks, performs and records each memory access."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.sim.access import Access, AccessKind, RelativeAccess
from labkit.sim.cards import card_of
from labkit.sim.contiguity import Contiguity
from labkit.sim.findings import Finding, Stop
from labkit.sim.internals.interpreter.contract import Array, Order, Place, Route, Taint, Unsupported
from labkit.sim.internals.interpreter.functions import first_line, way_to_memory, whereabouts
from labkit.sim.internals.interpreter.mistakes import explain
from labkit.sim.internals.interpreter.patches import compiling, interpret
from labkit.sim.internals.ir import ThreadsUnknown
from labkit.sim.internals.ir.lowering import Layout
from labkit.sim.machine import atomics, wording
from labkit.sim.machine.loops import Loop
from labkit.sim.machine.scheduler import Reading, Scheduler
from labkit.sim.machine.shared import SharedMemory
from labkit.sim.memory import TAG_SHIFT, AddressSpace, Buffer, Ints, Mask
from labkit.sim.options import Options, by_name
from labkit.sim.placement import Placement
from labkit.sim.ptx.formats import unsigned
from labkit.sim.record import LaunchRecord
from labkit.sim.source import Site
from labkit.sim.values.host import HostMemory
from labkit.sim.values.taint import Taints
from labkit.sim.values.unknown import made_up

_WORTH_SHARING = 1024  # lanes

Lanes = Mask | slice


class Sample(NamedTuple):
    """The programs of a launch that are to run, and how far each may go before it is cut short."""

    programs: list[int]
    max_steps: float = math.inf
    max_lanes: float = math.inf


class _CutShort(Exception):
    """Ends one program, and lets the others go on."""


class Machine:
    """What the interpreter runs a launch on.

    Pointers come in their block's shape, and other arrays are flat. No mask means all lanes.
    """

    tape: list[Any] | None = None  # if there is one, each operation is written on it

    def __init__(
        self,
        launch: LaunchRecord,
        options: Options,
        resident: int,
        rng: random.Random,
        host: HostMemory | None,
        sample: Sample | None = None,
    ) -> None:
        self.sample = sample
        self.finished = 0  # how many programs have run to their end
        self.unknown_cause: str | None = None  # of the latest unknown value that was loaded
        self.met_unknown: Site | None = None  # the first line where one cut a program short
        self._host, self._is_partial, self._stores_unknown = host, sample is not None, False
        self.launch, self.options, self.resident = launch, options, resident
        self.undefined = options.undefined
        self.tracks_taint = options.tracks_taint
        self.arch = card_of(launch.arch).arch
        self.has_tf32 = self.arch >= 80
        self.findings: list[Finding] = []
        self.taints = Taints(self, on_fake_gpu=host is not None)
        self.space = AddressSpace(host.tensor_at if host else None)
        self.shared = SharedMemory(self)
        self._outputs = host.outputs if host and options.tracks_taint else None
        self._contiguity = Contiguity(launch)
        self._rng = rng
        # The accesses of a launch share one copy of each place, and of each array of offsets.
        self._places: dict[Place, Place] = {}
        self._arrays: dict[bytes, bytes] = {}
        self._steps = self._lanes = 0
        launch.buffers, launch.undefined = self.space.buffers, options.undefined
        for name, tensor in by_name(options.tensors).items():
            self.space.add(name, tensor)

    def execute(self) -> bool:
        """Run the launch, and say whether it came to its end. If not, the last finding says why."""
        stopped = []
        try:
            self._interpret()
        except Stop as stop:
            stopped = [stop.finding]
        self.findings += [*self._contiguity.findings(), *stopped]
        return not stopped

    def _interpret(self) -> None:
        launch = self.launch
        if launch.kernel.is_gluon():
            text = f"the simulator cannot run {launch.name}, which is a Gluon kernel"
            raise Stop(Finding("unsupported", text, first_line(launch.kernel)))
        self.scheduler = self._schedule(math.prod(launch.grid))
        try:
            interpret(launch.kernel, launch.grid, launch.arguments, self)
        except Stop:
            raise
        except Exception as error:  # one from inside a program is restated at the kernel's line
            if explained := explain(error):
                # On a fake GPU the compiler has taken the kernel, so the fault is not the kernel's.
                # But the interpreter asserts what the hardware demands, as of a descriptor.
                compiles = self._host is not None and not isinstance(error, AssertionError)
                is_ours = isinstance(error, Unsupported) or compiles
                kind = "unsupported" if is_ours else "invalid-code"
                problem, site = explained
                raise Stop(launch.finding_at(kind, self.program, site, problem)) from None
            raise

    def _schedule(self, count: int) -> Scheduler:
        if self.sample:
            return Scheduler(iter(self.sample.programs), self.resident, self._rng)
        if count > self.options.max_steps:
            site = first_line(self.launch.kernel)
            raise self._too_large(f"has {count:,} programs", "max_steps", site)
        ids = self._rng.sample(range(count), count) if self.options.shuffle else range(count)
        return Scheduler(iter(ids), self.resident, self._rng)

    def _too_large(self, problem: str, option: str, site: Site) -> Stop:
        return Stop(wording.too_large(self.launch, f"{problem}, past", option, self.options, site))

    @property
    def program(self) -> int:
        return self.scheduler.current.id

    @property
    def route(self) -> Route:
        return self.scheduler.current.route

    def site(self) -> Site:
        return whereabouts(self.route)[0]

    def run(self, body: Callable[[], object]) -> None:
        def program() -> None:
            try:
                body()
                self.finished += 1
            except _CutShort:
                self._is_partial = True

        # A program may be waiting for one that never ran, which is no deadlock and no timeout.
        with np.errstate(all="ignore"):  # a GPU overflows and divides by zero in silence
            all_ended = self.scheduler.run(program, may_time_out=lambda: not self._is_partial)
        if not all_ended and not self._is_partial:
            raise Stop(wording.deadlock(self.launch, self.scheduler, self.resident))

    def unknown_reaches(self, result: str) -> None:
        """An unknown value is about to be stored, or to steer an address or a branch."""
        if result != "value":
            self.met_unknown = self.met_unknown or self.site()
            raise _CutShort
        self._stores_unknown = True

    def mark_if_unknown(self, pointers: Ints) -> int:
        """The mark for values that come from these addresses, or 0 if they are known."""
        if not (self._host and self._host.unknown):
            return 0
        owners = map(self.space.owner, _ends(pointers))
        if not (cause := self._host.unknown.cause(each.tensor for each in owners if each)):
            return 0
        self.unknown_cause = cause
        return self.taints.mark(Taint.UNKNOWN)

    def fault(self, kind: str, problem: str, *cure: str, **facts: Any) -> Stop:
        """What to raise to end the launch, with a finding at the running program's line."""
        return Stop(
            self.launch.finding_at(kind, self.program, self.site(), problem, *cure, **facts)
        )

    def warn(self, kind: str, problem: str) -> None:
        self.report(self.launch.finding_at(kind, self.program, self.site(), problem))

    def report(self, finding: Finding) -> None:
        """Note a finding, unless its line already has one of its kind, and go on."""
        if not any((f.kind, f.site) == (finding.kind, finding.site) for f in self.findings):
            self.findings.append(finding)

    def pointer_to(self, name: str, tensor: torch.Tensor) -> int:
        reached = self._host.within_reach(tensor) if self._host else tensor
        return self.space.add(name, reached).pointer + tensor.data_ptr() - reached.data_ptr()

    def computed(self) -> None:
        """Called for each arithmetic operation, which has no limit of its own."""

    def combined(self) -> None:
        """Called for each reduction or scan."""
        self._contiguity.lanes_combine = True

    def for_loop(self, values: Sequence[int]) -> Iterator[int]:
        for value in values:
            self.count(0)
            yield value

    def while_loop(self, same: Callable[[Any, Any], bool], trips: object = None) -> Any:
        """`same` compares two states of its variables. `trips()` foresees its length, if known."""
        return Loop(self, same)

    def count(self, lanes: int) -> None:
        """Count one memory access of so many lanes, or with none, one trip round a loop."""
        self._steps += 1
        self._lanes += lanes
        if self.sample:
            program = self.scheduler.current
            program.steps, program.lanes = program.steps + 1, program.lanes + lanes
            if program.steps > self.sample.max_steps or program.lanes > self.sample.max_lanes:
                raise _CutShort
        if self._steps > (limit := self.options.max_steps):
            problem = f"is still going after {limit:,} memory accesses and loop trips"
            raise self._too_large(problem, "max_steps", self.site())
        if self._lanes > (limit := self.options.max_lanes):
            problem = f"has accessed more than {limit:,} elements"
            raise self._too_large(problem, "max_lanes", self.site())

    def now(self) -> int:
        """The running program's clock. It moves only when nothing else is left to happen."""
        program = self.scheduler.current
        program.time_checks += 1
        program.late_at = len(self.launch.accesses) if program.is_late else -1
        program.is_late = False
        return program.clock

    def trap(self) -> None:
        """PTX's `trap`. If it comes of a wait whose time ran out, that wait is a deadlock."""
        program = self.scheduler.current
        if program.late_at != len(self.launch.accesses) or not program.waited_for:
            raise self.fault("assertion", "runs the PTX instruction `trap`, which stops the kernel")
        program.has_timeout, program.clock = False, program.clock_on_time
        self.launch.waits.append((program.id, len(self.launch.accesses)))
        self.scheduler.park(program.waited_for)

    def layout_here(self, size: int) -> Layout | None:
        """Which threads hold the elements of the inline PTX that the program has reached."""
        if self.options.arch and self.options.real_layouts:
            try:
                return self._placement.layout_at(whereabouts(self.route)[1], size)
            except ThreadsUnknown as error:
                self.warn(
                    "threads-unknown",
                    "has inline PTX that depends on which threads hold its elements. It ran with "
                    f"them dealt out in order, which a GPU need not do, because {error}.",
                )
        return None

    @cached_property
    def _placement(self) -> Placement:
        with compiling():
            return Placement(self.launch)

    def load(
        self, pointers: Ints, mask: Mask | None, out: Array, order: Order | None
    ) -> Array | None:
        """Fill the unmasked lanes of `out`. Gives their marks, if any cannot be trusted."""
        marks = None
        for access, lanes in self._check("load", pointers, mask, out.itemsize, order):
            memory, cells = access.buffer.cells(access.byte_offsets, out.dtype)
            out[lanes] = values = memory[cells]
            access.found = values if self.options.keeps_values else None
            found = self._marks_if_unwritten(access, out.dtype, Taint.UNWRITTEN)
            if mark := self.mark_if_unknown(np.array([access.buffer.pointer])):
                out[lanes], found = made_up(access.addresses, out.dtype), np.array(mark)
            if found is not None:
                marks = np.zeros(out.size, np.int32) if marks is None else marks
                marks[lanes] = found
            if (readings := self.scheduler.current.readings) is not None:
                readings.append(Reading(access, memory, cells, values))
        self.scheduler.pause()
        return marks

    def _marks_if_unwritten(
        self, access: Access, dtype: np.dtype[Any], taint: Taint
    ) -> Array | None:
        """Marks for the lanes that read what nothing has written, if there are any."""
        if self._outputs is None or (found := self._outputs.unwritten(access, dtype)) is None:
            return None
        lanes, details = found
        return lanes * np.int32(self.taints.mark(taint, details))

    def store(self, pointers: Ints, mask: Mask | None, values: Array, order: Order | None) -> None:
        for access, lanes in self._check("store", pointers, mask, values.itemsize, order):
            memory, cells = access.buffer.cells(access.byte_offsets, values.dtype)
            before = memory[cells] if self.scheduler.current.readings is not None else None
            memory[cells] = access.values = values[lanes]
            self._wrote(access, memory, cells, before)
        self._stores_unknown = False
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
            memory, cells = access.buffer.cells(access.byte_offsets, values.dtype)
            before = memory[cells]
            stale = self._marks_if_unwritten(access, values.dtype, Taint.UPDATED_UNWRITTEN)
            if stale is not None and op != "xchg":
                self.taints.reach(stale, "value")
            wanted = None if compare is None else compare[lanes]
            found[lanes] = atomics.apply(op, memory, cells, values[lanes], wanted)
            access.found = found[lanes] if self.options.keeps_values else None
            access.changed_nothing = memory[cells].tobytes() == before.tobytes()
            if wanted is not None:
                access.swapped = unsigned(found[lanes]) == unsigned(wanted)
            self._wrote(access, memory, cells, before)
        self._stores_unknown = False
        self.scheduler.pause()
        return found

    def _wrote(self, access: Access, memory: Array, cells: Ints, before: Array | None) -> None:
        program = self.scheduler.current
        if self._stores_unknown and self._host and self.unknown_cause:
            self._host.lose(access.buffer.tensor, self.unknown_cause)
        if before is not None and program.readings is not None:
            reading = Reading(access, memory, cells, before)
            program.readings.append(reading)
            if not reading.outdated():
                return
            program.changes += 1
        start = access.buffer.address
        self.scheduler.written(start + access.start, start + access.end)

    def _check(
        self, kind: AccessKind, pointers: Ints, mask: Mask | None, width: int, order: Order | None
    ) -> list[tuple[Access, Lanes]]:
        """Check every lane before any is performed. Returns one access per tensor touched."""
        self.count(pointers.size)
        program, step = self.program, len(self.launch.accesses)
        route = self.launch.routes[program] = self.route
        site, place = whereabouts(route)
        if place not in self._places:
            self.launch.pointer_kinds[place] = way_to_memory()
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
            if buffer.permuted and self.tracks_taint:
                self._contiguity.note(buffer, site, block, on)
            record = Access
            if block.size >= _WORTH_SHARING:
                record, offsets = RelativeAccess, self._shared(offsets - low)
                if whole is not None and on is not None:
                    whole, on = self._shared(whole - low), self._shared(on)
            access = record(
                step, program, kind, site, width, order, buffer, offsets, whole, on, low, high,
                place, route.trips, route.barriers, route.in_descriptor, route.spread,
            )  # fmt: skip
            if (
                not buffer.surely_holds(low, high)
                and not buffer.holds(access.byte_offsets, width).all()
            ):
                raise Stop(wording.out_of_bounds(self.launch, access))
            if width != buffer.itemsize and ((access.byte_offsets + buffer.address) % width).any():
                raise Stop(wording.misaligned(self.launch, access))
            checked.append((access, lanes))
        self.launch.accesses.extend(access for access, _ in checked)
        return [(access, lanes) for access, lanes in checked if access.byte_offsets.size]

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
                raise self.fault(
                    "out-of-bounds",
                    "uses an address that is in none of the kernel's tensors.",
                    "If it comes from a table of pointers, declare the tensors that the table "
                    "points to: labkit.simulate(tensors=[...]). If they are declared, check that "
                    "the table has each one's data_ptr() whole, as an int64.",
                )


def _ends(values: Ints) -> tuple[int, int]:
    """The least and the greatest. On small blocks `argmin` is several times quicker than `min`."""
    return values.item(values.argmin()), values.item(values.argmax())
