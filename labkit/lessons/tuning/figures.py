"""What the autotuner does, and when."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from labkit.lessons.tuning.keys import Shape, tuned_at
from labkit.ui.colours import PROGRAM_COLOURS
from labkit.ui.picture import WIDTH, Picture, Sheet, draw_cells

_REAL, _TUNING = PROGRAM_COLOURS[:2]


def autotuning() -> Picture:
    """A diagram of the launches that two calls with one key make."""
    labels = [[*"AA…BB…CC…B"], ["B", *[""] * 9]]
    note = (
        "A diagram, and no measurement. A, B and C are configurations, and B proves the fastest. "
        "Every box in a row is a launch on the same tensors: the ones that you passed."
    )
    sheet = Sheet("The first call runs your kernel many times, and a later call once", 1.9, [note])
    axes = sheet.panel(1.2, 0.05, WIDTH - 1.5, 1.1)
    draw_cells(axes, [[*[_TUNING] * 9, _REAL], [_REAL, *["white"] * 9]], labels, size=10, gap=7)
    axes.set(xticks=[], xlabel="launches, in order")
    axes.set_yticks([0, 1], ["first call", "a later call"])
    return sheet.finish({"a trial, to be timed": _TUNING, "the launch that you asked for": _REAL})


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
    tunes = np.array([*origins.values()]) == np.arange(len(shapes))
    takes = [[f"as\n{shapes[origin][0]:,}" for origin in calls] for calls in origins.values()]
    draw_cells(axes, np.where(tunes, _TUNING, _REAL), np.where(tunes, "tunes", takes), gap=5)
    axes.set(xlabel="rows of x, call by call", ylabel="key")
    axes.set_xticks(range(len(shapes)), [f"{rows:,}" for rows, _ in shapes])
    axes.set_yticks(range(len(origins)), list(origins))
    return sheet.finish({"times every configuration": _TUNING, "uses an earlier winner": _REAL})
