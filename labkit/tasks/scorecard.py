"""How fast a right answer would be at a real size, beside the model answer."""

import textwrap
from dataclasses import dataclass

from labkit import _tables
from labkit.sim import Estimate
from labkit.sim.profile.tables import Remark

_WIDTH = 100
# The kinds of remark whose cure lies in the kernel's code, whatever its blocks and its grid.
_ON_THE_CODE = {"not-pipelined", "no-tensor-cores", "layout-change", "strided", "queue"}
_ABOUT = 1.25  # times the model's time: a smaller gap is within the estimate's error


@dataclass(frozen=True)
class Scorecard:
    yours: Estimate
    model: Estimate
    given: str  # the sizes of the input
    # The usual cures are other blocks and grids, which are no help where the task fixes those.
    gives_cure: bool

    @property
    def ratio(self) -> float:
        """It is rounded as it is shown, so that the verdict agrees with the table."""
        yours, model = (round(each.microseconds or 0, 1) for each in (self.yours, self.model))
        return round(float(yours / model), 2)

    @property
    def is_efficient(self) -> bool:
        return self.ratio <= _ABOUT

    def _own_remark(self) -> Remark | None:
        """The costliest remark on the answer's code that the model answer does not get."""
        yours, models = (
            [remark for each in e.launches if each.profile for remark in each.profile.remarks]
            for e in (self.yours, self.model)
        )
        kinds = _ON_THE_CODE - {remark.kind for remark in models}
        return next((each for each in yours if each.kind in kinds and each.cost > 0.1), None)

    def __str__(self) -> str:
        rows: list[_tables.Row] = [
            ["estimated µs", *(f"{each.microseconds:,.1f}" for each in (self.yours, self.model))],
            ["limited by", self.yours.limited_by, self.model.limited_by],
        ]
        table = textwrap.indent(_tables.as_text(["", "yours", "model"], rows, left=1), "  ")
        estimate = f"This is an estimate for an H100, with {self.given}:\n{table}"
        if self.is_efficient:
            speed = "faster than" if self.ratio < 1 / _ABOUT else "about as fast as"
            return f"It is {speed} the model answer.\n{estimate}"
        cause, cure, site = self.yours.causes[self.yours.limited_by or ""]
        if remark := self._own_remark():  # it says more than the limit that follows from it
            cause, site = remark.text, remark.site
        times = f"{self.ratio:g}" if self.ratio < 10 else f"{self.ratio:,.0f}"
        lines = [
            f"But it would take {times} times as long as the model answer.\n{estimate}",
            textwrap.fill(cause, _WIDTH),
            site,
            textwrap.fill(cure if self.gives_cure else "Compare it with .solution().", _WIDTH),
        ]
        return "\n".join(str(line) for line in lines if line)
