"""Chapter 4: its kernels as the notebook has them, and its tasks on inline PTX."""

import ast

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.lessons.atomics import exercises, figures, inline, steps
from tests.lessons.notebook_cells import check_solution, code_cells, kernel_in, same_kernel
from tools.cells import defined, edited

NOTEBOOK = "04_atomics"
SAME_KERNELS = [
    steps.global_atomics, steps.replicated_bins, steps.shared_atomics, steps.table_shared,
    inline.declare, inline.clear, inline.add, inline.read, inline.by_hand,
]  # fmt: skip
PTX_TASKS = ["declare_bins", "clear_bins", "add_to_bins", "read_bins", "bins_with_barriers"]
FIRST, SECOND = "tl.debug_barrier()  # every bin", "tl.debug_barrier()  # every warp"
ADD = "red.relaxed.cta.shared.add.s32"
BARRIER_IN_PTX = 'tl.inline_asm_elementwise("bar.sync 0;", "=r", [], tl.int32, False, 1)'
broad = pytest.mark.broad


@triton.jit
def add_row_sums(bins_ptr, index_ptr, values_ptr, n, BINS: tl.constexpr):
    base, b = inline.declare(), tl.arange(0, BINS)
    inline.clear(base, b)
    tl.debug_barrier()
    rows = tl.load(values_ptr + 16 * b[:, None] + tl.arange(0, 16))
    inline.add(base, b, tl.sum(rows, axis=1), b < n)  # Each sum has several holders.
    tl.debug_barrier()
    tl.atomic_add(bins_ptr + b, inline.read(base, b), sem="relaxed")


@pytest.fixture(scope="module")
def cells():
    """The functions that the notebook defines, by name."""
    functions = [
        ast.unparse(node)
        for cell in code_cells(NOTEBOOK)
        for node in ast.parse(cell).body
        if isinstance(node, ast.FunctionDef) and node.name != "gluon_atomics"
    ]
    return defined("\n".join(functions))


@pytest.mark.parametrize("kernel", SAME_KERNELS, ids=lambda kernel: kernel.__name__)
def test_a_cell_has_the_same_kernel_as_labkit(kernel):
    assert same_kernel(NOTEBOOK, kernel)


@pytest.mark.parametrize("name", PTX_TASKS)
def test_a_stub_is_unsolved(name, cells):
    assert getattr(exercises, name).check(cells[name]).cause == "unsolved"


def test_barriers_round_unfinished_pieces_are_unsolved(cells):
    kernel = edited(cells["bins_with_barriers"], "    for", "    tl.debug_barrier()\n    for")
    assert "declare_bins still has" in exercises.bins_with_barriers.check(kernel).message


def test_a_wrong_signature_is_refused():
    assert exercises.add_to_bins.check(inline.read).cause == "signature"
    assert exercises.add_to_bins.check(inline.add.fn).cause == "signature"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("add_to_bins", ADD, "atom.shared.add.u32 $0,"),
        ("add_to_bins", "=r,r,r,b", "=r, r, r, b"),
        ("add_to_bins", "=r,r,r,b", "=r,r,r,b,~{memory}"),
        ("add_to_bins", "    # The mask", '    """Does bins[...] += values."""\n    # The mask'),
        ("declare_bins", "mov.u32", "mov.b32"),
        ("declare_bins", "$0, bins;", "$0, bins[1]; sub.u32 $0, $0, 1;"),
        ("declare_bins", "$0, bins;", "$0, bins + 8; sub.u32 $0, $0, 8;"),
        ("clear_bins", "b32", "u32"),
        ("clear_bins", "st.shared.b32", "atom.shared.exch.b32 $0,"),
        ("clear_bins", '"st.shared.b32 [$1], 0;"', '"mov.b32 $0, 0; st.shared.b32 [$1], $0;"'),
        ("read_bins", "4 * b", "b * 4"),
        ("read_bins", "[$1];", "[$1]; // and so on..."),
        ("bins_with_barriers", "tl.debug_barrier()", BARRIER_IN_PTX),
    ],
)
def test_a_solution_in_another_spelling_passes(name, old, new):
    verdict = check_solution(exercises, name, old, new)
    assert verdict.passed and verdict.efficient, verdict


def add_with(guard, inputs):
    """An answer to `add_to_bins`, which has `guard` before its instruction."""
    return defined(
        f"@triton.jit\ndef add(base, index, values, mask):\n    tl.inline_asm_elementwise("
        f"'{guard} {ADD} [$1], $2;', '=r,r,r,b', [{inputs}], tl.int32, False, 1)\n"
    )["add"]


@pytest.mark.parametrize(
    ("guard", "inputs"),
    [
        ("@!$3", "base + 4 * index, values, ~mask"),
        ("", "base + 4 * index, tl.where(mask, values, 0), mask"),
        pytest.param(
            "", "base + 4 * tl.where(mask, index, 0), tl.where(mask, values, 0), mask", marks=broad
        ),
    ],
)
def test_a_mask_may_be_applied_in_another_way(guard, inputs):
    verdict = exercises.add_to_bins.check(add_with(guard, inputs))
    assert verdict.passed and verdict.efficient, verdict


def test_a_mask_the_wrong_way_round_fails():
    verdict = exercises.add_to_bins.check(add_with("@!$3", "base + 4 * index, values, mask"))
    assert verdict.cause == "wrong", verdict


def test_dots_in_a_docstring_do_not_hide_a_mistake():
    wrong = edited(inline.clear, "[$1], 0", "[$1], 1")
    wrong = edited(wrong, "    # $0", '    """Sets bins[...]."""\n    # $0')
    assert exercises.clear_bins.check(wrong).cause == "wrong"


@pytest.mark.parametrize(
    ("name", "old", "new", "cause", "words"),
    [
        ("add_to_bins", "4 * index", "index", "error", "counts bytes"),
        ("add_to_bins", "r,r,b", "r,b", "compile", '"=r,r,r,b"'),
        ("add_to_bins", "@$3", "@$4", "compile", "$0 to $3"),
        ("read_bins", "is_pure=False", "is_pure=True", "rule", "is_pure=False"),
        ("bins_with_barriers", FIRST, "#", "race", "tl.debug_barrier()"),
        *(
            pytest.param(*row, marks=broad)
            for row in [
                ("bins_with_barriers", SECOND, "#", "race", "tl.debug_barrier()"),
                ("declare_bins", "[1024]", "[128]", "out of bounds", "128 bytes"),
                ("declare_bins", "$0, bins", "$0, 0", "error", "no inline PTX has declared"),
                ("clear_bins", "[$1], 0", "[$1], 1", "wrong", "should be"),
                ("clear_bins", "0;", "0", "compile", "ends with `;`"),
                ("clear_bins", "st.shared.b32 [$1], 0", "mov.b32 $0, $1", "wrong", "shared bins"),
                ("add_to_bins", "@$3 ", "", "wrong", "masked load"),
                ("add_to_bins", "add.s32", "add.f32", "wrong", "should be"),
                ("add_to_bins", "[$1]", "[base]", "compile", "Unknown symbol 'base'"),
                ("read_bins", "base + ", "", "out of bounds", "shared bins"),
                ("read_bins", "b32", "s16", "wrong", "should be"),
            ]
        ),
    ],
)
def test_a_likely_mistake_in_ptx_is_named(name, old, new, cause, words):
    verdict = check_solution(exercises, name, old, new)
    assert verdict.cause == cause and words in verdict.message, verdict
    assert "it printed" not in verdict.message


def test_a_small_block_is_added_by_each_holder_unless_one_is_elected(cells):
    assert "exactly 4 times" in inline.outcome(cells["by_hand"], BLOCK=32)
    assert inline.times_added(cells["elected"], BLOCK=32) == 1


@triton.jit
def one_row(out, grad, Z, N, BLOCK: tl.constexpr):
    m, n = tl.program_id(0), tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for z in range(Z):
        total += tl.load(grad + (z * N + m) * N + n, mask=n < N, other=0)
    tl.atomic_add(out + n - m + N - 1, total, mask=n < N, sem="relaxed")


def bias_gradient(grad):
    Z, N, _ = grad.shape
    out = grad.new_zeros(2 * N - 1)
    one_row[(N,)](out, grad, Z, N, triton.next_power_of_2(N))
    return out


@broad
def test_a_bias_gradient_by_rows_passes():
    verdict = exercises.bias_gradient.check(bias_gradient)
    assert verdict.passed and verdict.efficient, verdict


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("n - m + N", "m - n + N", "wrong"),
        ("(m < N) & (n < N)", "m < N", "out of bounds"),
        ("triton.cdiv(N, 64)", "1", "unwritten"),
    ],
)
def test_a_likely_mistake_in_the_bias_gradient_fails(old, new, cause):
    verdict = check_solution(exercises, "bias_gradient", old, new)
    assert verdict.cause == cause, verdict


@pytest.mark.parametrize(("name", "figure"), [("small_block_total", 128), ("bank_turns", 4)])
def test_a_prediction_has_the_figure_that_its_words_explain(name, figure):
    verdict = getattr(exercises, name).check(figure)
    assert verdict.passed and verdict.picture.png.startswith(b"\x89PNG"), verdict


@pytest.mark.sweep
@pytest.mark.parametrize("block", [16, 64, 128])
def test_the_threads_below_the_block_size_hold_each_element_once(block, cells):
    threads = inline.holders(cells["elected"], BLOCK=block)
    assert threads.shape == (max(128 // block, 1), block)
    assert ((threads < block).sum(axis=0) == 1).all()
    assert f"block of {block} is held by {len(threads)} thread" in figures.holders(threads).title


def test_the_holders_of_a_rows_sum_are_neighbours():
    assert inline.holders(add_row_sums)[:, 0].tolist() == [0, 1, 2, 3]


@broad
def test_a_float_add_is_a_compare_and_swap_and_an_integer_one_is_not():
    floats = {"bins_ptr": torch.zeros(128), "values_ptr": torch.ones(4000)}
    code = inline.compiled(steps.shared_atomics, BLOCK=128, COPIES=1, **floats)
    assert "ATOMS.CAS" in code.sass and "ATOMS.ADD" not in code.sass
    assert "ATOMS.ADD" in inline.compiled(inline.by_hand, BLOCK=128).sass


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("elected", {"BLOCK": 32}),
        ("by_hand", {"BLOCK": 128}),
        ("shared_atomics", {"BLOCK": 256, "COPIES": 32, "values_ptr": torch.ones(4000)}),
        ("global_atomics", {"BLOCK": 256}),
        ("replicated_bins", {"BLOCK": 256, "REPLICAS": 8}),
    ],
)
def test_a_kernel_compiles_for_a_t4(name, config, cells):
    opcodes = inline.compiled(cells[name], "sm_75", **config).opcodes()
    assert opcodes["RED"] + opcodes["ATOMG"]
    assert bool(opcodes["ATOMS"]) == (name not in ("global_atomics", "replicated_bins"))


@broad
def test_the_other_kernels_compile_for_a_t4(cells):
    ints, floats = torch.zeros(256, dtype=torch.int32), torch.zeros(256)
    for kernel, arguments in [
        (cells["load_add_store"], (floats, ints, floats)),
        (cells["thread_number"], (ints,)),
        (cells["table_shared"], (ints, 128)),
        (exercises.sum_then_add, (floats, floats, 4, 8, 64, 64)),
    ]:
        assert labkit.compile(kernel, *arguments, arch="sm_75").spills == 0


@pytest.mark.gpu
@pytest.mark.parametrize("warps", [1, 4, 8])
@pytest.mark.parametrize("block", [16, 32, 64, 128, 1024])
def test_on_a_gpu_each_holder_adds_unless_one_is_elected(block, warps, cells):
    config = {"BLOCK": block, "num_warps": warps}
    holders = len(inline.holders(cells["by_hand"], **config))
    assert holders == max(32 * warps // block, 1)
    assert inline.times_added(cells["by_hand"], **config) == holders
    assert inline.times_added(cells["elected"], **config) == 1


@pytest.mark.gpu
def test_on_a_gpu_each_holder_of_a_rows_sum_adds_it():
    given = inline.arguments()
    sums, index, values = (given[f"{name}_ptr"].cuda() for name in ("bins", "index", "values"))
    add_row_sums[(1,)](sums, index, values, given["n"], given["BINS"])
    holders = len(inline.holders(add_row_sums))
    assert holders > 1
    assert torch.equal(sums, holders * values[: 128 * 16].view(128, 16).sum(1).int())


def test_the_first_attempt_does_not_compile():
    kernel = kernel_in(NOTEBOOK, "bins_in_a_block")
    with pytest.raises(triton.CompilationError):
        labkit.compile(kernel, torch.zeros(4, dtype=torch.int64), torch.ones(4))
