"""A task whose answer is the name of a limit: predict it, and then see the estimate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import labkit
from labkit import ui
from labkit.bench.cases import Call
from labkit.tasks import Task, Verdict
from labkit.ui.text import Markdown

CHOICES = ("memory", "waiting", "instructions", "tensor cores")
_LISTED = ", ".join(f'"{name}"' for name in CHOICES)


@dataclass(repr=False)
class LimitPrediction(Task):
    """The right answer is whatever limits the call that `prepare` gives, by its estimate."""

    prepare: Callable[[], Call]
    why: str
    hints: Sequence[str]

    def __post_init__(self) -> None:
        self.name = self.prepare.__name__

    @classmethod
    def of(cls, *hints: str, why: str) -> Callable[[Any], Self]:
        """A decorator that turns a function which gives the call into the task of its name."""
        return lambda prepare: cls(prepare, why, hints)

    def solution(self) -> Markdown:
        """The limit, and the reason for it."""
        return Markdown(self._told(labkit.estimate(self.prepare()).limited_by))

    def judge(self, guess: Any) -> Verdict:
        """Estimate the launch, and show its limits beside `guess`."""
        if guess is None or guess is ...:
            return Verdict("unsolved", f"Not solved yet: put one of {_LISTED} in the brackets.")
        if (name := " ".join(str(guess).lower().replace("_", " ").split())) not in CHOICES:
            return Verdict("signature", f"✗ Give one of {_LISTED}, with its quotes.")
        estimate = labkit.estimate(self.prepare())
        told, picture = self._told(estimate.limited_by), ui.limits(estimate)
        if name == estimate.limited_by:
            return Verdict("passed", f"✓ {told}", picture, efficient=True)
        return Verdict("wrong", f'✗ You said "{name}". {told}', picture)

    def _told(self, limit: str | None) -> str:
        return f'By the estimate for an H100, the limit is "{limit}".\n{self.why}'
