"""No label of an explorer's figures runs into its neighbour."""

import itertools

import pytest
import torch

import labkit
from labkit import ui
from labkit.lessons.basics import explorer
from labkit.ui.curve import Point, curve
from labkit.ui.picture import NARROW, Sheet
from tests.ui.test_explore import double

GAP = 2  # pixels


@pytest.fixture
def collisions(monkeypatch):
    """The pairs of neighbouring labels that nearly touch, in all that the test draws."""
    found, finish = [], Sheet.finish

    def finish_and_look(sheet, *arguments):
        picture = finish(sheet, *arguments)
        for axes in sheet.figure.axes:
            groups = [[text for text in axes.texts if text.get_text().isdigit()]]
            for axis in (axes.xaxis, axes.yaxis):
                low, high = sorted(axis.get_view_interval())
                groups.append(
                    [t.label1 for t in axis.get_major_ticks() if low <= t.get_loc() <= high]
                )
            for group in groups:
                level = [text for text in group if text.get_text() and not text.get_rotation()]
                for a, b in itertools.pairwise(level):
                    if a.get_window_extent().padded(GAP).overlaps(b.get_window_extent()):
                        found.append((picture.title, a.get_text(), b.get_text()))
        return picture

    monkeypatch.setattr(Sheet, "finish", finish_and_look)
    return found


@pytest.mark.parametrize(
    "labels",
    [
        ["global atomics", "4 replicas", "shared bins", "up to 32 copies"],
        ["random", "consecutive", "a few rows, repeated"],
        [str(2**n) for n in range(10, 17)],
        [str(n) for n in range(13)],
        ["torch.float32", "torch.float16", "torch.bfloat16"],
    ],
)
def test_a_curves_labels(collisions, labels):
    points = tuple(Point(label, 3.0**n, 1.0) for n, label in enumerate(labels))
    curve.__wrapped__("control", points, 0, ("H100", "H100"))
    assert collisions == []


def test_threads_100_to_127(collisions):
    explorer._warps.__wrapped__(4, 128)
    assert collisions == []


@pytest.mark.parametrize(("itemsize", "stride"), [(4, 8), (8, 3), (8, 8), (2, 1)])
@pytest.mark.sweep
def test_a_warps_threads_and_rows(collisions, itemsize, stride):
    explorer._threads.__wrapped__((8, 32), itemsize, stride, 4, 1, True)
    assert collisions == []


@pytest.mark.parametrize("n", [96, 256, 1024])
def test_the_rows_of_a_short_panel(collisions, n):
    with labkit.simulate() as trace:
        double(torch.ones(n))
    ui.touched(trace, width=NARROW)
    assert collisions == []
