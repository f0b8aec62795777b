"""Where each tainted value arose, and what is said when one reaches a result."""

from typing import Any, Literal, NamedTuple

from labkit.sim.findings import Stop
from labkit.sim.internals.interpreter.contract import TAINT_SHIFT, Array, Taint
from labkit.sim.source import Site

_RESULTS = {
    "value": "the value stored",
    "address": "an address or a mask",
    "branch": "a branch or a loop",
}
_LAST = (1 << TAINT_SHIFT) - 1  # marks count down from here, so that the earliest is the greatest


class _Wording(NamedTuple):
    kind: str
    cause: str  # with a place for the details
    cure: str
    certain: bool = False  # whether it is an error, on a fake GPU


_NOT_FINITE = _Wording(
    "not-finite",
    "makes {}.",
    "Work in a wider type: convert before this step, as with .to(tl.float32). If this step is a "
    "cast or a store, it is the result that needs the wider type.",
)
_INFINITIES_MEET = (
    "If an infinity is meant, as when the maximum m of a row that is all masked is subtracted, "
    'subtract tl.where(m == -float("inf"), 0, m) instead, and leave a running maximum itself as it '
    "is. If not, mend the line that makes it."
)
# For the lanes of a masked load, by the first reduction that they went into.
_NEUTRAL = {
    "sum": (
        "Give the load other=0, as they go into a sum (a block pointer takes "
        'padding_option="zero"). After a step such as x - mean, zero them again with tl.where.'
    ),
    **{
        name: f"Give the load other={value}, as they go into a {name}. But with a block pointer, "
        "or a step between such as tl.abs or tl.dot, set them to that with tl.where, just before."
        for name, value in (("maximum", '-float("inf")'), ("minimum", 'float("inf")'))
    },
}
_FALSE_HINT = _Wording(
    "false-hint",
    "promises with {}. The compiler trusts that, and may read or write other elements.",
    "Remove the hint, or promise no more than always holds.",
)
_UNWRITTEN = _Wording(
    "unwritten-read",
    "reads {}, which nothing has written.",
    "If that element is spare, keep it out with mask= and other=. If it should hold data, mend the "
    "grid or the mask of what writes it. Start from torch.zeros only if this kernel adds to it.",
)
_WORDINGS = {
    Taint.MASKED: _Wording(
        "masked-lanes",
        "has a masked load with no other=, so the lanes that are off hold undefined values.",
        "If those lanes are spare, keep them out there with a mask or tl.where. If they are "
        "padding, as for tl.dot, give the load other=0, or whatever they stand for (a block "
        "pointer takes padding_option=).",
    ),
    Taint.WRAPPED: _Wording(
        "integer-overflow",
        "has a product that is too large for 32 bits: {}.",
        "Convert a factor first, as in tl.program_id(0).to(tl.int64).",
    ),
    Taint.NARROWED: _Wording(
        "integer-overflow",
        "turns {}, a type with too few bits.",
        "If the whole value counts, use a wider type. If it should saturate, clamp it first. If "
        "only its low bits count, say so with &.",
    ),
    Taint.BY_ZERO: _Wording(
        "not-finite",
        "makes {} by a division by zero.",
        "If the divisor should never be zero, mend it. If it may be, as for an empty row, guard it "
        "with tl.where(divisor == 0, 1, divisor).",
    ),
    Taint.POLE: _NOT_FINITE._replace(
        cure="Before an exp, subtract the maximum, or work in a wider type. Before a log or a "
        "root, mend an input that is wrong, and clamp one that rounding took to zero or below."
    ),
    Taint.OVERFLOW: _NOT_FINITE,
    Taint.HIDDEN_OVERFLOW: _NOT_FINITE._replace(cause="makes {}, which a later step hides."),
    Taint.LOOSE_HINT: _FALSE_HINT,
    Taint.HINT: _FALSE_HINT._replace(certain=True),
    Taint.UNWRITTEN: _UNWRITTEN,  # only copied so far, and the copy may never be used
    Taint.FROM_UNWRITTEN: _UNWRITTEN._replace(certain=True),
    Taint.UPDATED_UNWRITTEN: _UNWRITTEN._replace(
        cure="An atomic starts from what is there, so fill it before each launch: torch.zeros for "
        "a sum or a flag, and torch.full with -inf for a maximum, or inf for a minimum.",
        certain=True,
    ),
    Taint.UNSET_SHARED: _UNWRITTEN._replace(
        cure="Shared memory starts with what other programs left in it. Store to it first, and "
        "then call tl.debug_barrier().",
        certain=True,
    ),
    Taint.BY_THREAD: _Wording(
        "unsupported",
        "has inline PTX that gives the threads that hold one element different results, which the "
        "simulator cannot follow outside that PTX.",
        "Use the result within the same text, or give the call a block with an element for each "
        "thread, as from tl.arange(0, 32 * num_warps).",
    ),
}


class Taints:
    """Hands out the marks of one launch, and reports those that reach a result."""

    def __init__(self, machine: Any, on_fake_gpu: bool) -> None:
        self._machine, self._on_fake_gpu = machine, on_fake_gpu
        self._origins: list[tuple[int, Site, str]] = []  # the program, its line and the details
        self._numbers: dict[tuple[Taint, Site], int] = {}
        self._reported: set[int] = set()
        self._cures: dict[int, str] = {}  # by mark, where more is known than its taint

    def mark(self, taint: Taint, details: str = "") -> int:
        """A mark for lanes that become tainted at the running program's line."""
        site = self._machine.site()
        if (taint, site) not in self._numbers:
            self._numbers[taint, site] = _LAST - len(self._origins)
            self._origins.append((self._machine.program, site, details))
        return taint << TAINT_SHIFT | self._numbers[taint, site]

    def reduced(self, marks: Array, reduction: str) -> None:
        """These marks, some perhaps 0, have gone into a "sum", a "maximum" or a "minimum"."""
        for mark in set(marks[marks >> TAINT_SHIFT == Taint.MASKED].tolist()):
            self._cures.setdefault(mark, _NEUTRAL[reduction])

    def reach(self, marks: Array, result: Literal["value", "address", "branch"]) -> None:
        """These marks, some perhaps 0, have reached a stored value, an address or a branch."""
        machine, unknown = self._machine, marks >= Taint.UNKNOWN << TAINT_SHIFT
        if unknown.any():
            machine.unknown_reaches(result)
        least = Taint.NARROWED if result == "value" else Taint.WRAPPED
        found = set(marks[(marks >= least << TAINT_SHIFT) & ~unknown].tolist())
        for mark in sorted(found - self._reported, reverse=True):
            self._reported.add(mark)
            wording = _WORDINGS[Taint(mark >> TAINT_SHIFT)]
            program, site, details = self._origins[_LAST - (mark & _LAST)]
            cure = _INFINITIES_MEET if "from infinities" in details else wording.cure
            here = machine.site()
            where = "on that line." if here == site else f"here:\n{here}"
            finding = machine.launch.finding_at(
                wording.kind,
                program,
                site,
                wording.cause.format(details),
                f"That reaches {_RESULTS[result]} {where}\n{self._cures.get(mark, cure)}",
                reaches=result,
                reaches_at=here,
                certain=wording.certain and self._on_fake_gpu,
            )
            if finding.certain or finding.kind == "unsupported":
                raise Stop(finding)
            machine.report(finding)
