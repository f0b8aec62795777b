"""What a session hands back: its launches, and all that it found."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from labkit.sim.errors import KernelError
from labkit.sim.findings import RACES, Finding, first_of_each
from labkit.sim.flow.operations import KeptOperation
from labkit.sim.flow.story import Story, tell
from labkit.sim.flow.tracing import Flow
from labkit.sim.internals.fake_gpu import unseen
from labkit.sim.memory import Index
from labkit.sim.profile import Profile, profile
from labkit.sim.record import LaunchRecord

_ACCESS_BYTES, _LANE_BYTES = 600, 9  # at most, for an access's objects, and an offset with its mask


def _conflicts(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.kind in (*RACES, "same-value")]


@dataclass(eq=False, repr=False)
class Launch(LaunchRecord):
    """One simulated `kernel[grid](...)`: its record, and what was found while it ran."""

    all_findings: list[Finding] = field(default_factory=list)
    configuration: str | None = None  # the autotune configuration that it ran with

    @property
    def findings(self) -> list[Finding]:
        """Its races, and then the harmless cases in which two programs store the same value."""
        return _conflicts(self.all_findings)

    def profile(self, arch: str | None = None) -> Profile:
        """What a profiler would count for this launch on a GPU: by default, the simulation's."""
        return profile(self, self.arch if arch is None else arch)

    def size(self) -> int:
        """An upper estimate of the bytes that the record keeps alive, its tensors included."""
        storages = {id(s): s.nbytes() for s in (b.tensor.untyped_storage() for b in self.buffers)}
        lanes = (
            (a.byte_offsets.size + a.masked) * (_LANE_BYTES + a.width * (a.kind == "store"))
            for a in self.accesses
        )
        return sum(storages.values()) + _ACCESS_BYTES * len(self.accesses) + sum(lanes)

    def __repr__(self) -> str:
        return f"<launch of {self.name}, grid {self.grid}, {len(self.accesses)} accesses>"


class DroppedLaunch(Launch):
    """What is left of a launch whose accesses and tensors were dropped to save memory."""

    def __init__(self, launch: Launch) -> None:
        self.kernel, self.grid, self.arch = launch.kernel, launch.grid, launch.arch
        scalars = launch.arguments.items()
        self.arguments = {k: v for k, v in scalars if isinstance(v, int | float | str | None)}
        self.all_findings = [replace(finding, accesses=()) for finding in launch.all_findings]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(
                f"this launch of {self.name} has no {name}: its record was dropped to save memory. "
                "Pass max_record=None to labkit.check to keep every launch's."
            )

    def __repr__(self) -> str:
        return f"<launch of {self.name}, grid {self.grid}, with its record dropped>"


@dataclass
class Trace:
    """Everything that happened inside one session."""

    launches: list[Launch] = field(default_factory=list)
    all_findings: list[Finding] = field(default_factory=list)  # in the order of their discovery
    errors: list[KernelError] = field(default_factory=list)  # that were raised, even if caught
    result: Any = None  # what the function that was given to `run` returned
    exception: Exception | None = None  # what it raised instead: one of `errors`, or its own
    operations: list[KeptOperation] = field(default_factory=list)  # only with `keeps_values`
    # The launches that still have their records, oldest first: the position and size of each.
    _kept: deque[tuple[int, int]] = field(default_factory=deque, repr=False)
    _kept_bytes: int = field(default=0, repr=False)

    @property
    def findings(self) -> list[Finding]:
        """The races, and the harmless cases in which two programs store the same value."""
        return _conflicts(self.all_findings)

    @property
    def warnings(self) -> list[Finding]:
        """Probable mistakes, and checks that were left out: one for each kind and line."""
        return first_of_each(each for each in self.all_findings if each.is_warning)

    def explain(self, index: int | Index, tensor: torch.Tensor | None = None) -> Story:
        """How one element came to be: each line that had a part in it, with its values.

        The `tensor` is by default the last that was written. What the kernels read must not have
        changed since, unless the trace was made with `keeps_values=True`.
        """
        launches = [each for each in self.launches if not isinstance(each, DroppedLaunch)]
        if tensor is None:
            writes = (a for each in launches[::-1] for a in each.accesses[::-1] if a.kind != "load")
            if (last := next((a for a in writes if not a.buffer.on_chip), None)) is None:
                raise ValueError("no launch of this trace wrote anything")
            tensor = last.buffer.tensor
        operations = self.operations if len(launches) == len(self.launches) else []
        with unseen():
            index = index if isinstance(index, tuple) else (index,)
            if tensor[index].ndim:
                raise IndexError(
                    f"{index} is not one element of a tensor of shape {tuple(tensor.shape)}"
                )
            heading = f"Element {list(index)} is {tensor[index].item():.7g}."
            return tell(Flow(launches, operations, tensor, index), heading)

    def add(self, launch: Launch, max_record: int | None) -> None:
        """Add a launch that has ended, and drop the oldest records that exceed `max_record`."""
        while max_record is not None and self._kept_bytes > max_record:
            position, size = self._kept.popleft()
            self._kept_bytes -= size
            self._drop(position)
        if max_record is not None:
            self._kept.append((len(self.launches), size := launch.size() if max_record else 1))
            self._kept_bytes += size
        self.launches.append(launch)

    def _drop(self, position: int) -> None:
        """Only this trace lets go of a launch, so whoever else holds it still has it whole."""
        launch = self.launches[position]
        self.launches[position] = DroppedLaunch(launch)
        if dropped := set(map(id, launch.findings)):
            self.all_findings = [
                replace(f, accesses=()) if id(f) in dropped else f for f in self.all_findings
            ]
