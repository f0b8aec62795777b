"""A task whose answer is the name of a limit: predict it, and then see the estimate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import labkit
from labkit import ui
from labkit.tasks import Task, Verdict
from labkit.ui.text import Markdown

CHOICES = ("memory", "waiting", "instructions", "tensor cores")
_LISTED = ", ".join(f'"{name}"' for name in CHOICES)


@dataclass(repr=False)
class LimitPrediction(Task):
    """The right answer is whatever limits the launch that `start` makes, by its estimate."""

    start: Callable[[], object]
    why: str
    hints: Sequence[str]

    def __post_init__(self) -> None:
        self.name = self.start.__name__

    @classmethod
    def of(cls, *hints: str, why: str) -> Callable[[Any], Self]:
        """A decorator that turns a function which makes the launch into the task of its name."""
        return lambda start: cls(start, why, hints)

    def solution(self) -> Markdown:
        """The limit, and the reason for it."""
        return Markdown(self._told(labkit.estimate(self.start).limited_by))

    def judge(self, guess: Any) -> Verdict:
        """Estimate the launch, and show its limits beside `guess`."""
        if guess is None or guess is ...:
            return Verdict("unsolved", f"Not solved yet: put one of {_LISTED} in the brackets.")
        if (name := " ".join(str(guess).lower().replace("_", " ").split())) not in CHOICES:
            return Verdict("signature", f"✗ Give one of {_LISTED}, with its quotes.")
        estimate = labkit.estimate(self.start)
        told, picture = self._told(estimate.limited_by), ui.limits(estimate)
        if name == estimate.limited_by:
            return Verdict("passed", f"✓ {told}", picture, efficient=True)
        return Verdict("wrong", f'✗ You said "{name}". {told}', picture)

    def _told(self, limit: str | None) -> str:
        return f'By the estimate for an H100, the limit is "{limit}".\n{self.why}'
