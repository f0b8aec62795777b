import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.lessons.gather import exercises, figures, steps
from labkit.lessons.gather.explorer import explore_rows
from labkit.ui import stopwatch
from tests.lessons.notebook_cells import check_solution, same_kernel
from tools.cells import edited

SAME_KERNELS = [steps.index_per_element, steps.index_per_row, steps.tile_of_rows]


@triton.jit
def pick_rows(out, src, rows, WIDTH: tl.constexpr):
    start = src + tl.load(rows + tl.program_id(0)).to(tl.int64) * WIDTH
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(out + tl.program_id(0) * WIDTH + columns, tl.load(start + columns))


@triton.jit
def take_flat(out, src, rows, n, width, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + at // width, mask=at < n, other=0).to(tl.int64)
    tl.store(out + at, tl.load(src + row * stride + at % width, mask=at < n), mask=at < n)


def take_rows(src, rows):
    out = torch.empty(len(rows), src.shape[1], device=src.device)
    n = out.numel()
    take_flat[(triton.cdiv(n, 512),)](out, src, rows, n, src.shape[1], src.stride(0), 512)
    return out


def copied(kernel, rows, width, **config):
    src, picked = torch.randn(64, width), torch.tensor(rows, dtype=torch.int32)
    places = torch.arange(len(rows), dtype=torch.int32)
    with labkit.simulate() as trace:
        dst = steps.run(kernel, torch.zeros_like(src), places, src, picked, **config)
    assert torch.equal(dst[places], src[picked])
    return trace.launches[0]


@pytest.mark.parametrize("kernel", SAME_KERNELS, ids=lambda kernel: kernel.__name__)
def test_a_cell_holds_the_kernel_that_was_timed(kernel):
    assert same_kernel("02_gather_copy", kernel)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kernel", "width", "config", "requests", "sectors"),
    [
        (steps.index_per_element, 256, {"BLOCK": 256}, 8, 128),
        (steps.index_per_row, 256, {"BLOCK_C": 256}, 2, 32),
        (steps.index_per_row, 255, {"BLOCK_C": 256}, 8, 40),
        (steps.index_per_row, 248, {"BLOCK_C": 256}, 8, 31),
        (steps.index_per_row, 240, {"BLOCK_C": 256}, 2, 30),
        (steps.tile_of_rows, 16, {"BLOCK_R": 16, "BLOCK_C": 16}, 2, 32),
    ],
)
def test_the_warps_ask_for_what_the_text_and_the_profile_say(
    kernel, width, config, requests, sectors
):
    rows = range(3, 64, 4) if "BLOCK_R" in config else [3]
    launch = copied(kernel, rows, width, **config, num_warps=2)
    (line,) = (line for line in launch.profile().lines if line.argument == "src_ptr")
    assert (line.requests, line.sectors) == (requests, sectors)
    title = figures.warp_by_warp(launch, "src_ptr").title
    assert f"{requests} requests for {sectors} sectors, and {line.wanted:.0%}" in title


@pytest.mark.broad
def test_a_program_with_many_requests_is_drawn_in_part_and_counted_whole():
    launch = copied(steps.index_per_row, [3], 1023, BLOCK_C=1024)
    picture = figures.warp_by_warp(launch, "src_ptr")
    assert "32 requests" in picture.title and "Only the first 16" in picture.notes[0]


@pytest.mark.parametrize(
    ("name", "figure"), [("index_traffic", 16), ("odd_row_sectors", 5), ("short_row_sectors", 16)]
)
def test_a_prediction_has_the_figure_that_its_reason_gives(name, figure):
    assert getattr(exercises, name).check(figure).passed


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("tl.load(rows_ptr + i)", "i", "wrong"),
        ("rows_ptr + i", "rows_ptr", "wrong"),
        ("(rows_ptr + i).to(tl.int64)", "(rows_ptr + i.to(tl.int64))", "out of bounds"),
    ],
)
def test_a_likely_mistake_in_picking_rows_fails(old, new, cause):
    task = exercises.pick_rows
    assert task.check(edited(task.answer, old, new)).cause == cause


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("src.stride(0)", "width", "out of bounds"),
        ("triton.cdiv(width, block_c)", "1", "unwritten"),
        ("triton.cdiv(count, block_r)", "min(count, 1)", "unwritten"),
        ("    count, width =", "    src = src.contiguous(); count, width =", "rule"),
        ("mask=i < count).to(tl.int64)", "mask=i < count)", "out of bounds"),
        ("    out = src.new", "    rows.max()\n    out = src.new", "error"),
        ("take_tiles[grid](out,", "take_tiles[grid](src[:1],", "input changed"),
        ("block_r = 1024 // block_c", "block_r = 1", "passed"),
    ],
)
def test_a_likely_mistake_in_the_whole_gather_fails_or_is_wasteful(old, new, cause):
    verdict = check_solution(exercises, "take_rows", old, new)
    assert verdict.cause == cause and not verdict.efficient, verdict


@pytest.mark.sweep
@pytest.mark.parametrize("answer", [pick_rows, take_rows], ids=lambda answer: answer.__name__)
def test_an_answer_of_another_build_passes(answer):
    verdict = getattr(exercises, answer.__name__).check(answer)
    assert verdict.passed, verdict


@pytest.mark.broad
def test_every_kernel_compiles_for_a_t4():
    configs = [{"BLOCK": 512}, {"BLOCK_C": 1024}, {"BLOCK_R": 64, "BLOCK_C": 16}]
    launches = [copied(k, [1, 3], 16, **c) for k, c in zip(SAME_KERNELS, configs, strict=True)]
    with labkit.simulate() as trace:
        exercises.take_rows.answer(torch.ones(4, 16), torch.tensor([3, 1]).int())
        for name in ("pick_rows", "wide", "gather", "padded", "append"):
            task = getattr(exercises, name)
            trial = task.scored_trial()
            task.answer[trial.grid](*trial.arguments)
    for launch in launches + trace.launches:
        assert launch.compile("sm_75").spills == 0


@pytest.mark.broad
def test_the_explorers_things_to_try_show_what_they_say_in_order(monkeypatch):
    monkeypatch.setattr(stopwatch, "gpu", lambda: None)
    explorer = explore_rows()

    def load(**values):
        """The sectors and the vector's bytes of the load from the table, and the time."""
        with explorer._together():
            for name, value in values.items():
                explorer.controls[name].value = value
        explorer.redraw()
        line = next(line for line in explorer.reason.splitlines() if "load src_ptr" in line)
        return int(line.split()[3]), int(line.split()[6]), explorer.time.median_us

    (_, _, at_two), (_, vector, at_one) = load(BLOCK_R=2), load(BLOCK_R=1)
    assert vector == 4 and at_one == pytest.approx(2 * at_two, rel=0.1)
    random, consecutive = load(BLOCK_R=32), load(rows="consecutive")
    assert random[0] == consecutive[0] and random[2] > 1.1 * consecutive[2]
    assert load(width=2)[0] < load(rows="random")[0]
    assert [load(width=width)[1] for width in (13, 16, 20)] == [4, 16, 16]
    load(width=16, BLOCK_C=64)
    assert "25% of the lanes work" in explorer.picture.title
