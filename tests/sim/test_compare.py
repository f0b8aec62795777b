"""`labkit.compare`: its verdict, and what it says of a wrong result."""

import pytest
import torch
import triton
import triton.language as tl

import labkit
from tools import measure_suspects
from tools.cells import defined
from tools.compare_cases import CASES


def compared(name, old="", new=""):
    case = CASES[name]
    assert old in case.source
    return labkit.compare(
        defined(case.source.replace(old, new))["launch"], case.reference, *case.inputs()
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_a_right_kernel_agrees(name):
    result = compared(name)
    assert result and not result.suspects and repr(result).startswith("✓")


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        (
            "attention",
            "head // GROUP",
            "head % GROUP",
            "It reads v[1, 0, 0] in place of v[0, 0, 0]",
        ),
        ("attention", "m[:, None] >= n", "m[:, None] + 1 >= n", "which it does not need"),
        ("matmul", "range(0, K, B)", "range(0, K - B, B)", "It needs a[0, 32:41], and does not"),
        ("matmul", "(m[:, None] < M) & (n", "(m[:, None] < M - 1) & (n", "with their mask off"),
        ("paged gather", "sequence * PAGES + p", "sequence + p", "in place of table["),
        ("softmax", 'other=float("-inf")', "other=0.0", "count in it, with their other="),
        ("segment sums", "range(start, end, BR)", "range(start, end, BR - 1)", "more than once"),
        (
            "two-pass sums",
            "tl.sum(x * x, 0), mask=c < N",
            "tl.sum(x * x, 0), mask=c < B",
            "on its way",
        ),
        ("norm backward", "tl.program_id(0), R, ", "tl.program_id(0), R - 1, ", "never written"),
    ],
)
def test_a_wrong_index_is_followed_to_its_line(name, old, new, words):
    result = compared(name, old, new)
    assert not result and words in repr(result), result
    assert any(new in site.text for site in result.suspects[:3]), result


def test_a_seeded_sample_of_mutants_is_mostly_found():
    names = ["attention", "matmul", "paged gather", "rotary", "recurrence", "gather", "row_sums"]
    found = [
        m.line in lines
        for m, lines in measure_suspects.trials(names, {"index": 2, "arithmetic": 0}, 1)
    ]
    assert len(found) >= 12 and sum(found) >= 0.8 * len(found)


@triton.jit
def elementwise(x, out, N, HOW: tl.constexpr, B: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, B)
    v = tl.load(x + row * N + c, mask=c < N, other=0)
    if HOW == "factor":
        v = v * 3
    elif HOW == "offset":
        v = v + 0.5
    elif HOW == "transposed":
        v = tl.load(x + c * N + row, mask=c < N)
    elif HOW == "shifted":
        v = tl.load(x + row * N + c + 1, mask=c + 1 < N, other=0)
    elif HOW == "rounded":
        v = v.to(tl.bfloat16).to(tl.float32)
    elif HOW == "last":
        v = tl.where(row == N - 1, v * v, v)
    elif HOW == "later":
        v = tl.where(row > 0, v * v, v)
    elif HOW == "periodic":
        v = tl.where(c % 4 == 3, v * v, v)
    elif HOW == "large blocks":
        v = v * (B == 16)
    tl.store(out + row * N + c, v, mask=c < N)


def copying(how):
    def launch(x):
        elementwise[(len(x),)](x, out := torch.empty_like(x), len(x), how, 16)
        return out

    return launch


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("factor", "each is 3 times the right value"),
        ("offset", "the right value plus 0.5"),
        ("transposed", "the right result, transposed"),
        ("shifted", "the element 1 later along axis 1"),
        ("rounded", "rounding to 16 bits"),
        ("last", "result[15, :]; only in the last program"),
        ("later", "every program but the first"),
        ("periodic", "along axis 1, at 3 in each tile of 4"),
    ],
)
def test_a_simple_pattern_or_relation_is_named(how, words):
    result = labkit.compare(copying(how), torch.clone, torch.randn(16, 16))
    assert words in repr(result), result


def test_with_no_diagnosis_it_makes_no_guess():
    report = repr(labkit.compare(copying("later"), torch.clone, torch.randn(16, 16)))
    assert "How:" not in report and "likeliest" not in report and "that it needs" in report


@triton.jit
def by_strides(x, out, N, x_row, x_column, out_row, out_column):
    row, c = tl.program_id(0), tl.arange(0, 8)
    v = tl.load(x + row * x_row + c * x_column, mask=c < N)
    tl.store(out + row * out_row + c * out_column, v, mask=c < N)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("shape", [(5, 7), (4, 4)])
def test_ignoring_the_results_strides_is_blamed_on_the_store(shape, dtype):
    def launch(x):
        out = torch.empty_like(x)
        by_strides[(len(x),)](x, out, x.shape[1], *x.stride(), x.shape[1], 1)
        return out

    x = torch.arange(shape[0] * shape[1], dtype=dtype).view(shape).T
    result = labkit.compare(launch, torch.clone, x)
    assert "tl.store" in result.suspects[0].text and "in place of" not in repr(result), result
    assert f"as if result were contiguous, but its strides are {x.stride()}" in repr(result)


def test_ignoring_the_inputs_strides_is_still_blamed_on_the_load():
    def launch(x):
        by_strides[(4,)](x, out := torch.empty_like(x), 4, 4, 1, *out.stride())
        return out

    result = labkit.compare(launch, torch.clone, torch.randn(4, 4).T)
    assert "tl.load" in result.suspects[0].text and "stored as if" not in repr(result), result


@triton.jit
def summed(x, out, STEP: tl.constexpr):
    i = tl.program_id(0) * STEP + tl.arange(0, 4)
    tl.device_print("i", i)
    v = tl.load(x + i)
    tl.atomic_add(out, tl.sum(v))


def test_a_kernel_prints_once_and_a_sum_is_explained_beyond_its_first_program(capsys):
    def launch(x):
        summed[(2,)](x, out := x.new_zeros(()), 2)
        return out

    result = labkit.compare(launch, torch.sum, torch.arange(8.0))
    assert repr(result).startswith("✗ result is wrong.\n")
    assert "x[0:4] is 0, 1, 2, 3" in result.explain() and "x[2:6] is 2, 3, 4, 5" in result.explain()
    assert capsys.readouterr().out.count("[2 3 4 5]") == 1


@triton.jit
def overlapping_histogram(x, counts, n):
    i = tl.program_id(0) * 3 + tl.arange(0, 4)
    bins = tl.load(x + i, mask=i < n)
    tl.atomic_add(counts + bins, 1, mask=i < n)


def test_an_integer_that_two_programs_count_is_not_called_sound():
    def launch(x):
        overlapping_histogram[(2,)](x, counts := x.new_zeros(4), len(x))
        return counts

    result = labkit.compare(launch, torch.bincount, torch.tensor([2, 0, 0, 2, 0, 3, 3]))
    assert "Several programs read x[3]" in repr(result) and "it needs" not in repr(result), result
    assert any("program_id" in site.text for site in result.suspects[:2]), result


@triton.jit
def grows_its_sum(x, out):
    v, top = tl.load(x + tl.arange(0, 2)), float("-inf")
    total = 0.0 * tl.exp(tl.max(v) - top) + tl.sum(tl.exp(v - tl.max(v)))
    tl.store(out, tl.max(v) + tl.log(total))


def test_a_nan_is_blamed_on_the_line_that_makes_it_and_not_on_a_load():
    def launch(x):
        grows_its_sum[(1,)](x, out := x.new_empty(()))
        return out

    result = labkit.compare(launch, lambda x: x.logsumexp(0), torch.tensor([-3.0, 7.0]))
    assert "total =" in result.suspects[0].text and "more than once" not in repr(result), result


def test_each_autotune_configuration_is_compared():
    tuned = triton.autotune([triton.Config({"B": b}) for b in (16, 32)], key=[])(elementwise)

    def launch(x):
        tuned[(len(x),)](x, out := torch.empty_like(x), len(x), "large blocks")
        return out

    result = labkit.compare(launch, torch.clone, torch.randn(5, 5))
    assert not result and [each[:4] for each in result.wrong_configurations] == ["B=32"]


def test_results_may_be_written_in_place_and_the_inputs_are_left_alone():
    def triple(x):
        elementwise[(len(x),)](x, x, len(x), "factor", 16)

    x = torch.randn(5, 5)
    before = x.clone()
    assert labkit.compare(triple, lambda x: x.mul_(3), x) and labkit.compare(
        triple, lambda x: x * 3, x
    )
    result = labkit.compare(triple, lambda x: x.mul_(2), x)
    assert result.name == "x" and torch.equal(x, before)
    assert f"is {before[0, 0]:.6g}" in result.explain()


def test_infinities_and_nans_agree_only_where_both_have_them():
    x = torch.tensor([[torch.inf, torch.nan], [-torch.inf, 1]])
    assert labkit.compare(copying(""), torch.clone, x)
    assert labkit.compare(copying(""), torch.nan_to_num, x).wrong.sum() == 3


def test_errors_shapes_and_bad_arguments():
    result = labkit.compare(copying(""), torch.clone, torch.ones(5, 4))
    assert not result and result.findings[0].kind == "out-of-bounds"
    assert "tl.load" in result.suspects[0].text and "not compared" in repr(result)
    assert "(4, 4), and not (4,)" in repr(labkit.compare(copying(""), torch.diag, torch.ones(4, 4)))
    with pytest.raises(TypeError, match="launcher must be a Python function"):
        labkit.compare(elementwise, torch.clone, torch.ones(4, 4))
    with pytest.raises(ZeroDivisionError):
        labkit.compare(copying(""), lambda x: 1 / 0, torch.ones(4, 4))
    with pytest.raises(ValueError, match="nothing to compare"):
        labkit.compare(lambda x: None, lambda x: None, torch.ones(4))


@triton.jit
def one_by_one(x, w, out, N, B: tl.constexpr):
    total = tl.zeros((B,), tl.float32)
    for i in range(N - 1, -1, -1):
        row = tl.load(x + i * B + tl.arange(0, B)).to(tl.float32)
        total += row * tl.load(w + i).to(tl.float32)
    tl.store(out + tl.arange(0, B), total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("values", ["random", "constant", "cancelling"])
def test_another_order_of_summation_is_right_and_a_term_too_few_is_not(dtype, values):
    def launch(x, w, skipped=0):
        one_by_one[(1,)](x, w, out := x.new_empty(8), len(x) - skipped, 8)
        return out

    x, w = torch.randn(300, 8), torch.randn(300)
    if values == "constant":
        x, w = torch.full_like(x, 0.1), torch.ones_like(w)
    elif values == "cancelling":
        x, w = torch.cat([x[:150] * 100, x[:150] * -100]), w[:150].repeat(2)
    assert labkit.compare(launch, lambda x, w: w @ x, x.to(dtype), w.to(dtype))
    if dtype == torch.float32:
        assert not labkit.compare(lambda x, w: launch(x, w, 1), lambda x, w: w @ x, x, w)


def test_integers_are_followed_by_perturbing_them():
    result = labkit.compare(copying("transposed"), torch.clone, torch.randperm(16).view(4, 4))
    assert "It reads x[1, 0] in place of x[0, 1]." in repr(result)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, how):
        ctx.save_for_backward(a, b)
        ctx.how = how
        return copying("")(a * b)

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return copying("")(gradient * b), copying(ctx.how)(gradient * a), None


@triton.jit
def short_argmax(x_ptr, out_ptr):
    i = tl.arange(0, 32)
    x = tl.load(x_ptr + i, mask=i < 21, other=-1e9)
    tl.store(out_ptr, tl.argmax(x, 0))


@pytest.mark.parametrize("largest", range(21, 30, 2))
def test_an_argmax_that_misses_its_winner_is_followed_to_the_mask(largest):
    def launch(x):
        short_argmax[(1,)](x, out := x.new_empty(1, dtype=torch.int64))
        return out

    x = torch.randn(30, generator=torch.Generator().manual_seed(largest))
    x[largest] = 4
    result = labkit.compare(launch, lambda x: x.argmax(0, keepdim=True), x)
    assert not result and "with their mask off" in repr(result)
    assert any("i < 21" in site.text for site in result.suspects[:2])


def test_gradients_are_compared_and_the_wrong_one_is_named():
    inputs = torch.randn(2, 6, 6)
    assert labkit.compare(lambda a, b: Product.apply(a, b, ""), torch.mul, *inputs, backward=True)
    wrong = lambda a, b: Product.apply(a, b, "transposed")  # noqa: E731
    assert labkit.compare(wrong, torch.mul, *inputs)
    result = labkit.compare(wrong, torch.mul, *inputs, backward=True)
    assert result.name == "b.grad" and "Right: result, a.grad" in repr(result)
    assert (
        "a[1, 0] in place of a[0, 1]" in repr(result) and "c * N + row" in result.suspects[0].text
    )


def test_a_trace_explains_an_element_with_no_reference():
    launch, x = defined(CASES["two-pass sums"].source)["launch"], torch.ones(29, 37)
    with labkit.simulate() as trace:
        launch(x)
    story = trace.explain(20)
    assert "x_ptr[0:8, 20] is 1" in story and "on the last of 4 runs, 29" in story
    x.zero_()
    assert "has changed since" in trace.explain(20)
    with pytest.raises(IndexError):
        trace.explain(37)


def test_the_map_shows_the_wrong_elements_and_keeps_text_as_text():
    page = labkit.compare(
        copying("last"), torch.clone, torch.randn(6, 6), names=["<x>"]
    )._repr_html_()
    assert page.count("h1v1h-1z") == 6 and "&lt;x&gt;" in page and "<x>" not in page


def test_the_manual_shows_a_real_report(request):
    page = (request.config.rootpath / "docs/compare.md").read_text()
    torch.manual_seed(0)
    assert repr(compared("attention", "head // GROUP", "head % GROUP")) in page
