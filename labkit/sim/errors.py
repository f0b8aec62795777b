"""The exceptions and the warning in which a finding reaches a program."""

from collections.abc import Iterable
from typing import Any

import triton

from labkit.sim.findings import Finding
from labkit.sim.internals.launches import PlainError
from labkit.sim.memory import Index
from labkit.sim.source import Site


class KernelError(PlainError):
    """A kernel did something wrong, or something that the simulator cannot follow.

    Attributes:
        argument: The name of the kernel argument at fault, such as ``"x_ptr"``.
        index: The element of that argument, in the tensor's own shape.
        programs: The programs involved, numbered with grid axis 0 running fastest.
        site: The source line.
        finding: All that is known of it, if it comes from a launch.
    """

    def __init__(
        self,
        message: str,
        *,
        argument: str | None = None,
        index: Index | None = None,
        programs: Iterable[int] = (),
        site: Site | None = None,
        finding: Finding | None = None,
    ) -> None:
        Exception.__init__(self, message)  # some subclasses are Triton's too, with other arguments
        self.argument = argument
        self.index = index
        self.programs = tuple(programs)
        self.site = site
        self.finding = finding

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> Any:
        return Exception.__reduce__(self)


class OutOfBoundsError(KernelError):
    """An unmasked lane points outside the tensor that its pointer came from."""


class RaceError(KernelError):
    """The result depends on which of two programs, warps or lanes gets there first."""


class DeadlockError(KernelError):
    """Every running program waits for something that can no longer happen."""


class CompilerError(KernelError, triton.CompilationError):
    """The compiler refuses the kernel."""


class ResourceError(KernelError, triton.OutOfResources):
    """The launch needs more than the card has."""


class DeviceError(KernelError, RuntimeError, ValueError):
    """CUDA refuses a call. On a GPU, PyTorch raises a `RuntimeError`, and Triton a `ValueError`."""


class KernelWarning(UserWarning):
    """Probably a mistake, or something that could not be checked. The launch goes on.

    Attributes:
        kind: Such as ``"lane-race"``. docs/check.md lists them.
        site: The source line.
    """

    def __init__(self, message: str, kind: str = "", site: Site | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.kind = kind
        self.site = site


_BY_KIND = {
    "out-of-bounds": OutOfBoundsError,
    "race": RaceError,
    "colliding-store": RaceError,
    "deadlock": DeadlockError,
    "compile": CompilerError,
    "resources": ResourceError,
    "stream-race": RaceError,
    "device": DeviceError,
    "capture": DeviceError,
}


def error_for(finding: Finding) -> KernelError:
    return _BY_KIND.get(finding.kind, KernelError)(
        finding.message,
        argument=finding.argument,
        index=finding.index,
        programs=finding.programs,
        site=finding.site,
        finding=finding,
    )
