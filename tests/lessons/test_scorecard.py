"""A right answer is efficient if its estimate at a real size is near the model answer's."""

import re
from dataclasses import replace

import pytest

from labkit.tasks.scorecard import Scorecard
from tests.lessons.test_cheats import check
from tests.lessons.test_exercises import EXERCISES, rewritten
from tools.cells import defined, solution_code

SCALAR_LOOP = """
    for i in range(tl.program_id(0) * BLOCK, tl.minimum(tl.program_id(0) * BLOCK + BLOCK, n)):
        tl.store(out_ptr + i, a * tl.load(x_ptr + i))
"""
ONE_PROGRAM = """
    for start in range(0, n * (tl.program_id(0) == 0), BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(out_ptr + i, a * tl.load(x_ptr + i, mask=i < n), mask=i < n)
"""
EVERY_PROGRAM = ONE_PROGRAM.replace("== 0", ">= 0")


@pytest.mark.sweep
@pytest.mark.parametrize("body", [SCALAR_LOOP, ONE_PROGRAM, EVERY_PROGRAM], ids=len)
def test_a_slow_kernel_is_right_and_is_not_told_to_change_the_blocks_that_it_was_given(body):
    verdict = EXERCISES["scale"].check(rewritten("scale", body))
    assert verdict.passed and not verdict.efficient, verdict
    assert "times as long" in verdict.message and "an estimate" in verdict.message
    assert not re.search("(larger|smaller) (block|tile)|num_stages", verdict.message)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "old", "new", "limit"),
    [
        ("doubled", "512", "32", "starting programs"),
        ("doubled", "512", "1024", None),
        ("doubled", "512", "256", None),
        ("take_rows", "1024 // block_c", "1", "starting programs"),
    ],
)
def test_a_launchers_blocks_are_judged_by_their_cost_at_a_real_size(name, old, new, limit):
    verdict = check(name, {old: new})
    assert verdict.passed and verdict.efficient == (limit is None), verdict
    if limit:
        assert verdict.scorecard.yours.limited_by == limit
        assert limit in verdict.message and "larger block" in verdict.message


def test_a_helper_that_is_mended_after_its_kernel_was_defined_gets_a_new_estimate():
    code = solution_code(EXERCISES["scale"]).replace("a * tl.load(", "a * fetch(")
    cell, head = defined(code), "@triton.jit\ndef fetch(at, mask):\n    x = tl.load(at, mask)\n"
    slowly = (
        "    for _ in tl.static_range(20):\n        x = (x.to(tl.float64) / 3 * 3).to(x.dtype)\n"
    )
    for body, is_efficient in [(slowly, False), ("", True)]:
        cell["fetch"] = defined(f"{head}{body}    return x")["fetch"]
        verdict = EXERCISES["scale"].check(cell["scale"])
        assert verdict.passed and verdict.efficient == is_efficient, verdict


def test_the_model_that_adds_floats_to_shared_bins_has_an_estimate():
    assert check("on_chip", {}).efficient is True


def test_the_verdict_agrees_with_the_figures_in_its_table():
    model = check("scale", {}).scorecard.model
    for tenths in range(1240, 1270):
        yours, theirs = (replace(model, microseconds=time) for time in (tenths / 10, 100.04))
        text = str(card := Scorecard(yours, theirs, "n=1", gives_cure=False))
        shown = [*map(float, re.search(r"µs +([\d.]+) +([\d.]+)", text).groups())]
        assert card.is_efficient == (round(shown[0] / shown[1], 2) <= 1.25) == ("But" not in text)
