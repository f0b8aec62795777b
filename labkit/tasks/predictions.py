"""A task whose answer is one number: predict a figure of a launch, and then see the real one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from labkit.sim import Launch, run
from labkit.tasks.task import Task, Verdict
from labkit.ui.picture import Picture
from labkit.ui.text import Markdown


@dataclass(repr=False)
class Prediction(Task):
    """`figure` reads the answer off the launch that `start` makes. `saying` has a place for it."""

    start: Callable[[], object]
    figure: Callable[[Launch], int]
    saying: str
    why: str
    picture: Callable[[Launch], Picture]
    hints: Sequence[str]
    resident: int | None = None  # how many programs run at once, if not as many as on a GPU

    def __post_init__(self) -> None:
        self.name = self.start.__name__

    @classmethod
    def of(cls, *hints: str, **fields: Any) -> Callable[[Any], Self]:
        """A decorator that turns a function which makes the launch into the task of its name."""
        return lambda start: cls(start, hints=hints, **fields)

    def solution(self) -> Markdown:
        """The real figure, and the reason for it."""
        return Markdown(f"{self.saying.format(self.figure(self.launch()))} {self.why}")

    def judge(self, guess: Any) -> Verdict:
        """Run the launch, and show its real figure beside `guess`."""
        if guess is None or guess is ...:
            return Verdict("unsolved", "Not solved yet: put your number in the brackets.")
        if isinstance(guess, bool) or not isinstance(guess, Real):
            return Verdict("signature", f"✗ Give one number, and not a {type(guess).__name__}.")
        launch = self.launch()
        real = self.figure(launch)
        told = f"{self.saying.format(real)}\n{self.why}"
        if guess == real:
            return Verdict("passed", f"✓ {told}", self.picture(launch), efficient=True)
        return Verdict("wrong", f"✗ You said {guess}. {told}", self.picture(launch))

    def launch(self) -> Launch:
        """The launch in question. It is the book's own, so it needs no fake GPU to check it."""
        return run(self.start, resident=self.resident, fake_gpu=False).launches[-1]
