"""Chapter 4: its kernels as the notebook has them, and its tasks on inline PTX."""

import ast

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.lessons.atomics import exercises, figures, inline, steps
from tests.lessons.notebook_cells import check_solution, code_cells, same_kernel
from tools.cells import defined, edited

NOTEBOOK = "04_atomics"
SAME_KERNELS = [
    steps.global_atomics, steps.replicated_bins, steps.shared_atomics, steps.table_shared,
    inline.declare, inline.clear, inline.add, inline.read, inline.by_hand,
]  # fmt: skip
PTX_TASKS = ["declare_bins", "clear_bins", "add_to_bins", "read_bins", "bins_with_barriers"]
FIRST, SECOND = "tl.debug_barrier()  # every bin", "tl.debug_barrier()  # every warp"
ADD = "red.relaxed.cta.shared.add.s32"
broad = pytest.mark.broad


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
        ("declare_bins", "mov.u32", "mov.b32"),
        ("clear_bins", "b32", "u32"),
        ("read_bins", "4 * b", "b * 4"),
        ("bins_with_barriers", "index, values = ", "(index, values) = "),
    ],
)
def test_a_solution_in_another_spelling_passes_and_says_if_it_ran(name, old, new):
    verdict = check_solution(exercises, name, old, new)
    assert verdict.passed and verdict.efficient, verdict
    assert ("not run" in verdict.message) != torch.cuda.is_available()


@pytest.mark.parametrize(
    ("name", "old", "new", "cause", "words"),
    [
        ("add_to_bins", "4 * index", "index", "wrong", "count bytes"),
        ("add_to_bins", "r,r,b", "r,b", "rule", '"=r,r,r,b"'),
        ("add_to_bins", "@$3", "@$4", "rule", "last operand is $3"),
        ("read_bins", "is_pure=False", "is_pure=True", "rule", "is_pure=False"),
        ("bins_with_barriers", FIRST, "#", "wrong", "before the adds"),
        *(
            pytest.param(*row, marks=broad)
            for row in [
                ("bins_with_barriers", SECOND, "#", "wrong", "after the adds"),
                ("declare_bins", "[1024]", "[128]", "wrong", "128 bytes"),
                ("declare_bins", "$0, bins", "$0, 0", "wrong", "address of the array"),
                ("clear_bins", "[$1], 0", "[$1], 1", "wrong", "zero"),
                ("clear_bins", "0;", "0", "compile", "The assembler says"),
                ("add_to_bins", "@$3 ", "", "wrong", "mask"),
                ("add_to_bins", "values, mask]", "values.to(tl.int64), mask]", "rule", "int32"),
            ]
        ),
    ],
)
def test_a_likely_mistake_in_ptx_is_named(name, old, new, cause, words):
    verdict = check_solution(exercises, name, old, new)
    assert verdict.cause == cause and words in verdict.message, verdict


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


def test_the_holders_of_a_rows_sum_are_neighbours(cells):
    assert inline.holders(cells["add_row_sums"])[:, 0].tolist() == [0, 1, 2, 3]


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
        ("add_row_sums", {}),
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
def test_on_a_gpu_each_holder_of_a_rows_sum_adds_it(cells):
    given = inline.arguments()
    sums, index, values = (given[f"{name}_ptr"].cuda() for name in ("bins", "index", "values"))
    cells["add_row_sums"][(1,)](sums, index, values, given["n"], given["BINS"])
    holders = len(inline.holders(cells["add_row_sums"]))
    assert holders > 1
    assert torch.equal(sums, holders * values[: 128 * 16].view(128, 16).sum(1).int())


@pytest.mark.gpu
@pytest.mark.parametrize("name", PTX_TASKS)
def test_on_a_gpu_a_solution_is_run(name):
    verdict = check_solution(exercises, name)
    assert verdict.passed and "ran on your GPU" in verdict.message, verdict
