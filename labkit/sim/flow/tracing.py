"""The way back from one output element: through each launch and operation, latest first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from labkit.sim.access import Access
from labkit.sim.flow.operations import KeptOperation
from labkit.sim.flow.replay import tape_of
from labkit.sim.internals.interpreter.tape import COUNTS, SEEN, WEIGHT, Node, Signal
from labkit.sim.memory import Index, Ints, Mask, addresses_of
from labkit.sim.placement import lanes_of
from labkit.sim.record import LaunchRecord

_MOST_PROGRAMS = 256  # that are run again


@dataclass(eq=False)
class ProgramRun:
    """One program that had a part in the element, and the signal of each value that had."""

    launch: LaunchRecord
    program: int
    tape: list[Node]
    signals: dict[Node, Signal] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.position = {a: i for i, node in enumerate(self.tape) for a in node.accesses}
        self._unwound = len(self.tape)  # the nodes from here on have passed their signals back
        for node in self.tape:
            if node.op == "steer":
                self.add(node, np.array([[0], [0], [1.0]]))

    def add(self, node: Node, signal: Signal) -> None:
        if signal[SEEN].any():
            if signal.shape[1:] != node.data.shape:  # it was broadcast, or only changed its shape
                alike = signal[0].size == node.data.size
                signal = signal if alike else signal.reshape(3, -1).sum(1)
            total = self.signals.get(node, 0) + signal.reshape(3, *node.data.shape)
            total[COUNTS:] = total[COUNTS:] > 0
            self.signals[node] = total

    def unwind(self, down_to: int) -> None:
        for node in reversed(self.tape[down_to : self._unwound]):
            if node in self.signals:
                for operand, signal in zip(
                    node.operands, node.pull(self.signals[node]), strict=True
                ):
                    if operand:
                        self.add(operand, signal)
        self._unwound = min(down_to, self._unwound)


class Flow:
    """All that went into `tensor[index]`, as it was at the end of these launches and operations."""

    def __init__(
        self,
        launches: Sequence[LaunchRecord],
        operations: Sequence[KeptOperation],
        tensor: torch.Tensor,
        index: Index,
    ) -> None:
        self.steps: list[ProgramRun | KeptOperation] = []  # the earliest first
        self.is_complete = True  # if not, more went into the element than the signals show
        self.is_exact = True  # if not, the weights only say which elements have one
        self.blanks: list[tuple[torch.Tensor, Mask]] = []  # constants from PyTorch, and what counts
        self._shadows: dict[int, Signal] = {}  # by the storage's address: each element's signal
        self._add(tensor, np.array([addresses_of(tensor)[index]]), np.ones((3, 1)))
        before = defaultdict(list)
        for operation in operations:
            before[operation.launches].append(operation)
        with np.errstate(all="ignore"):
            for count in range(len(launches), -1, -1):
                for operation in reversed(before[count]):
                    self._through_operation(operation)
                if count:
                    self._through_launch(launches[count - 1])
        self.steps.reverse()
        for run in self.runs:
            for node in (node for node, signal in run.signals.items() if signal[WEIGHT].any()):
                self.is_complete &= not node.is_opaque
                self.is_exact &= node.is_exact

    @property
    def runs(self) -> list[ProgramRun]:
        return [step for step in self.steps if isinstance(step, ProgramRun)]

    def signal_of(self, tensor: torch.Tensor) -> Signal:
        """How each element of a tensor, as it was at the start, bears on the output element."""
        return self._take(tensor, addresses_of(tensor).ravel(), False).reshape(3, *tensor.shape)

    def _cells(self, tensor: torch.Tensor, addresses: Ints) -> tuple[Signal, Ints]:
        storage, size = tensor.untyped_storage(), tensor.element_size()
        cells = storage.nbytes() // size
        if (shadow := self._shadows.get(storage.data_ptr())) is None:
            shadow = self._shadows[storage.data_ptr()] = np.zeros((3, cells))
        if shadow.shape[1] != cells:  # it is viewed as two types
            self.is_complete = False
        return shadow, (addresses - storage.data_ptr()) * shadow.shape[1] // storage.nbytes()

    def _add(self, tensor: torch.Tensor, addresses: Ints, signal: Signal) -> None:
        shadow, cells = self._cells(tensor, addresses)
        np.add.at(shadow.T, cells, signal.T)

    def _take(self, tensor: torch.Tensor, addresses: Ints, overwrites: bool) -> Signal:
        if tensor.untyped_storage().data_ptr() not in self._shadows:
            return np.zeros((3, addresses.size))
        shadow, cells = self._cells(tensor, addresses)
        signal: Signal = shadow[:, cells]
        if overwrites:
            shadow[:, cells] = 0
        return signal

    def _through_operation(self, operation: KeptOperation) -> None:
        taken = [(each, addresses_of(each).ravel()) for each in operation.wrote]
        signals = [self._take(each, at, True).reshape(3, *each.shape) for each, at in taken]
        if any(signal.any() for signal in signals):
            self.steps.append(operation)
            if not operation.reads:
                self.blanks += [
                    (t, s[WEIGHT] != 0) for t, s in zip(operation.wrote, signals, strict=True)
                ]
            try:
                for tensor, signal in operation.pull(signals) if operation.reads else ():
                    self._add(tensor, addresses_of(tensor).ravel(), signal.reshape(3, -1))
            except (RuntimeError, ValueError, IndexError):  # it has no derivative
                self.is_complete = False

    def _through_launch(self, launch: LaunchRecord) -> None:
        runs: dict[int, ProgramRun | None] = {}
        by_program = defaultdict(list)
        for access in launch.accesses:
            by_program[access.program].append(access)
        for access in reversed(launch.accesses):
            tensor, program = access.buffer.tensor, access.program
            if access.kind == "load":
                if run := runs.get(program):
                    self._through_load(run, access)
            elif (signal := self._take(tensor, access.addresses, access.kind == "store")).any():
                if program not in runs:
                    room = len(self.steps) + len(runs) < _MOST_PROGRAMS
                    tape = tape_of(launch, program, by_program[program]) if room else None
                    runs[program] = ProgramRun(launch, program, tape) if tape else None
                self._into_store(runs[program], access, signal)
        for run in filter(None, (runs[program] for program in sorted(runs, reverse=True))):
            run.unwind(0)
            self.steps.append(run)

    def _into_store(self, run: ProgramRun | None, access: Access, signal: Signal) -> None:
        if not run or access not in run.position or access.width != access.buffer.itemsize:
            self.is_complete = False
        if run and access in run.position:
            node = run.tape[run.position[access]]
            block = np.zeros((3, node.data.size))
            block[:, lanes_of(access)] = signal
            run.add(node, block)

    def _through_load(self, run: ProgramRun, access: Access) -> None:
        if (position := run.position.get(access)) is not None:
            run.unwind(position + 1)
            if (signal := run.signals.get(run.tape[position])) is not None:
                signal = signal.reshape(3, -1)[:, lanes_of(access)]
                if access.order is None or signal[WEIGHT].any():  # a flag only says when to go on
                    self.is_complete &= access.width == access.buffer.itemsize
                    self._add(access.buffer.tensor, access.addresses, signal)
