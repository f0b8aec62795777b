import json
import linecache
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.lessons.tuning import exercises, keys, nsight
from tests.lessons.notebook_cells import check_solution, code_cells, same_kernel
from tools import counter_cases, measure_counters
from tools.cells import defined

NOTEBOOK = "06_debug_and_tune"
SAME_KERNELS = [exercises.found_kernel, exercises.tuned_kernel.fn, counter_cases.copy]
GRID = 'triton.cdiv(columns, meta["BLOCK_C"]), triton.cdiv(rows, meta["BLOCK_R"])'
SECOND = ', triton.Config({"BLOCK_R": 64, "BLOCK_C": 32})'

# Likely wrong answers, as edits of the right one: (task, old, new, words of the verdict).
MISTAKES = [
    ("mended_energy", "(1) * BLOCK", "(1) * tl.num_programs(1)", "should be"),
    ("mended_energy", "x_ptr + r * columns + c", "x_ptr + c", "CompilerError"),
    ("mended_energy", ".to(tl.float32)", "", "makes inf"),
    ("tiled_energy", "axis=0", "axis=None", "should be"),
    ("tuned_energy", "torch.zeros", "torch.empty", "second call"),
    ("tuned_energy", GRID, "triton.cdiv(columns, 64), triton.cdiv(rows, 32)", "BLOCK_R=64"),
    ("tuned_energy", '    reset_to_zero=["out_ptr"],\n', "", "in place"),
    ("tuned_energy", SECOND, "", "two configurations"),
    ("column_magnitude", "restore_value=", "reset_to_zero=", "first call"),
    ("column_magnitude", '["bucket", ', '["rows", ', "too fine"),
    (
        "column_magnitude",
        "(columns,), start,",
        "(columns,), float(x.new_tensor(start)),",
        "should be",
    ),
]


@triton.jit
def mended_energy(x, out, rows, columns, BLOCK: tl.constexpr):
    r = tl.arange(0, BLOCK) + BLOCK * tl.program_id(1)
    column = tl.load(x + tl.program_id(0) + r * columns, mask=r < rows).to(tl.float32)
    squares = tl.where(r < rows, column * column, 0)
    tl.atomic_add(out + tl.program_id(0), tl.sum(squares), sem="relaxed")


@triton.jit
def tiled_energy(x, out, rows, columns, R: tl.constexpr, C: tl.constexpr):
    c, r = tl.program_id(0) * C + tl.arange(0, C), tl.program_id(1) * R + tl.arange(0, R)
    inside = (c[:, None] < columns) & (r[None, :] < rows)
    turned = tl.load(x + c[:, None] + r[None, :] * columns, inside, 0).to(tl.float32)
    tl.atomic_add(out + c, tl.sum(turned * turned, 1), c < columns, sem="relaxed")


@triton.jit
def rolled_vector(x, out, n, shift, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    j = tl.where(i + shift < n, i + shift, i + shift - n)
    tl.store(out + i, tl.load(x + j, i < n), i < n)


CONFIGS = [triton.Config({"R": 32, "C": 64}), triton.Config({"R": 16, "C": 64})]
restoring = triton.autotune(CONFIGS, key=["rows"], restore_value=["out"])(tiled_energy)


def tuned_energy(x):
    rows, columns = x.shape
    out = x.new_zeros(columns, dtype=torch.float32)
    restoring[lambda m: (-(-columns // m["C"]), -(-rows // m["R"]))](x, out, rows, columns)
    return out


@triton.autotune(CONFIGS, key=["large", "columns"])
@triton.jit
def whole_columns(x, out, start, rows, columns, large, R: tl.constexpr, C: tl.constexpr):
    c = tl.program_id(0) * C + tl.arange(0, C)
    total = tl.zeros((R, C), tl.float32)
    for first in range(0, rows, R):
        r = first + tl.arange(0, R)[:, None]
        total += tl.abs(tl.load(x + r * columns + c, (r < rows) & (c < columns), 0))
    tl.store(out + c, start + tl.sum(total, 0), c < columns)


def column_magnitude(x, start):
    rows, columns = x.shape
    out = torch.empty(columns, device=x.device)
    whole_columns[(triton.cdiv(columns, 64),)](x, out, start, rows, columns, rows > 4096)
    return out


@pytest.fixture(scope="module")
def chapter():
    """The notebook's kernels and launchers, without the lines that run them."""
    wanted = ("def found_kernel", "def by_columns", "def tile_kernel", "CONFIGS =", "def keyed_on")
    cells = [cell for cell in code_cells(NOTEBOOK) if any(words in cell for words in wanted)]
    code = "\n".join(cell.partition("\nwith labkit.")[0] for cell in cells)
    return defined(code)


@pytest.mark.parametrize("kernel", SAME_KERNELS, ids=lambda kernel: kernel.__name__)
def test_the_notebook_has_the_same_kernel(kernel):
    assert same_kernel(NOTEBOOK, kernel)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        pytest.param(*each, marks=[pytest.mark.broad] * (number > 3))
        for number, each in enumerate(MISTAKES)
    ],
)
def test_a_likely_mistake_fails_for_the_right_reason(name, old, new, words):
    verdict = check_solution(exercises, name, old, new)
    assert not verdict.passed and words in verdict.message, verdict


@pytest.mark.sweep
@pytest.mark.parametrize(
    "answer",
    [mended_energy, tiled_energy, rolled_vector, tuned_energy, column_magnitude],
    ids=lambda answer: answer.__name__,
)
def test_an_answer_in_another_style_passes(answer):
    verdict = getattr(exercises, answer.__name__).check(answer)
    assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("name", "figure"), [("missed_rows", 2), ("column_sectors", 8192), ("tile_atomics", 256)]
)
def test_a_prediction_has_the_figure_that_its_reason_gives(name, figure):
    assert getattr(exercises, name).check(figure).passed


def test_the_calls_that_tune_are_those_on_which_tritons_own_autotuner_does(chapter, monkeypatch):
    shapes = [(rows, 64) for rows in (1, 700, 1000, 700, 1024, 1025)] + [(700, 128)]
    found = keys.tuned_at(chapter["keyed_on"]("bucket", "columns"), shapes)
    assert found == [0, 1, 1, 1, 1, 5, 6]

    timed = []
    monkeypatch.setattr(type(restoring), "_bench", lambda *_, **__: timed.append(1) or [1.0])
    monkeypatch.setattr(chapter["energy_kernel"], "run", lambda *_, **__: None)
    launcher = chapter["keyed_on"]("bucket", "columns")
    for call, shape in enumerate(shapes):
        timed.clear()
        launcher(torch.zeros(shape).half())
        assert bool(timed) == (found[call] == call)


@pytest.mark.parametrize("key", ["bucket", "columns"])
def test_a_key_that_leaves_out_either_size_is_too_coarse(chapter, key):
    assert "too coarse" in keys.problem_with_key(chapter["keyed_on"](key))


def test_the_shipped_counters_are_the_measured_ones_under_their_real_names():
    shipped = nsight.recording()
    runs = json.loads((Path(__file__).parents[1] / "sim/data/counters.json").read_text())
    measured = runs[f"{shipped['triton']} {shipped['arch']}"]
    assert shipped["card"] == measured["card"]
    for name, counts in shipped["cases"].items():
        assert counts == {counter: measured["cases"][name][counter] for counter in nsight.METRICS}
    text = (Path(__file__).parents[2] / f"notebooks/{NOTEBOOK}.ipynb").read_text(encoding="utf-8")
    for counter, metric in nsight.METRICS.items():
        assert measure_counters.METRICS[counter] == metric and metric in text


def test_compare_finds_the_wrong_index(chapter):
    def launcher(x):
        return chapter["by_columns"](exercises.found_kernel, x, BLOCK=4)

    result = labkit.compare(launcher, chapter["reference"], torch.arange(8.0).half()[:, None])
    assert "needs x[6:8, 0]" in str(result) and "counts x[2:4, 0] more than once" in str(result)
    lines = [linecache.getline(each.file, each.line) for each in result.suspects[:2]]
    assert "tl.load" in "".join(lines) and "tl.num_programs" in "".join(lines)


@pytest.mark.broad
def test_the_limit_moves_to_memory_as_the_chapter_says(chapter):
    large = torch.empty(16_384, 4096, dtype=torch.float16)
    found = labkit.estimate(lambda: chapter["by_columns"](chapter["found_kernel"], large))
    assert found.limited_by == "L2 cache"
    taller = triton.Config({"BLOCK_R": 128, "BLOCK_C": 64}, num_warps=4)
    energy = chapter["keyed_on"]("bucket", "columns", configs=[*chapter["CONFIGS"], taller])
    (launch,) = labkit.estimate(lambda: energy(large)).launches
    assert len(launch.ranking) == 3 and "BLOCK_R=128" in launch.configuration
    assert launch.limited_by == "memory"
    assert labkit.estimate(lambda: chapter["by_tiles"](large, BLOCK_R=64)).limited_by == "memory"
    narrow = labkit.estimate(lambda: chapter["by_tiles"](large, BLOCK_C=8))
    assert narrow.limited_by == "starting programs"


@pytest.mark.broad
def test_the_explorer_shows_what_the_chapter_says(chapter):
    def load(**setting):
        with labkit.simulate() as trace:
            chapter["by_tiles"](torch.ones(64, 64).half(), **setting)
        return trace.launches[0].profile().lines[0]

    assert load(BLOCK_C=8).wanted == 0.5
    with pytest.raises(labkit.OutOfBoundsError):
        load(BLOCK_C=128)


@pytest.mark.broad
def test_the_lessons_kernels_run_on_a_t4(chapter):
    with labkit.check("sm_75") as trace:
        x = torch.arange(64 * 64, device="cuda").remainder(7).reshape(64, 64).half()
        for launcher in (chapter["by_tiles"], chapter["keyed_on"]("bucket", "columns")):
            torch.testing.assert_close(launcher(x), chapter["reference"](x))
        chapter["by_columns"](chapter["found_kernel"], x[:, :2].contiguous(), 32)
        exercises.column_magnitude.answer(x, 0.5)
    assert not trace.warnings
    for task in (exercises.mended_energy, exercises.rolled_vector):
        assert labkit.compile(task.answer, *task.scored_trial().arguments, arch="sm_75").spills == 0


@pytest.mark.gpu
def test_the_trials_add_up_on_a_gpu_unless_they_are_undone(chapter):
    x = torch.ones(64, 128, dtype=torch.float16, device="cuda")
    careless = triton.autotune(chapter["CONFIGS"], key=["columns"])(chapter["tile_kernel"])
    first, second = (chapter["by_tuned"](careless, x) for _ in range(2))
    assert (first > 2 * 64).all() and (second == 64).all()
    assert (chapter["keyed_on"]("bucket", "columns")(x) == 64).all()
    assert (exercises.column_magnitude.answer(x, 1.5) == 65.5).all()


def test_the_first_bug_is_the_read_of_unwritten_memory(chapter):
    with pytest.raises(labkit.KernelError) as error, labkit.check():
        chapter["found"](torch.ones(256, 2, dtype=torch.float16, device="cuda"))
    assert error.value.finding.kind == "unwritten-read"


@pytest.mark.broad
def test_a_pasted_script_is_checked_as_it_was_typed(in_child):
    opening, *cells = code_cells(NOTEBOOK)
    saving, checking = (cell for cell in cells if "SCRIPT" in cell)
    docstrings = "".join(f"{quote * 3}Words.{quote * 3}\n" for quote in "'\"")
    pasted = saving.replace("import torch", f"{docstrings}import torch", 1)
    pasted = pasted.replace("len(x) // 512", "triton.cdiv(len(x), 512)") + '\nprint("{a}\\nb")'
    result = in_child(
        f"""
        import IPython
        for cell in {[opening, saving, checking, pasted, checking]}:
            IPython.InteractiveShell.instance().run_cell(cell).raise_error()
        """
    )
    before, _, after = result.stdout.partition("Overwriting")
    assert "unwritten" in before and "unwritten" not in after, result.stdout + result.stderr
    assert "{a}\nb" in after and "1 launch for sm_90: 0 errors" in after
