"""Where each doubt about a value arose, and what is said when one reaches a result."""

from typing import TYPE_CHECKING, NamedTuple

from labkit._triton.interpreter.contract import DOUBT_SHIFT, Array, Doubt, Site
from labkit.sim import reports

if TYPE_CHECKING:
    from labkit.sim.machine import Machine

_LAST = (1 << DOUBT_SHIFT) - 1  # marks count down from here, so that the earliest is the greatest


class _Wording(NamedTuple):
    kind: str
    cause: str  # with a place for the details
    cure: str
    certain: bool = False  # whether it is an error, in `labkit.check`


_NOT_FINITE = _Wording(
    "not-finite",
    "makes {}.",
    "Work in a wider type, as with .to(tl.float32); subtract the maximum before an exp; or guard "
    "the case with tl.where.",
)
_FALSE_HINT = _Wording(
    "false-hint",
    "promises with {}. The compiler trusts that, and may read or write other elements.",
    "Remove the hint, or promise no more than always holds.",
)
_UNWRITTEN = _Wording(
    "unwritten-read",
    "reads {}, which nothing has written.",
    "Allocate it with torch.zeros, or write it before it is read.",
)
_WORDINGS = {
    Doubt.MASKED: _Wording(
        "masked-lanes",
        "has a masked load with no other=, so the lanes that are off hold undefined values.",
        "Give the load other= (a block pointer takes padding_option=), or keep those lanes out "
        "with a mask or tl.where.",
    ),
    Doubt.POLE: _NOT_FINITE,
    Doubt.OVERFLOW: _NOT_FINITE,
    Doubt.HIDDEN_OVERFLOW: _NOT_FINITE._replace(cause="makes {}, which a later step hides."),
    Doubt.LOOSE_HINT: _FALSE_HINT,
    Doubt.HINT: _FALSE_HINT._replace(certain=True),
    Doubt.UNWRITTEN: _UNWRITTEN,  # only copied so far, and the copy may never be used
    Doubt.FROM_UNWRITTEN: _UNWRITTEN._replace(certain=True),
}


class _Origin(NamedTuple):
    program: int
    site: Site
    details: str


class Doubts:
    """One launch's `contract.Doubts`."""

    def __init__(self, machine: "Machine") -> None:
        self._machine = machine
        self._origins: list[_Origin] = []
        self._numbers: dict[tuple[Doubt, Site], int] = {}
        self._reported: set[int] = set()

    def mark(self, doubt: Doubt, details: str = "") -> int:
        site = self._machine.site()
        if (doubt, site) not in self._numbers:
            self._numbers[doubt, site] = _LAST - len(self._origins)
            self._origins.append(_Origin(self._machine.program, site, details))
        return doubt << DOUBT_SHIFT | self._numbers[doubt, site]

    def reach(self, marks: Array, result: str) -> None:
        machine = self._machine
        for mark in sorted(set(marks[marks > 0].tolist()) - self._reported, reverse=True):
            self._reported.add(mark)
            wording = _WORDINGS[Doubt(mark >> DOUBT_SHIFT)]
            program, site, details = self._origins[_LAST - (mark & _LAST)]
            here = machine.site()
            where = "on that line." if here == site else f"here:\n{here}"
            error = reports.fault(
                machine.launch,
                program,
                site,
                wording.cause.format(details),
                f"That reaches {result} {where}\n{wording.cure}",
            )
            if wording.certain and machine.settings.raises_on_values:
                raise error
            machine.launch._warn(wording.kind, site, str(error))
