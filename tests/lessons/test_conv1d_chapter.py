"""Chapter 1: its tasks, its figures, and what its text says of the kernels in its cells."""

import ast

import pytest
import torch
import triton
import triton.language as tl

import labkit
import labkit.language as ll
from labkit import bench
from labkit.bench import report
from labkit.lessons.conv1d import benchmarks, exercises, figures, steps
from labkit.lessons.conv1d.explorer import explore_turning
from labkit.ui.text import describe
from tests.lessons.notebook_cells import check_solution, code_cells, same_kernel
from tools.cells import defined, edited

NOTEBOOK = "01_ring_conv1d"
SAME_KERNELS = [steps.reload_taps, steps.where_ring]
K16 = next(case for case in benchmarks.CASES if case.name == "k16")
X, W = torch.arange(176.0).view(11, 16), torch.tensor([1.0, 2.0, 3.0, 4.0])


@pytest.fixture(scope="module")
def cells():
    """The functions that the notebook defines, by name."""
    nodes = [node for cell in code_cells(NOTEBOOK) for node in ast.parse(cell).body]
    functions = [ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef)]
    return defined("\n".join(functions))


def traffic(kernel, **config):
    with labkit.simulate() as trace:
        torch.testing.assert_close(
            steps.run(kernel, X, W, **config), labkit.reference.causal_conv1d(X, W)
        )
    accesses = sorted(trace.launches[0].accesses, key=lambda access: access.program)
    return [(a.program, a.kind, a.argument, a.offsets.tolist()) for a in accesses]


@pytest.mark.parametrize("kernel", SAME_KERNELS, ids=lambda kernel: kernel.__name__)
def test_a_cell_holds_the_kernel_that_was_recorded(kernel):
    assert same_kernel(NOTEBOOK, kernel)


def test_the_plain_kernels_make_the_same_accesses_as_the_recorded_ones(cells):
    assert traffic(cells["tuple_ring"], BLOCK_N=8) == traffic(steps.register_ring, BLOCK_N=8)
    blocks = {"BLOCK_T": 4, "BLOCK_N": 8, "UNROLL": 2}
    assert traffic(steps.ring_conv1d, **blocks) == traffic(steps.halo_ring, **blocks)


def test_without_a_gpu_the_recording_is_at_the_launchers_blocks_and_says_whose_it_is(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with labkit.simulate() as trace:
        steps.ring_launcher(X, W)
    assert steps.RING_BLOCKS.items() <= trace.launches[0].arguments.items()
    recorded = report.latest(bench.recordings("conv1d"))["k16"]
    assert any(r.config == steps.RING_BLOCKS and r.median_us for r in recorded)
    notes = figures.beside_labkit(K16.plus(steps.ring_launcher)).notes
    assert "not timed, since there is no GPU" in notes[-1]
    assert "has not passed" in figures.beside_labkit(K16).notes[-1]


def test_with_a_gpu_only_the_readers_and_labkits_are_measured(monkeypatch):
    asked = []

    def measure(case):
        asked.extend(method.name for method in case.methods)
        return report.latest(bench.recordings("conv1d"))["k16"][:2]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(bench, "measure", measure)
    picture = figures.beside_labkit(K16.plus(steps.ring_launcher, "yours"))
    assert asked == ["labkit", "yours"] and "not timed" not in " ".join(picture.notes)


@pytest.mark.gpu
def test_the_model_answer_is_right_and_timed_on_a_gpu():
    picture = figures.beside_labkit(K16.plus(steps.ring_launcher, "yours"))
    assert len(picture.notes) == 1, picture.notes  # a method with no time adds its reason


@pytest.mark.parametrize("width", [2, 4, 8])
def test_the_wheel_pairs_each_row_with_its_tap(width):
    x, w = torch.randn(figures.STEPS, 1), torch.randn(width)
    drawn = [
        sum(x[row] * w[tap] for row, tap in figures.slots(t, width) if row >= 0)
        for t in range(figures.STEPS)
    ]
    torch.testing.assert_close(torch.stack(drawn), labkit.reference.causal_conv1d(x, w))
    assert figures.slots(9, width)[9 % width] == (9, width - 1)


def test_the_ring_turns():
    explorer = explore_turning()
    assert explorer.picture.title.startswith("At t = 5, x[5] comes in and x[1] can go")
    explorer.controls["t"].value = 0
    assert explorer.error is None and explorer.picture.notes == ("Both give y[0] = w[3] x[0].",)


@pytest.mark.parametrize("name", ["replace_row", "delay_line", "two_tap_halo", "ring_conv1d"])
def test_a_stub_is_unsolved(cells, name):
    assert getattr(exercises, name).check(cells[name]).cause == "unsolved"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "figure"), [("reloaded_rows", 26), ("halo_rows", 30), ("ring_moves", 60)]
)
def test_a_prediction_has_the_figure_that_it_explains(name, figure):
    task = getattr(exercises, name)
    assert task.check(figure).passed and task.check(figure + 1).cause == "wrong"


@pytest.mark.broad
def test_the_cells_ring_has_the_moves_that_the_reader_predicts(cells):
    compiled = labkit.compile(cells["tuple_ring"], X, W, X, 1024, 65536, K=16, BLOCK_N=512)
    assert exercises.ring_moves.check(compiled.opcodes(loop=True)["MOV"]).passed


def test_only_the_tuple_takes_three_taps(cells):
    y = steps.run(cells["tuple_ring"], X, W[:3], BLOCK_N=8)
    torch.testing.assert_close(y, labkit.reference.causal_conv1d(X, W[:3]))
    with pytest.raises(Exception, match="power of 2"):
        steps.run(cells["where_ring"], X, W[:3], BLOCK_N=8)


@pytest.mark.broad
def test_each_cure_uncovers_the_next_error(cells):
    shift = """slot = tl.arange(0, k)[:, None].broadcast_to(k, BLOCK_N)
        window = tl.gather(window, (slot + 1) % k, axis=0)"""
    write = "window = tl.where(slot == k - 1, row[None, :], window)"
    kernel, arguments = cells["attempt"], (X, W, X, 8, 16, 1, 2, 4, 4)
    for error, old, new in [
        ("w.shape[0]", "tl.load(w_ptr)", "tl.load(w_ptr + tl.arange(0, k))"),
        ("tl.arange(0, k)", "stride, k,", "stride, k: tl.constexpr,"),
        ("window[1:]", "window[:-1] = window[1:]", shift),
        ("window[k - 1] = row", "window[k - 1] = row", write),
        ("tl.dot(w, window)", "tl.dot(w, ", "tl.dot(w[None, :], "),
        ("K >=", "tl.dot(w[None, :], window)", "tl.sum(w[:, None] * window, axis=0)"),
    ]:
        with pytest.raises(triton.CompilationError) as refusal:
            labkit.compile(kernel, *arguments)
        assert error in describe(refusal.value)
        kernel = edited(kernel, old, new)
    assert labkit.compile(kernel, *arguments).registers


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("copy_tile", (X, X)),
        ("rearrange", (X, X, 3, "shift by r rows")),
        ("mended", (X, W, X, 8, 16, 16, 2, 4, 4)),
        ("reload_taps", (X, W, X, 32, 256, 4, 8, 128)),
        ("where_ring", (X, W, X, 32, 256, 4, 128)),
        ("tuple_ring", (X, W, X, 32, 256, 4, 128)),
        ("unrolled_ring", (X, W, X, 32, 256, 4, 128, 4)),
        ("copy_down", (X, X, 512, True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cells_kernel_compiles_for_a_t4(cells, name, arguments):
    assert labkit.compile(cells[name], *arguments, arch="sm_75").spills == 0


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["replace_row", "delay_line", "two_tap_halo", "ring_conv1d"])
def test_a_model_answer_compiles_for_a_t4(name):
    task = getattr(exercises, name)
    assert labkit.compile(task.answer, *task.scored_trial().arguments, arch="sm_75").spills == 0


WHERE = "tile = tl.where(t == r, row, tile)"
STORE_AGAIN = (
    "tl.store(y_ptr + r * N + n, row, mask=n < N)\n"
    "    tl.store(y_ptr + t * N + n, tile, mask=(t < T) & (t != r) & (n < N))\n    return"
)
LOAD_LATE = "(tl.load(x_ptr + (first + u) * N + n, mask=(first + u < end) & (n < N)),)"
# Likely wrong answers, as edits of the right one: (task, edits, cause, in the message).
MISTAKES = [
    ("replace_row", {WHERE: "tile = tl.where(t == r, tile, row)"}, "wrong", "should be"),
    ("replace_row", {WHERE: STORE_AGAIN}, "rule", "more than once"),
    ("delay_line", {"(D + 1)": "D"}, "wrong", "should be"),
    ("delay_line", {"ring[1:] + (row,)": "(row,) + ring[:-1]"}, "wrong", "should be"),
    ("two_tap_halo", {"(start > 0) & ": ""}, "out of bounds", "x_ptr"),
    ("two_tap_halo", {"(start - 1)": "start"}, "wrong", "should be"),
    ("ring_conv1d", {"(past >= 0)": "(past >= start)"}, "wrong", "should be"),
    ("ring_conv1d", {"tl.minimum(start + BLOCK_T, T)": "T"}, "rule", "block"),
    ("ring_conv1d", {LOAD_LATE: "(0,)", "(rows[u],)": LOAD_LATE}, "rule", "loads first"),
]


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "edits", "cause", "seen"), MISTAKES)
def test_a_likely_mistake_fails_for_the_right_reason(name, edits, cause, seen):
    task = getattr(exercises, name)
    kernel = task.answer
    for old, new in edits.items():
        kernel = edited(kernel, old, new)
    verdict = task.check(kernel)
    assert verdict.cause == cause and seen in verdict.message, verdict


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("K=len(w)", "K=1", "wrong"),
        ("triton.cdiv(T, 32)", "1", "unwritten"),
        ("triton.cdiv(N, 256)", "1", "unwritten"),
    ],
)
def test_a_launchers_mistakes(old, new, cause):
    assert check_solution(exercises, "ring_launcher", old, new).cause == cause


@triton.jit
def replace_row(x, new, y, r, T, N, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr):
    t, n = tl.arange(0, BLOCK_T)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    others = tl.load(x + t * N + n, mask=(t < T) & (t != r) & (n < N), other=0)
    row = tl.load(new + n, mask=n < N, other=0)
    tl.store(y + t * N + n, others + (t == r) * row, mask=(t < T) & (n < N))


@triton.jit
def delay_line(x, y, T, N, D: tl.constexpr, BLOCK_N: tl.constexpr):
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    ring = ll.ring_zeros(D, BLOCK_N, tl.float32)
    for t in range(T):
        tl.store(y + t * N + n, ring[0], mask=n < N)
        ring = ll.ring_push(ring, tl.load(x + t * N + n, mask=n < N))


@triton.jit
def two_tap_halo(x, w, y, T, N, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr):
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, taps = tl.program_id(1) * BLOCK_T, ll.load_rows(w, 1, 0, 2, 2)
    previous = tl.zeros([BLOCK_N], tl.float32)
    if start > 0:
        previous = tl.load(x + start * N - N + n, mask=n < N)
    for t in range(start, tl.minimum(start + BLOCK_T, T)):
        row = tl.load(x + t * N + n, mask=n < N)
        tl.store(y + t * N + n, ll.ring_dot((previous, row), taps), mask=n < N)
        previous = row


@triton.jit
def ring_conv1d(
    x, w, y, T, N,
    K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """A halo of K rows, no `end`, and the same names before the loop as in it."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, taps, ring = tl.program_id(1) * BLOCK_T, (), ()
    for j in tl.static_range(K):
        t = start - K + j
        taps += (tl.load(w + j),)
        ring += (tl.load(x + t * N + n, mask=(t >= 0) & (n < N), other=0),)
    for first in range(start, start + BLOCK_T, UNROLL):
        rows = ll.load_rows(x + n, N, first, T, UNROLL, mask=n < N)
        for j in tl.static_range(UNROLL):
            t, ring = first + j, ring[1:] + (rows[j],)
            tl.store(y + t * N + n, ll.ring_dot(ring, taps), mask=(t < T) & (n < N))


def ring_launcher(x, w):
    y, (T, N) = torch.empty_like(x), x.shape
    ring_conv1d[triton.cdiv(N, 256), triton.cdiv(T, 32)](x, w, y, T, N, len(w), 32, 256, 16)
    return y


@pytest.mark.sweep
@pytest.mark.parametrize(
    "answer",
    [replace_row, delay_line, two_tap_halo, ring_conv1d, ring_launcher],
    ids=lambda answer: answer.__name__,
)
def test_an_answer_of_another_build_passes(answer):
    verdict = getattr(exercises, answer.__name__).check(answer)
    assert verdict.passed and verdict.efficient, verdict
