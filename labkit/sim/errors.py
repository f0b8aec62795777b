"""What the simulator raises, and how it points at a line of a kernel."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

Index = tuple[int, ...]


@dataclass(frozen=True)
class Site:
    """One line of a kernel's source."""

    function: str
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        # A notebook cell's file is a temporary name that would tell the reader nothing.
        in_cell = "ipykernel_" in self.file or self.file.startswith("<")
        where = "line " if in_cell else f"{PurePath(self.file).name}:"
        return f"  {self.function}, {where}{self.line}\n    {self.text}"


class KernelError(Exception):
    """A kernel did something wrong, or something that the simulator cannot follow.

    Attributes:
        argument: The name of the kernel argument at fault, such as ``"x_ptr"``.
        index: The element of that argument, in the tensor's own shape.
        programs: The programs involved, numbered with grid axis 0 running fastest.
        site: The source line.
    """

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
    """The result depends on which of two programs, or two lanes, gets there first."""


class DeadlockError(KernelError):
    """Every running program waits for something that can no longer happen."""


def element(argument: str, index: Index) -> str:
    """Spell an element as a reader would index it: ``x_ptr[2, 5]``."""
    return f"{argument}[{', '.join(map(str, index or (0,)))}]"
