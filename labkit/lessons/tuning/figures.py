"""What the autotuner does, and when."""

from collections.abc import Callable, Mapping, Sequence

import torch
from matplotlib.patches import Patch, Rectangle

from labkit.lessons.tuning.keys import Shape, tuned_at
from labkit.ui.picture import INK, PROGRAM_COLOURS, WIDTH, Picture, Sheet

_REAL, _TUNING = PROGRAM_COLOURS[:2]


def autotuning() -> Picture:
    """A diagram of the launches that two calls with one key make."""
    trials = [label for name in "ABC" for label in (name, name, "…")]
    calls = {"first call": [*trials, "B"], "a later call": ["B"]}
    note = (
        "A diagram, and no measurement. A, B and C are configurations, and B proves the fastest. "
        "Every box in a row is a launch on the same tensors: the ones that you passed."
    )
    sheet = Sheet("The first call runs your kernel many times, and a later call once", 1.9, [note])
    axes = sheet.panel(1.2, 0.05, WIDTH - 1.5, 1.1)
    for row, labels in enumerate(calls.values()):
        for place, label in enumerate(labels):
            colour = _REAL if place == len(labels) - 1 else _TUNING
            axes.add_patch(Rectangle((place + 0.05, row - 0.38), 0.9, 0.76, color=colour))
            axes.text(place + 0.5, row, label, ha="center", va="center", color=INK)
    axes.set(xlim=(0, len(trials) + 1), ylim=(1.5, -0.5), xticks=[], xlabel="launches, in order")
    axes.set_yticks(range(len(calls)), list(calls))
    meanings = {_TUNING: "a trial, to be timed", _REAL: "the launch that you asked for"}
    sheet.legend(Patch(color=colour, label=label) for colour, label in meanings.items())
    return sheet.finish()


def tunings(
    launchers: Mapping[str, Callable[[torch.Tensor], object]], shapes: Sequence[Shape]
) -> Picture:
    """A row for each launcher, which is called on matrices of these shapes in turn."""
    origins = {name: tuned_at(launcher, shapes) for name, launcher in launchers.items()}
    counts = [len(set(calls)) for calls in origins.values()]
    title = f"The key decides how many of these {len(shapes)} calls tune: "
    height = 0.5 * len(origins)
    note = "A blue box names the rows of the earlier call whose winner it takes."
    sheet = Sheet(title + ", ".join(map(str, counts)), height + 1.0, [note])
    axes = sheet.panel(1.7, 0.05, WIDTH - 1.9, height)
    for row, calls in enumerate(origins.values()):
        for call, origin in enumerate(calls):
            colour = _TUNING if origin == call else _REAL
            label = "tunes" if origin == call else f"as {shapes[origin][0]:,}"
            axes.add_patch(Rectangle((call - 0.46, row - 0.4), 0.92, 0.8, color=colour))
            axes.text(call, row, label, ha="center", va="center", size=8.5, color=INK)
    axes.set(xlim=(-0.5, len(shapes) - 0.5), ylim=(len(origins) - 0.5, -0.5), ylabel="key")
    axes.set_xlabel("rows of x, call by call")
    axes.set_xticks(range(len(shapes)), [f"{rows:,}" for rows, _ in shapes])
    axes.set_yticks(range(len(origins)), list(origins))
    meanings = {_TUNING: "times every configuration", _REAL: "uses an earlier winner"}
    sheet.legend(Patch(color=colour, label=label) for colour, label in meanings.items())
    return sheet.finish()
