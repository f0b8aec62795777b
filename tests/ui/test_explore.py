import os
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit import bench, sim, ui
from labkit.bench.labbook import entries
from labkit.lessons.basics.explorer import explore_blocks
from labkit.ui import cells, stopwatch
from tests.ui.fake_gpu import CARD

PATIENCE = 60  # seconds


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, factor * tl.load(x_ptr + i, mask=i < n), mask=i < n)


def double(x, BLOCK=128, factor=2.0, short=False, num_warps=1):
    """With `short`, it is right on a short vector only."""
    out, n = torch.zeros_like(x), min(len(x), 1024) if short else len(x)
    scale_kernel[(triton.cdiv(n, BLOCK),)](x, out, n, factor, BLOCK, num_warps=num_warps)
    return out


def vector(device):
    n = 2**24 if device.type == "cuda" else 1024 if device.index is None else 2048
    return (torch.randn(n, device=device),)


def twice(x):
    return 2 * x


def page(explorer):
    return explorer.still()[0]


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    if request.param == "real":
        return torch.cuda.get_device_name()
    request.getfixturevalue("fake")
    return CARD


@pytest.fixture
def keep():
    """Adds what an explorer shows to the HTML file that LABKIT_STILLS names, to be looked at."""

    def write(explorer, name):
        if path := os.environ.get("LABKIT_STILLS"):
            with open(path, "a", encoding="utf-8") as file:
                file.write(f'<meta charset="utf-8"><h2>{name}</h2>')
                file.write(
                    f'<div style="font-family: sans-serif; width: 930px">{page(explorer)}</div>'
                )

    return write


def test_with_no_gpu_there_are_counts_and_a_picture_but_no_measurement(no_gpu):
    explorer = ui.explore(double, vector, BLOCK=[32, 128], num_warps=[1, 4])
    assert isinstance(explorer, ui.Explorer)
    assert list(explorer.controls) == ["BLOCK", "num_warps", "picture", "arch"]
    assert (explorer.error, explorer.time) == (None, None)
    assert "Estimating…" in page(explorer) and "µs" not in page(explorer)
    assert 'alt="Which program touched each element' in page(explorer)
    explorer.controls["BLOCK"].value = 128
    with labkit.simulate() as trace:
        double(*vector(torch.device("cpu")))
    profile = trace.launches[0].profile()
    row = [
        "load",
        "x_ptr",
        str(profile.load_requests),
        str(profile.load_sectors),
        str(1024 * 4 // 32),
        "100%",
        "16",
        "B",
    ]
    assert row in [line.split() for line in explorer.reason.splitlines()]
    assert f"{profile.occupancy.registers} registers a thread, 0 bytes spilled" in explorer.reason
    assert "32 → 128:\n- loads: requests 32 → 8, x_ptr's vector 4 B → 16 B" in explorer.reason
    for by in ("warp", "thread"):
        explorer.controls["picture"].value = f"by {by}"
        assert explorer.picture.title == f"Which {by} touched each element"
        assert "With BLOCK 32 → 128" in explorer.reason


def test_a_setting_that_fails_shows_its_error_and_the_next_one_works(no_gpu):
    explorer = ui.explore(double, vector, BLOCK=[100, 128], factor=[2.0, 3.0], reference=twice)
    assert "power of 2" in explorer.error and "<img" not in page(explorer)
    explorer.controls["BLOCK"].value = 128
    assert explorer.error is None and "<img" in page(explorer)
    explorer.controls["factor"].value = 3.0
    assert explorer.error.startswith("Wrong result: its largest error is 0.5 times")


def test_a_setting_seen_before_is_not_run_again_and_a_new_one_says_that_it_is_working(no_gpu):
    statuses = []

    def launcher(x, BLOCK):
        statuses.append(explorer._status.value if statuses else "Working")
        return double(x, BLOCK)

    explorer = ui.explore(launcher, vector, BLOCK=[32, 128])
    for block in (128, 32, 128):
        explorer.controls["BLOCK"].value = block
    assert ["Working" in status for status in statuses] == [True, True]
    assert explorer._status.value == ""


def test_any_keyword_is_a_control_and_its_words_stay_text(no_gpu):
    def inputs(device, dtype):
        return (torch.ones(256, dtype=dtype, device=device),)

    def launcher(x, label, shape):
        if shape == [2]:
            raise ValueError(label)
        return double(x)

    markup, dtypes = "<script>$x^$</script>", [torch.float32, torch.float16]
    explorer = ui.explore(launcher, inputs, label=[markup], shape=[[1], [2]], dtype=dtypes)
    explorer.controls["dtype"].value = torch.float16
    assert "256 float16" in page(explorer)
    explorer.controls["shape"].index = 1
    assert explorer.error == f"ValueError: {markup}" and "<script>" not in page(explorer)


@pytest.mark.parametrize(
    ("launcher", "inputs", "words"),
    [
        (lambda x, BLOCK: 2 * x, vector, "launched no Triton kernel"),
        (lambda x, BLOCK: double(x).sum(), vector, "gave torch.float32 of shape ()"),
        (lambda x, BLOCK: (double(x), None)[1], vector, "the launcher gave nothing"),
        (lambda x: x, vector, "unexpected keyword argument 'BLOCK'"),
        (double, lambda device: (torch.ones(2**23),), "8,388,608 elements, too many to simulate"),
    ],
)
def test_what_cannot_be_explored_says_why(no_gpu, launcher, inputs, words):
    assert words in ui.explore(launcher, inputs, BLOCK=[128], reference=twice).error


@pytest.mark.parametrize("made_by", ["the launcher", "inputs"])
def test_a_half_written_output_fails_even_with_no_reference(fake, made_by):
    def launcher(x, out, BLOCK):
        out = out if made_by == "inputs" else torch.empty_like(x)
        scale_kernel[(len(x) // 128,)](x, out, len(x), 2.0, BLOCK)
        return out

    def inputs(device):
        (x,) = vector(device)
        return x, torch.empty_like(x)

    explorer = ui.explore(launcher, inputs, BLOCK=[128, 64])
    assert explorer.wait(PATIENCE) and explorer.error is None and explorer.time
    explorer.controls["BLOCK"].value = 64
    assert "leaves part of out_ptr unwritten: 512 of 1,024 elements" in explorer.error
    assert explorer.wait(PATIENCE) and explorer.time is None and fake.measurements == 1


@pytest.mark.parametrize("odd", [-torch.inf, torch.nan])
def test_a_result_that_is_not_finite_is_right_if_the_references_is_too(no_gpu, odd):
    def inputs(device):
        return (torch.tensor([1.0, odd] * 64, device=device),)

    explorer = ui.explore(double, inputs, factor=[2.0, 3.0], reference=twice)
    assert explorer.error is None
    explorer.controls["factor"].value = 3.0
    assert explorer.error.startswith("Wrong result: its largest error is 0.5 times")


def test_a_launcher_gets_cuda_tensors_with_their_strides_and_may_simulate_too(no_gpu):
    def launcher(x, rest, BLOCK):
        assert x.is_cuda and rest["every other"].is_cuda and rest["every other"].stride() == (2,)
        out = torch.empty(len(x), device="cuda")
        with labkit.simulate():
            scale_kernel[(len(x) // BLOCK,)](x, out, len(x), 2.0, BLOCK)
        return out

    def inputs(device):
        return torch.randn(256, device=device), {"every other": torch.ones(8, device=device)[::2]}

    explorer = ui.explore(launcher, inputs, BLOCK=[128], reference=lambda x, _: 2 * x)
    assert explorer.error is None and "2 programs" in explorer.reason


def test_the_launches_of_a_reference_are_not_the_launchers(no_gpu):
    def reference(x):
        return labkit.gather_rows(2 * x[:, None], torch.arange(len(x)))[:, 0]

    explorer = ui.explore(double, vector, BLOCK=[128], reference=reference)
    assert explorer.error is None and explorer.reason.startswith("scale_kernel")


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"BLOCK": 256, "FACTOR": 2}, None),
        ({"BLOCK": 2048, "FACTOR": 2}, "OutOfBoundsError"),
        ({"BLOCK": 256, "FACTOR": 3}, "Wrong result"),
    ],
)
def test_an_autotuned_kernel_meets_every_configuration(no_gpu, second, words):
    @triton.autotune([triton.Config({"BLOCK": 128, "FACTOR": 2}), triton.Config(second)], key=[])
    @triton.jit
    def tuned(x_ptr, out_ptr, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + i, FACTOR * tl.load(x_ptr + i))

    def launcher(x, unused):
        out = torch.empty_like(x)
        tuned[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out)
        return out

    error = ui.explore(launcher, vector, unused=[0], reference=twice).error
    if words:
        assert words in error and f"BLOCK={second['BLOCK']}" in error
    else:
        assert error is None


def test_a_kernel_that_only_the_compiler_refuses_shows_the_compilers_error(no_gpu):
    @triton.jit
    def changes_type(x_ptr, n):
        total = 0
        for i in range(n):
            total += tl.load(x_ptr + i)
        tl.store(x_ptr, total)

    explorer = ui.explore(lambda x, n: changes_type[(1,)](x, n), vector, n=[3])
    assert explorer.error.startswith("CompilerError") and "total" in explorer.error


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"launcher": scale_kernel}, TypeError, "launches your kernel"),
        ({"inputs": (torch.ones(4),)}, TypeError, "function of the device"),
        ({"inputs": lambda device: torch.ones(4)}, TypeError, "must give a tuple"),
        ({"inputs": lambda: (torch.ones(4),)}, TypeError, "take the device as its first argument"),
        ({"inputs": lambda BLOCK: ()}, TypeError, "take the device as its first argument"),
        ({"inputs": lambda device, n: ()}, TypeError, "missing a required argument: 'n'"),
        ({"BLOCK": 128}, TypeError, r"list of values, such as \[128\]"),
        ({"BLOCK": []}, ValueError, "one value or more"),
        ({"BLOCK": [64, 64]}, ValueError, "all different"),
        ({"arch": ["sm_90"]}, ValueError, "called arch already"),
        ({"start": {"BLOCK": 32}}, ValueError, "not among the choices"),
        ({"reference": torch.ones(4)}, TypeError, "must be a function"),
        ({"reference": lambda x: 1.0}, TypeError, "must return a tensor"),
        ({"tolerance": -1}, ValueError, "at least 0"),
    ],
)
def test_bad_arguments_are_refused(changes, kind, words):
    with pytest.raises(kind, match=words):
        ui.explore(**{"launcher": double, "inputs": vector, "BLOCK": [128]} | changes)


@pytest.mark.parametrize("blocks", [2 ** np.arange(5, 8, 2), torch.tensor([32, 128])])
def test_block_sizes_may_be_numpys_or_pytorchs_integers(fake, blocks):
    explorer = ui.explore(double, vector, BLOCK=blocks, start={"BLOCK": blocks[1]})
    assert explorer.error is None and "8 programs" in explorer.reason
    assert explorer.wait(PATIENCE) and explorer.time.config == {"BLOCK": 128}


def test_a_result_is_judged_as_compare_judges_it(no_gpu):
    def inputs(device):
        return (torch.tensor([1e6, *range(1, 128)], device=device),)

    def forgets_the_small_ones(x, BLOCK):
        return double(x * (x > 3), BLOCK)

    def rounds_as_its_inputs_do(x, BLOCK):
        return double(x.float(), BLOCK, factor=3.0)

    wrong = ui.explore(forgets_the_small_ones, inputs, BLOCK=[128], reference=twice)
    assert "Wrong result" in wrong.error and "wrong in 3 of 128 elements" in wrong.error
    given = {"BLOCK": [128], "reference": twice, "tolerance": np.float32(1e-5)}
    assert ui.explore(forgets_the_small_ones, inputs, **given).error is None
    right = ui.explore(
        rounds_as_its_inputs_do,
        lambda device: (torch.randn(128, device=device).half(),),
        BLOCK=[128],
        reference=lambda x: (3 * x).float(),
    )
    assert right.error is None


def test_rounding_that_compare_accepts_is_accepted_on_the_gpu_too(fake):
    explorer = ui.explore(
        lambda x, BLOCK: double(x.float(), BLOCK, factor=3.0),
        lambda device: (vector(device)[0].half(),),
        BLOCK=[128],
        reference=lambda x: (3 * x).float(),
    )
    assert explorer.wait(PATIENCE) and explorer.time.error > 1e-4


CELL = """
import triton, triton.language as tl
FACTOR = {factor}

@triton.jit
def times(x, factor):
    return {product}

@triton.jit
def kernel(x_ptr, out_ptr, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, times(tl.load(x_ptr + i), factor))

def launcher(x, BLOCK):
    out = x.new_empty(x.shape)
    kernel[lambda _: (len(x) // BLOCK,)](x, out, FACTOR, BLOCK)
    return out
"""


@pytest.mark.parametrize("mistake", [{"product": "x + factor"}, {"factor": 3.0}])
@pytest.mark.sweep
def test_a_redefined_kernel_gets_a_verdict_and_times_of_its_own(fake, tmp_path, mistake):
    def run_cell(**changes):
        path = tmp_path / f"cell{len(list(tmp_path.iterdir()))}.py"
        path.write_text(CELL.format(**{"product": "x * factor", "factor": 2.0} | changes))
        exec(compile(path.read_text(), path, "exec"), notebook)

    def move_away_and_back():
        for block in (256, 128):
            explorer.controls["BLOCK"].value = block

    notebook, book = {"__name__": "__main__"}, tmp_path / "book.jsonl"
    run_cell()
    explorer = ui.explore(
        notebook["launcher"], vector, BLOCK=[128, 256], reference=twice, book=book
    )
    assert explorer.wait(PATIENCE) and explorer.time
    run_cell()
    move_away_and_back()
    assert explorer.time and fake.measurements == 2, "the same code keeps its times"
    run_cell(**mistake)
    move_away_and_back()
    assert explorer.error.startswith("Wrong result") and explorer.wait(PATIENCE)
    run_cell(product="factor * x")
    move_away_and_back()
    assert explorer.error is None and explorer.time is None
    assert explorer.wait(PATIENCE) and explorer.time and fake.measurements == 4
    explorer._timing.times.form.button.click()
    assert [len(entry.records) for entry in entries.load(book).entries] == [3, 3]


def test_measuring_stopping_sweeping_and_saving(card, tmp_path, keep):
    held, free = threading.Event(), threading.Event()

    def launcher(x, **setting):
        if len(x) > 1024 and threading.current_thread() is not threading.main_thread():
            held.set()
            assert free.wait(PATIENCE)
        return double(x, **setting)

    book, choices = tmp_path / "book.jsonl", {"BLOCK": [32, 100, 128, 512], "short": [False, True]}
    explorer = ui.explore(launcher, vector, reference=twice, book=book, **choices)
    times = explorer._timing.times
    for block in (128, 32):
        explorer.controls["BLOCK"].value = block
    with cells.paused():
        assert held.wait(PATIENCE) and "Measuring" in page(explorer) and explorer.time is None
    explorer.controls["BLOCK"].value = 128  # the page answers while the GPU is held up
    assert "8 programs" in explorer.reason and not times.bar.stop.disabled
    times.bar.stop.click()
    free.set()
    assert explorer.wait(PATIENCE) and len(times.stopwatch.times) <= 1
    assert "stopped before this setting" in page(explorer) and times.bar.stop.disabled
    keep(explorer, "stopped")

    counts = []
    times.bar.count.observe(lambda change: counts.append(change.new), "value")
    times.bar.start.click()
    assert explorer.wait(PATIENCE) and len(times.stopwatch.times) == 8
    assert counts[0].startswith("0 of ") and len(counts) > 7 and counts[-1] == ""
    assert (explorer.time.card, explorer.time.config) == (card, {"BLOCK": 128})
    assert explorer.time.ratio > 0.5 and "The time over BLOCK" in page(explorer)
    assert "a smaller input than was timed: 1,024 float32" in page(explorer)
    keep(explorer, "swept")
    explorer.controls["short"].value = True
    assert explorer.time is None and "wrong on the GPU" in page(explorer)
    keep(explorer, "wrong")

    times.form.note.value = "<b>wide</b> loads"
    times.form.button.click()
    times.form.button.click()
    (entry,) = entries.load(book).entries
    assert (entry.note, entry.gap, entry.first.role) == ("<b>wide</b> loads", "", "ceiling")
    outcomes = {
        (r.method, r.config["BLOCK"], r.status, bool(r.median_us)) for r in entry.records[1:]
    }
    kinds = [("short=False", "ok", True), ("short=True", "wrong", False)]
    assert outcomes == {(m, block, *rest) for m, *rest in kinds for block in (32, 128, 512)}
    assert len(ui.LabBookView(book).entries) == 1


def test_measuring_a_chapters_explorer(card, keep):
    explorer = explore_blocks()
    assert explorer.wait(PATIENCE) and explorer.error is None
    assert explorer.time.card == card and explorer.time.config == {"BLOCK": 128, "num_warps": 4}
    assert "Measured here" in page(explorer) and "Recorded" not in page(explorer)
    keep(explorer, "chapter-0")


def test_a_setting_that_fails_in_the_simulator_never_reaches_the_gpu(fake):
    def overruns(x, extra):
        scale_kernel[(9,)](x, x, len(x) + extra, 2.0, 128)

    explorer = ui.explore(overruns, vector, extra=[0, 1])
    assert explorer.wait(PATIENCE) and "it is not checked" in page(explorer)
    assert (explorer.time.median_us, explorer.time.error) == (19, None)
    before, explorer.controls["extra"].value = fake.measurements, 1
    assert explorer.wait(PATIENCE) and fake.measurements == before
    assert "OutOfBoundsError" in explorer.error and explorer.time is None
    (run,) = explorer._timing.times.stopwatch.runs()
    assert [record.case for record in run] == ["overruns"] * 2


def test_inputs_that_stay_on_the_cpu_are_never_timed(fake, monkeypatch):
    monkeypatch.setattr(stopwatch, "gpu", lambda: torch.device("meta"))
    explorer = ui.explore(double, lambda device: (torch.ones(128),), BLOCK=[128])
    assert explorer.wait(PATIENCE) and fake.measurements == 0
    assert "no tensor on the GPU" in page(explorer)


def test_a_time_that_was_taken_while_python_was_busy_is_taken_again(fake, monkeypatch):
    answers = iter([True, False, True])  # before the first try, before the second, and during it
    monkeypatch.setattr(stopwatch, "_watch_other_threads", lambda: lambda: next(answers, False))
    explorer = ui.explore(double, vector, BLOCK=[128])
    assert explorer.wait(PATIENCE) and explorer.time and fake.measurements == 2


def test_nothing_is_measured_while_a_cell_runs_unless_that_cell_waits(fake, events):
    explorer = ui.explore(double, vector, BLOCK=[128], num_warps=[1, 2])
    assert not fake.reached.wait(0.5)
    events.trigger("post_execute")
    assert fake.reached.wait(PATIENCE) and explorer.wait(PATIENCE)
    fake.reached.clear()
    events.trigger("pre_execute")
    explorer.controls["num_warps"].value = 2
    assert not fake.reached.wait(0.5)
    assert explorer.wait(PATIENCE) and explorer.time.config["num_warps"] == 2


def test_a_cell_starts_only_when_the_stopwatchs_fake_gpu_has_closed(fake, events):
    simulating, real = threading.Event(), torch.cuda.is_available

    def launcher(x, BLOCK):
        if x.is_cuda and threading.current_thread() is not threading.main_thread():
            simulating.set()
            time.sleep(0.3)
        return double(x, BLOCK)

    explorer = ui.explore(launcher, vector, BLOCK=[64, 128, 256])
    assert not explorer.wait(0.15) and torch.cuda.is_available is real
    simulating.clear()
    events.trigger("post_execute")
    assert simulating.wait(PATIENCE)
    events.trigger("pre_execute")
    for _ in range(20):
        assert torch.cuda.is_available is real
        time.sleep(0.02)
    assert explorer.wait(PATIENCE) and explorer.time


def test_a_slider_in_another_thread_waits_for_the_cell_that_is_running(no_gpu, events):
    explorer = ui.explore(double, vector, BLOCK=[32, 128])
    moving = threading.Thread(target=setattr, args=(explorer.controls["BLOCK"], "value", 128))
    moving.start()
    moving.join(2)
    assert moving.is_alive() and "32 programs" in explorer.reason
    events.trigger("post_execute")
    moving.join(PATIENCE)
    assert "8 programs" in explorer.reason


def test_a_measurement_and_a_fake_gpu_wait_for_each_other(fake):
    def check():
        with labkit.check():
            opened.set()
            assert close.wait(PATIENCE)

    opened, close = threading.Event(), threading.Event()
    fake.free.clear()
    explorer = ui.explore(double, vector, BLOCK=[128], num_warps=[1, 2])
    with cells.paused():
        assert fake.reached.wait(PATIENCE)
    checking = threading.Thread(target=check)
    checking.start()
    assert not opened.wait(0.5), "a measurement is under way"
    fake.free.set()
    assert opened.wait(PATIENCE)

    def measure():
        with sim.no_other_fake_gpu():
            measured.set()

    measured = threading.Event()
    threading.Thread(target=measure).start()
    assert not measured.wait(0.5), "a fake GPU is open"
    close.set()
    checking.join()
    assert measured.wait(PATIENCE) and explorer.wait(PATIENCE) and explorer.time


def test_a_warning_is_shown_and_the_readers_filters_and_seed_are_left_alone(fake):
    @triton.jit
    def backwards(x_ptr, step):
        for i in range(10, 0, step):
            tl.store(x_ptr + i, 0.0)

    def launcher(x, BLOCK, step):
        filters.append(list(warnings.filters))
        if len(x) == 1024:
            backwards[(1,)](x, step)
        return double(x, BLOCK)

    filters = []
    explorer = ui.explore(launcher, vector, BLOCK=[128], step=[1, -2])
    assert explorer.wait(PATIENCE)
    state, explorer.controls["step"].value = torch.manual_seed(5).get_state(), -2
    assert explorer.wait(PATIENCE) and explorer.time and "Warning: " in page(explorer)
    assert filters[0] == warnings.filters and torch.equal(torch.get_rng_state(), state)


def test_a_busy_thread_is_noticed_and_ones_own_work_is_not(monkeypatch):
    # The wall clock of a machine with nothing else to do, which a test cannot count on.
    monkeypatch.setattr(stopwatch.time, "perf_counter", stopwatch.time.process_time)

    def verdict(run):
        busy = stopwatch._watch_other_threads()
        run(lambda: sum(range(10**7)))
        return busy()

    def elsewhere(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    assert verdict(elsewhere) and not verdict(lambda work: work())


def test_a_book_that_cannot_be_written_keeps_the_note(fake, tmp_path):
    explorer = ui.explore(double, vector, BLOCK=[128], book=tmp_path / "later" / "book.jsonl")
    times = explorer._timing.times
    assert explorer.wait(PATIENCE)
    times.form.note.value = "precious"
    times.form.button.click()
    assert "Not saved" in times.form.outcome.value
    (tmp_path / "later").mkdir()
    times.form.button.click()
    assert {r.note for r in bench.read(tmp_path / "later" / "book.jsonl")} == {"precious"}
