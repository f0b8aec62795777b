import dataclasses
import re

import pytest
import torch
import triton

import labkit
from labkit import bench
from labkit.bench.runner import jobs
from labkit.bench.sweep import Address, address_of
from labkit.lessons import BENCHMARKED
from labkit.lessons.atomics.explorer import explore_bins
from labkit.lessons.atomics.figures import banks
from labkit.lessons.barriers.explorer import explore_waits
from labkit.lessons.basics.explorer import explore_blocks, explore_threads
from labkit.lessons.conv1d.explorer import explore_ring
from labkit.lessons.gather.explorer import explore_rows
from labkit.lessons.limits.explorer import explore_attention, explore_matmul, explore_softmax
from labkit.lessons.tiles.explorer import explore_tiles, explore_window
from labkit.sim import relative_error
from labkit.ui import stopwatch
from tools import record_sweeps

TIMED = [explore_blocks, explore_ring, explore_rows, explore_tiles, explore_bins, explore_waits]
TIMED += [explore_softmax, explore_matmul, explore_attention]
each_sweep = pytest.mark.parametrize("sweep", record_sweeps.SWEEPS, ids=lambda sweep: sweep.name)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(stopwatch, "gpu", lambda: None)


def move(explorer, **values):
    with explorer._together():
        for name, value in values.items():
            explorer.controls[name].value = value
    explorer.redraw()


def row(explorer, name):
    """Requests, sectors, the share wanted and the vector's bytes, as the counts have them."""
    cells = next(line for line in explorer.reason.splitlines() if name in line).split()
    return [*cells[2:4], *cells[5:7]]


@pytest.mark.parametrize("explore", [*TIMED, explore_threads, explore_window])
@pytest.mark.sweep
def test_every_control_redraws_at_both_ends(explore):
    explorer = explore()
    for name, control in explorer.controls.items():
        start, seen = control.index, set()
        for index in (0, len(control.options) - 1):
            control.index = index
            meant_to_fail = name in ("mask", "checked", "wait", "programs", "resident")
            assert explorer.error is None or meant_to_fail, (name, explorer.error)
            summary = getattr(explorer, "reason", "").split("With ")[0]
            seen.add(explorer.error or (explorer._image.value, summary))
        assert len(seen) == 2, f"{name} changes nothing"
        control.index = start


@pytest.mark.parametrize("chapter", BENCHMARKED)
@pytest.mark.sweep
def test_a_chapters_explorer_loads_no_other_chapter(chapter, in_child):
    result = in_child(
        f"""
        import sys, labkit.lessons.{chapter}.explorer
        print(*(n for n in labkit.lessons.CHAPTERS if "labkit.lessons." + n in sys.modules))
        """
    )
    assert result.stdout.split() == [chapter], result.stderr


@each_sweep
def test_the_cases_hold_each_setting_that_runs(sweep):
    held = [
        Address(case.name, method.name, frozenset(config.items()))
        for case in record_sweeps.cases(sweep)
        for method, config in jobs(case, sweep=True)
        if config is not None
    ]
    wanted = [sweep.address(setting) for setting in sweep.settings() if sweep.runs(setting)]
    assert len(held) == len(set(wanted)) == len(wanted) and set(held) == set(wanted)
    case = record_sweeps.cases(sweep)[0]
    inputs = case.inputs(torch.device("cpu"))
    *_, method = (method for method in case.methods if method.sweep)
    with labkit.simulate():
        result = method.prepare(*inputs, config=method.sweep[-1])()
    assert relative_error(result, case.expected(*inputs)) <= case.tolerance


@each_sweep
def test_the_recordings_have_a_time_for_each_setting_that_runs(sweep):
    timed = {address_of(record) for record in bench.recordings("sweeps") if record.median_us}
    missing = [s for s in sweep.settings() if sweep.runs(s) and sweep.address(s) not in timed]
    assert missing[:3] == [], "record the sweeps again, as docs/explorers.md says"


def test_a_recorded_time_has_its_card_and_size_and_one_that_is_missing_says_so(monkeypatch):
    case = next(case for case in record_sweeps.CASES if case.name == "blocks-stride=1-n=1000")
    where = {"case": case.name, "title": case.title, "bytes": case.bytes, "method": "mask=i < n"}
    record = dataclasses.replace(
        bench.recordings("basics")[1],
        **where,
        config={"BLOCK": 128, "num_warps": 4},
        median_us=75.0,
        copy_us=50.0,
    )
    monkeypatch.setattr(bench, "recordings", lambda chapter: [record])
    explorer = explore_blocks()
    page = explorer.still()[0]
    assert explorer.time == record and "75.0 µs, 1.50× a plain copy" in page
    assert f"Recorded on {record.card}" in page and "16,778,216 float32" in page
    assert "a smaller input than was timed: 1,000 float32" in page
    move(explorer, BLOCK=256)
    assert explorer.time is None and "Another point: Recorded on" in explorer.still()[0]


def test_the_distinct_sectors_explain_the_times_of_the_strides():
    explorer = explore_blocks()
    move(explorer, BLOCK=1024, stride=2)
    for stride in (4, 8):
        before = explorer.time.median_us
        move(explorer, stride=stride)
        assert f"distinct {1000 * stride // 16:,} → {1000 * stride // 8:,}" in explorer.reason
        assert explorer.time.median_us > 1.5 * before


@pytest.mark.broad
def test_more_taps_change_no_vector():
    explorer = explore_ring()
    move(explorer, K=16)
    changes = explorer.reason.split("With K 4 → 16:")[1]
    assert "loads: requests" in changes and "vector" not in changes


def test_taking_the_mask_away_shows_the_error_until_the_length_fits():
    explorer = explore_blocks()
    move(explorer, mask="none")
    assert "OutOfBoundsError: program 7 loads x_ptr[1000]" in explorer.error
    assert explorer.time is None
    move(explorer, n=1024, BLOCK=512)
    assert explorer.error is None and row(explorer, "load x_ptr") == ["8", "128", "100%", "16"]


@pytest.mark.broad
def test_one_warps_elements_request_and_banks_are_as_the_chapter_says():
    explorer = explore_threads()
    assert "wants 128 bytes, and moves 8 sectors of 32 bytes: 50%" in explorer.picture.caption
    # With no contiguous axis, Triton 3.6 lays a warp down the columns, and later ones along a row.
    banks, turns = (4, 8) if triton.__version__.startswith("3.6.") else (16, 2)
    assert f"on {banks} banks, and takes {turns} turns" in explorer.picture.caption
    move(explorer, stride=1)
    assert "its 4 elements in 1 request of 16 bytes" in explorer.picture.caption
    assert "8 banks, and takes 4 turns" in explorer.picture.caption  # a guess by lanes says 1
    move(explorer, copies=32)
    assert "32 banks, and takes 1 turn." in explorer.picture.caption
    move(explorer, shape=(1, 32), warps=4, last=True, copies=1)
    assert "4 threads hold each element" in explorer.picture.caption


@pytest.mark.sweep
@pytest.mark.broad
def test_the_ring_opens_on_a_halo_and_spills_where_the_chapter_says():
    explorer = explore_ring()
    assert explorer.picture.title == "At t = 17, the ring of program 2 holds x[14] to x[17]"
    assert ", 0 bytes spilled" in explorer.reason
    move(explorer, t=1)
    assert explorer.picture.title.endswith("holds 2 zeros and x[0] to x[1]")
    move(explorer, K=16, BLOCK_N=512, num_warps=1, UNROLL=1)
    assert "bytes spilled 0 → " in explorer.reason


def test_row_widths_change_the_loads_as_the_chapter_says():
    explorer = explore_rows()
    for width, load in [(13, "4"), (16, "16"), (20, "16")]:
        move(explorer, width=width)
        assert row(explorer, "load src_ptr")[3] == load
    for width, wanted in [(2, "25%"), (13, "61%")]:
        move(explorer, width=width, rows="a few rows, repeated")
        assert f"{wanted} of the bytes read are wanted" in explorer.picture.title
        assert row(explorer, "load src_ptr")[2] == wanted
    move(explorer, width=64, BLOCK_R=32)
    assert explorer.time.ratio < 0.9 and "L2 cache serves those" in explorer.still()[0]


def test_a_window_over_an_unchecked_edge_reads_the_next_row_or_fails():
    explorer = explore_window()
    assert explorer.picture.title.startswith("8 lanes are over the edge")
    move(explorer, checked=(0,))
    assert explorer.picture.title.startswith("8 lanes are over an unchecked edge")
    move(explorer, row=2)
    assert "OutOfBoundsError" in explorer.error
    move(explorer, checked=(0, 1), block=(1, 4), column=5)
    assert explorer.picture.title.startswith("1 lane is over the edge")


def test_a_flat_tile_wastes_a_transposes_stores_as_the_chapter_says():
    explorer = explore_tiles()
    assert explorer.picture.title.endswith("100% of their sectors, and the stores 100%")
    move(explorer, BLOCK_M=2)
    assert explorer.picture.title.endswith("100% of their sectors, and the stores 25%")
    move(explorer, addressing="descriptor")
    assert "widened" in explorer.picture.title and "The TMA moves" in explorer.reason
    move(explorer, picture="by thread")
    assert "its tiles are drawn by program" in explorer.picture.notes[0]
    assert "No memory" not in explorer.picture.notes[0]
    move(explorer, matrix="31 × 45")
    assert "180 bytes apart" in explorer.error


def test_copies_end_a_warps_queues_and_bins_can_outnumber_the_values():
    explorer = explore_bins()
    assert "take 1,024 global atomics" in explorer.picture.title
    move(explorer, skew=1)
    assert "The time over method" in explorer.still()[0]
    move(explorer, skew=8, method="up to 32 copies")
    assert "Bank conflicts at shared bins: 0." in explorer.reason
    assert "that fit: 32." in explorer.picture.notes[1]
    move(explorer, bins=4096)
    assert "that fit: 2." in explorer.picture.notes[1]
    assert "take 32,768 global atomics" in explorer.picture.title


def test_a_warps_indices_may_be_a_list():
    assert banks({"mine": [*range(32)]}).png == banks({"mine": torch.arange(32)}).png
    with pytest.raises(TypeError, match="whole numbers"):
        banks({"mine": [0.5] * 32})


def test_who_deadlocks_and_who_races_is_as_the_chapter_says():
    explorer = explore_waits()
    assert explorer.picture.title == "All 512 cells are right, and there is no race"
    move(explorer, programs=8)
    assert explorer.picture.title.startswith("Deadlock: 6 waiting")
    assert explorer.error.startswith("DeadlockError: 6 of the 8 programs have arrived")
    assert explorer.wait() and explorer.time is None
    assert re.search(r"over programs: [\d,]+ µs at 2, [\d,]+ µs at 4\.", explorer.still()[0])
    move(explorer, wait="the neighbours")
    assert explorer.picture.title == "All 1,024 cells are right, and there is no race"
    move(explorer, seed=1)
    assert "With schedule 0 → 1:" in explorer.reason
    move(explorer, seed=0, resident=2)
    assert explorer.picture.title.startswith("Deadlock: 2 waiting")
    move(explorer, wait="nobody")
    assert explorer.picture.title.endswith("there is a race")
    assert explorer.error.startswith("RaceError") and explorer.time is None
