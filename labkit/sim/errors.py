"""What the simulator raises."""

from collections.abc import Iterable

from labkit._triton.interpreter.contract import Site as Site

Index = tuple[int, ...]

TOO_LARGE = "too large to check"
UNSUPPORTED = "that the simulator cannot run"


class KernelError(Exception):
    """A kernel did something wrong, or something that the simulator cannot follow.

    Attributes:
        argument: The name of the kernel argument at fault, such as ``"x_ptr"``.
        index: The element of that argument, in the tensor's own shape.
        programs: The programs involved, numbered with grid axis 0 running fastest.
        site: The source line.
    """

    _unchecked = ""  # if it is the simulator that fell short, how: such as "too large to check"

    def __init__(
        self,
        message: str,
        *,
        argument: str | None = None,
        index: Index | None = None,
        programs: Iterable[int] = (),
        site: Site | None = None,
    ) -> None:
        super().__init__(message)
        self.argument = argument
        self.index = index
        self.programs = tuple(programs)
        self.site = site

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback: the message already has the line."""
        return f"\x1b[31m{type(self).__name__}\x1b[0m: {self}".splitlines()


class OutOfBoundsError(KernelError):
    """An unmasked lane points outside the tensor that its pointer came from."""


class RaceError(KernelError):
    """The result depends on which of two programs, warps or lanes gets there first."""


class DeadlockError(KernelError):
    """Every running program waits for something that can no longer happen."""


class KernelWarning(UserWarning):
    """Probably a mistake, or something that could not be checked. The launch goes on.

    Attributes:
        kind: Such as ``"lane-race"``. docs/simulator.md lists them.
        site: The source line.
    """

    def __init__(self, message: str, kind: str = "", site: Site | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.kind = kind
        self.site = site


def unchecked(error: KernelError, why: str) -> KernelError:
    """Mark an error as one that finds no fault with the kernel."""
    error._unchecked = why
    return error


def element(argument: str, index: Index) -> str:
    """Spell an element as a reader would index it: ``x_ptr[2, 5]``."""
    return f"{argument}[{', '.join(map(str, index or (0,)))}]"
