"""The limit that binds at each setting to which chapters 0 to 5 send their reader."""

import importlib

import pytest
import torch

import labkit
from labkit.lessons.basics.steps import add_relu
from labkit.ui.stopwatch import model_of
from labkit.ui.times import Times

# The controls of each chapter's explorer, in the order of its sweep's choices, and what binds.
BINDING = [
    ("basics", (128, 4, 1, 1000, "i < n"), "starting programs"),
    ("basics", (512, 4, 1, 1000, "i < n"), "memory"),
    ("basics", (512, 4, 1, 1024, "i < n"), "memory"),
    ("basics", (128, 4, 4, 1024, "i < n"), "memory"),
    ("basics", (64, 4, 4, 1024, "i < n"), "starting programs"),
    ("conv1d", (16, 256, 1, 4, 4), "memory"),
    ("conv1d", (4, 512, 4, 1, 16), "spills"),
    ("gather", (8, 16, 1, 16, "random"), "starting programs"),
    ("gather", (32, 16, 1, 16, "random"), "memory"),
    ("gather", (32, 16, 1, 2, "consecutive"), "starting programs"),
    ("tiles", (16, 16, "transpose", "pointers", "32 × 48"), "memory"),
    ("tiles", (8, 16, "transpose", "pointers", "32 × 48"), "starting programs"),
    ("tiles", (2, 64, "transpose", "pointers", "32 × 48"), "L2 cache"),
    ("tiles", (2, 64, "copy", "pointers", "32 × 48"), "starting programs"),
    ("tiles", (16, 64, "copy", "descriptor", "32 × 48"), "memory"),
    ("atomics", ("shared bins", 512, 128, 8), None),
    ("atomics", ("global atomics", 512, 128, 8), "atomics"),
    ("atomics", ("4 replicas", 512, 128, 8), "atomics"),
    ("atomics", ("up to 32 copies", 512, 128, 8), "memory"),
    ("barriers", (128, 4, "the whole grid"), None),
]


@pytest.mark.sweep
@pytest.mark.parametrize(("chapter", "values", "limit"), BINDING, ids=str)
def test_an_explorer_names_the_limit_and_its_recording_agrees(chapter, values, limit):
    sweep = importlib.import_module(f"labkit.lessons.{chapter}.sweep").SWEEP
    setting = dict(zip(sweep.choices, values, strict=True))
    record = Times(sweep).record(setting)
    estimate = labkit.estimate(
        lambda: sweep.launch(sweep.arguments(torch.device("cuda"), setting), setting),
        card=model_of(record.card),
    )
    assert estimate.launches and estimate.limited_by == limit, estimate
    if limit == "memory":
        assert record.median_us < 1.6 * estimate.limits["memory"]
    else:
        assert record.ratio > 1.5


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("block", "warps", "limit"),
    [(32, 4, "starting programs"), (1024, 4, "memory"), (128, 16, "waiting")],
)
def test_the_page_on_limits_meets_three_of_them(block, warps, limit):
    large = torch.empty(2, 2**26)
    assert labkit.estimate(lambda: add_relu(*large, block, warps)).limited_by == limit
