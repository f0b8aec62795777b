"""What an explorer shows of the estimates, and when it works them out."""

import re
import threading
import time
import weakref
from functools import partial

import pytest
import torch

import labkit
from labkit import sim, ui
from labkit.bench.labbook import entries
from labkit.bench.report import microseconds
from labkit.lessons.basics.explorer import explore_blocks
from labkit.ui import estimator
from labkit.ui.kernel_explorer import RANKING
from tests.ui.test_explore import PATIENCE, double, page, scale_kernel, twice

LARGE = 2**22


def vector(device):
    return (torch.ones(1024 if device.type == "cpu" else LARGE, device=device),)


def estimate_of(card="H100", **setting):
    x = torch.ones(LARGE)
    return labkit.estimate(lambda: double(x, **setting), card=card)


def test_with_no_gpu_the_curve_is_the_estimate_at_the_real_size(no_gpu):
    explorer = ui.explore(double, vector, BLOCK=[32, 128], reference=twice)
    assert explorer.estimate is None and "Estimating…" in page(explorer)
    assert explorer.wait(PATIENCE) and explorer.time is None
    small, large = estimate_of(BLOCK=32), estimate_of(BLOCK=128)
    before, after = (microseconds(each.microseconds) for each in (small, large))
    assert explorer.estimate.microseconds == pytest.approx(small.microseconds, rel=1e-3)
    assert small.microseconds > 2 * large.microseconds
    for words in (
        f"Estimate: BLOCK = 128 is fastest. The estimate over BLOCK: {before} µs at 32, {after} µs",
        f"Estimate for the H100: {before} µs.",
        f"Not measured; for 4,194,304 float32. {small.accuracy}",
        "Limited by starting programs (estimate)",
        small.causes["starting programs"].text,
        small.causes["starting programs"].cure,
    ):
        assert words in page(explorer)
    explorer.controls["BLOCK"].value = 128
    assert f"BLOCK 32 → 128:\n- estimate {before} → {after} µs" in explorer.reason
    starting = (microseconds(each.limits["starting programs"]) for each in (small, large))
    assert "\n- starting programs {} → {} µs".format(*starting) in explorer.reason

    on_a_t4, explorer.controls["arch"].value = estimate_of("T4", BLOCK=128), "sm_75"
    assert explorer.controls["arch"].label == "T4" and explorer.wait(PATIENCE)
    assert explorer.estimate.microseconds == pytest.approx(on_a_t4.microseconds, rel=1e-3)
    assert "Estimate for the T4" in page(explorer) and "H100 → T4:\n- estimate" in explorer.reason


def test_what_changed_has_the_estimate_even_if_the_reader_moved_on_before_it_came(no_gpu):
    explorer = ui.explore(double, vector, BLOCK=[128])
    explorer.controls["arch"].value = "H200"
    assert explorer.wait(PATIENCE) and "H100 → H200:\n- estimate" in explorer.reason


def test_the_ranking_has_every_setting_and_none_that_fails_gets_a_time(no_gpu):
    explorer = ui.explore(double, vector, BLOCK=[32, 128], factor=[2.0, 3.0], reference=twice)
    explorer.controls["picture"].value = RANKING
    assert "4 settings, fastest first, in µs (4 still to estimate)" in page(explorer)
    assert explorer.wait(PATIENCE) and "still to estimate" not in page(explorer)
    rows = [(*row.setting.values(), bool(row.estimate), row.absent) for row in explorer.ranking]
    assert rows[:2] == [(128, 2.0, True, ""), (32, 2.0, True, "")]
    assert sorted(rows[2:]) == [(32, 3.0, False, "fails"), (128, 3.0, False, "fails")]
    assert re.findall(r'<tr class="labkit-chosen"><td>(\d+)', page(explorer)) == ["32"]
    explorer.controls["factor"].value = 3.0
    assert explorer.estimate is None and "No time: this setting fails" in page(explorer)


@pytest.mark.broad
def test_a_recording_leads_and_the_estimate_lies_beside_it(no_gpu):
    explorer = explore_blocks()
    explorer.controls["num_warps"].value = 1
    assert explorer.wait(PATIENCE)
    measured, estimated = explorer.time.median_us, explorer.estimate.microseconds
    assert f">{microseconds(measured)} µs, " in page(explorer)
    assert f"plain copy. Estimate: {microseconds(estimated)} µs." in page(explorer)
    assert re.search("The time over num_warps: .* The estimate over num_warps", page(explorer))
    times = [row.measured for row in explorer.ranking if row.measured]
    assert len(explorer.ranking) == 24 and len(times) > 5 and times == sorted(times)
    explorer.controls["BLOCK"].value = 512
    before, after = microseconds(measured), microseconds(explorer.time.median_us)
    assert f"BLOCK 128 → 512:\n- measured {before} → {after} µs" in explorer.reason


def test_an_estimate_is_never_saved(fake, estimates, tmp_path):
    def inputs(device):
        return (torch.ones(LARGE if device.type == "cuda" else 1024, device=device),)

    explorer = ui.explore(double, inputs, BLOCK=[128], num_warps=[1, 4], book=tmp_path / "b.jsonl")
    explorer.controls["picture"].value = RANKING
    assert explorer.wait(PATIENCE)
    assert [(row.measured, bool(row.estimate)) for row in explorer.ranking] == [
        (18, True),
        (None, True),
    ]
    explorer._timing.times.form.button.click()
    (entry,) = entries.load(tmp_path / "b.jsonl").entries
    assert [record.median_us for record in entry.records] == [10, 18]


def test_large_inputs_are_made_once_for_each_problem_and_only_when_they_are_needed(no_gpu):
    def inputs(device, n):
        x = torch.ones(1024 if device.type == "cpu" else n, device=device)
        if device.type == "cuda":
            made.append(n)
            alive.add(x)
        return (x,)

    made, alive = [], weakref.WeakSet()
    explorer = ui.explore(double, inputs, BLOCK=[32, 128], n=[2**16, 2**17])
    assert made == []
    assert explorer.wait(PATIENCE) and made == [2**16]
    explorer.controls["n"].value = 2**17
    assert explorer.wait(PATIENCE) and made == [2**16, 2**17]
    assert [len(x) for x in alive] == [2**17], "only one problem is kept"


def test_inputs_that_would_exhaust_the_memory_are_not_made(no_gpu, monkeypatch):
    def inputs(device):
        return (torch.randn(1024 if device.type == "cpu" else 2**28, device=device),)

    monkeypatch.setenv("MEM_LIMIT", str(2**31))
    explorer = ui.explore(double, inputs, BLOCK=[128])
    assert explorer.wait(PATIENCE) and explorer.estimate is None and explorer.error is None
    assert "take 1,024 MiB or more, and this machine can spare 683" in page(explorer)


def test_a_launcher_that_fails_only_at_the_real_size_says_so(no_gpu):
    def launcher(x, BLOCK):
        assert len(x) <= 1024, "one <block> only"
        return double(x, BLOCK)

    explorer = ui.explore(launcher, vector, BLOCK=[128])
    assert explorer.wait(PATIENCE) and explorer.estimate is None
    assert re.search("no estimate. At the real size, .*one &lt;block&gt; only", page(explorer))


def test_a_launcher_may_keep_a_cache_but_a_redefined_one_is_not_estimated(no_gpu):
    def launcher(x, BLOCK):
        return cache.setdefault(BLOCK, partial(double, BLOCK=BLOCK))(x, factor=factor)

    cache, factor = {}, 2.0
    explorer = ui.explore(launcher, vector, BLOCK=[32, 128])
    assert explorer.wait(PATIENCE) and explorer.estimate and explorer._status.value == ""
    explorer.controls["arch"].value = "H200"
    factor = 3.0
    assert explorer.wait(PATIENCE) and explorer.estimate is None
    assert "Move a control to start afresh" in explorer._status.value


def test_estimates_wait_for_an_idle_notebook_and_the_setting_on_show_comes_first(
    no_gpu, events, monkeypatch
):
    def launcher(x, BLOCK):
        if len(x) == LARGE:
            order.append(BLOCK)
            started.set()
        return double(x, BLOCK)

    order, started, real = [], threading.Event(), torch.cuda.is_available
    monkeypatch.setattr(estimator, "_IDLE", 60)
    explorer = ui.explore(launcher, vector, BLOCK=[32, 128], start={"BLOCK": 128})
    events.trigger("post_execute")
    assert not started.wait(0.3), "as between the cells of Run All"
    assert "2 settings still to estimate" in explorer._pending.value
    monkeypatch.setattr(estimator, "_LONG_IDLE", 0.01)
    monkeypatch.setattr(estimator, "_IDLE", 0.01)
    assert started.wait(PATIENCE)
    events.trigger("pre_execute")  # a cell starts only when that estimate is done
    assert explorer.estimate and torch.cuda.is_available is real
    events.trigger("post_execute")
    deadline = time.monotonic() + PATIENCE
    while "Estimate: BLOCK = 128 is fastest" not in page(explorer):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert [*dict.fromkeys(order)] == [128, 32]


def test_limits_draws_any_estimate_and_names_the_binding_limit():
    estimate = estimate_of(BLOCK=32)
    picture = ui.limits(estimate)
    total = microseconds(estimate.microseconds)
    assert picture.title == f"An estimate: {total} µs on the H100, limited by starting programs"
    assert picture.notes[0].startswith("Each alone would take: starting programs")
    assert "memory" in picture.notes[0] and estimate.accuracy in picture.notes
    assert ui.limits(estimate.launches[0], "mine").title == "mine"
    with pytest.raises(TypeError, match=r"what labkit\.estimate gives, not Trace"):
        ui.limits(sim.run(lambda: scale_kernel))
