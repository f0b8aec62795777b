"""What every kind of task has: hints, a solution, and a verdict."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from IPython.display import display

from labkit.sim.source import Site
from labkit.tasks.scorecard import Scorecard
from labkit.ui.picture import Picture
from labkit.ui.text import Markdown, source

Cause = Literal[
    "passed", "unsolved", "signature", "error", "out of bounds", "race", "deadlock",
    "input changed", "unwritten", "wrong", "rule", "compile",
]  # fmt: skip
# From the best down. A task that is checked several times keeps its best.
RESULTS = ("efficient", "right", "wrong", "copied", "unsolved", "not reached", "absent")
PASSING = RESULTS[:2]


@dataclass(frozen=True, repr=False)
class Verdict:
    cause: Cause
    message: str
    picture: Picture | None = None
    efficient: bool = field(default=False, kw_only=True)  # right, and about as fast as the model
    scorecard: Scorecard | None = field(default=None, kw_only=True)
    suspects: Sequence[Site] = field(default=(), kw_only=True)  # of a wrong value, likeliest first

    @property
    def passed(self) -> bool:
        """Whether the answer is right, and within the task's rules."""
        return self.cause == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message

    def _ipython_display_(self) -> None:
        print(self.message)
        if self.picture:
            display(self.picture)


class Grade(NamedTuple):
    result: str  # one of `RESULTS`
    details: str = ""  # the cause of a failure, or what makes a right answer slow


class Task(ABC):
    name: str  # in the chapter's `exercises`, and of the reader's function
    hints: Sequence[str]
    best = Grade("not reached")
    _hints_given = 0

    def check(self, *answers: Any, **named: Any) -> Verdict:
        """Judge one answer: a kernel, a launcher or a number, whichever the task asks for."""
        answer, *more = (*answers, *named.values()) or (None,)
        if more:
            message = f"✗ Give one answer, and not {len(more) + 1}."
            if isinstance(answer, int):
                message += " Write a number with no comma in it, as in 1024."
            return Verdict("signature", message)
        verdict = self.judge(answer)
        grades = self.best, self._grade(answer, verdict)
        self.best = min(grades, key=lambda grade: RESULTS.index(grade.result))
        return verdict

    def _grade(self, answer: Any, verdict: Verdict) -> Grade:
        if answer is getattr(self, "answer", self):
            return Grade("copied", "the model answer itself was checked")
        if verdict.efficient:
            return Grade("efficient")
        if verdict.passed:
            card = verdict.scorecard
            return Grade("right", f"limited by {card.yours.limited_by}" if card else "")
        return Grade("unsolved") if verdict.cause == "unsolved" else Grade("wrong", verdict.cause)

    @abstractmethod
    def judge(self, answer: Any, /) -> Verdict:
        """The verdict on an answer. Unlike `check`, it leaves the reader's progress as it is."""

    @abstractmethod
    def solution(self) -> Markdown: ...

    def hint(self) -> Markdown:
        """The next hint."""
        self._hints_given += 1
        if self._hints_given > len(self.hints):
            every = "\n".join(f"{i}. {hint}" for i, hint in enumerate(self.hints, 1))
            return Markdown(f"{every}\n\nThose are all the hints. `.solution()` shows an answer.")
        number = self._hints_given
        return Markdown(f"**Hint {number} of {len(self.hints)}.** {self.hints[number - 1]}")

    def __repr__(self) -> str:
        return "A task. Use its .check(...), .hint() or .solution()."


def listing(name: str, answer: Any, helpers: Iterable[Any]) -> Markdown:
    """A model answer under the `name` that the task's stub has, ready to paste over it."""
    text = source(*helpers, answer).text
    return Markdown(text.replace(f"def {answer.__name__}(", f"def {name}("))
