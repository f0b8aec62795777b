import contextlib
import random

import pytest
import torch

import labkit
from labkit import gather_rows, reference
from labkit._runtime.launch import launch_all
from labkit.ops.rows import backward, radix, sorting
from tests.caches import forget


def test_the_gradient_of_a_sum_has_stride_zero(device):
    src = torch.randn(3, 4, device=device, requires_grad=True)
    gather_rows(src, [0, 2, 2]).sum().backward()
    assert src.grad.tolist() == [[1] * 4, [0] * 4, [2] * 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.sweep
@pytest.mark.broad
def test_repeated_rows_are_summed_in_float32(device, dtype):
    src = torch.zeros(2, 3, dtype=dtype, device=device, requires_grad=True)
    gather_rows(src, [1] * 4096).sum().backward()
    assert src.grad.tolist() == [[0] * 3, [4096] * 3]


@pytest.mark.parametrize("seed", range(10))
def test_runs_of_any_length_with_padding_and_bad_indices(device, seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 3 == 0:  # for long chunks, as in a larger gradient
        monkeypatch.setattr("labkit.ops.rows.backward._ENOUGH_PROGRAMS", 0)
    row = rng.choice([(), (5,), (3, 4), (300,)])
    rows = torch.tensor([int(12 * rng.random() ** 3) - 1 for _ in range(2 * rng.randint(1, 90))])
    rows = rows.view(2, -1).to(device, rng.choice([torch.int32, torch.int64]))
    src = torch.randn(9, *row, device=device, requires_grad=True)
    # Whole numbers, so that every order of summing gives the same bits.
    grad = torch.randint(-9, 9, (*rows.shape, *row)[::-1], device=device).float()
    grad = grad.permute(*range(grad.ndim)[::-1]) if seed % 2 else grad.view(*rows.shape, *row)
    ours, theirs = (
        torch.autograd.grad(gather(src, rows, pad=3, check=False), src, grad)[0]
        for gather in (gather_rows, reference.gather_rows)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, "float"), (47, "half"), (135, "float"), (400, "half")]
)
@pytest.mark.parametrize("spread", ["uneven", "one row", "no repeats"])
@pytest.mark.sweep
def test_runs_that_cross_chunks_and_programs(device, width, dtype, spread):
    count = 3000 if width == 1 else 256
    rows = {
        "uneven": (50 * torch.rand(count) ** 4).long(),
        "one row": torch.full((count,), 7),
        "no repeats": torch.randperm(count),
    }[spread].to(device)
    grad = torch.randint(-3, 4, (count, width), device=device).to(getattr(torch, dtype))
    with labkit.simulate() if device.type == "cpu" else contextlib.nullcontext():
        ours = backward.sum_rows(grad, rows, None, count)
    assert torch.equal(ours, torch.zeros_like(grad).index_add_(0, rows, grad))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_many_lists_in_a_row_with_skipped_rows(monkeypatch, seed):
    """With two chunks to a program, 300 rows take as many lists as millions would."""
    monkeypatch.setattr(backward, "_choose", lambda *_: (16, 1, 1, 8))
    forget()
    rng = random.Random(seed)
    count, length, skipped = rng.choice([256, 300]), rng.choice([1, 3, 40]), rng.random() ** 2
    rows = torch.tensor(
        [-1 if rng.random() < skipped else rng.randrange(length) for _ in range(count)]
    )
    grad = torch.randint(-9, 10, (count, 3)).float().masked_fill(rows[:, None] < 0, torch.nan)
    with labkit.simulate() as trace:
        ours = backward.sum_rows(grad, rows, -1, length)
    forget()
    assert (len(trace.launches), trace.findings) == (4, [])
    assert torch.equal(ours, torch.zeros(length, 3).index_add_(0, rows[rows >= 0], grad[rows >= 0]))


@pytest.mark.parametrize(
    "arrangement", ["shuffled", "sorted", "sorted but the last", "sorted halves"]
)
@pytest.mark.parametrize(
    ("count", "length", "dtype"),
    [(4700, 70_000, torch.int64), (600, 1, torch.int32), (513, 2**30, torch.int64)],
)
@pytest.mark.sweep
def test_the_radix_sort_keeps_equal_indices_in_order(
    device, monkeypatch, count, length, dtype, arrangement
):
    monkeypatch.setattr(sorting, "_MOST_RANKED", 0)
    if count > 4096:  # two programs, which then have two tiles each
        monkeypatch.setattr(radix, "processors", lambda _: 1)
    rows = (length * torch.rand(2 * count, dtype=torch.float64) ** 4).to(device, dtype)[::2]
    rows[::7], rows[5], rows[6] = -3, length, length - 1
    keys = rows.masked_fill((rows < 0) | (rows >= length) | (rows == 2), -1)
    if arrangement != "shuffled":
        order = keys.argsort().roll(256 if arrangement == "sorted halves" else 0)
        order = order.roll(-1) if arrangement == "sorted but the last" else order
        rows, keys = rows[order], keys[order]
    table = torch.ones(70_003, dtype=torch.float16, device=device)
    launches, *found = sorting.sorted_keys(rows, length, 2, clear=table[:-2])
    launch_all(launches)
    assert [each.tolist() for each in found] == [each.tolist() for each in keys.sort(stable=True)]
    assert table.nonzero().flatten().tolist() == [70_001, 70_002]


def test_what_is_too_large_for_the_radix_sort(device, monkeypatch):
    monkeypatch.setattr(sorting, "_MOST_RANKED", 0)
    monkeypatch.setattr(radix, "LIMIT", 4)
    rows, grad = torch.tensor([3, 9, 0, 3, 1], device=device), torch.arange(1.0, 6, device=device)
    assert backward.sum_rows(grad, rows, 1, 5).tolist() == [3, 0, 0, 5, 0]


@pytest.mark.parametrize("width", [3, 17])
@pytest.mark.sweep
def test_a_gradient_that_is_not_finite_stays_in_its_row(device, monkeypatch, width):
    monkeypatch.setattr(sorting, "_MOST_RANKED", 0)
    src = torch.zeros(5, width, device=device, requires_grad=True)
    rows, grad = torch.arange(150, device=device) % 5, torch.ones(150, width, device=device)
    grad[0], grad[2], grad[149] = torch.nan, torch.inf, -torch.inf
    gather_rows(src, rows, pad=0).backward(grad)
    assert src.grad.T.tolist() == [[0, 30, torch.inf, 30, -torch.inf]] * width


@pytest.mark.gpu
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("count", [4096, 4097, 300_001, 2**22 + 1])
@pytest.mark.parametrize(("length", "width"), [(3, 33), (50_257, 5), (2**17, 16), (2**19, 1)])
def test_each_way_of_sorting_at_its_real_size(count, length, width, is_sorted):
    src = torch.zeros(length, width, device="cuda", requires_grad=True)
    rows = (length * torch.rand(count, device="cuda") ** 4).long()
    rows = rows.sort().values if is_sorted else rows
    grad = torch.randint(-9, 9, (count, width), device="cuda").float()
    gather_rows(src, rows).backward(grad)
    assert torch.equal(src.grad, torch.zeros_like(src).index_add_(0, rows, grad))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.sweep
def test_gradcheck_to_second_order(device, dtype):
    src = torch.randn(3, 2, dtype=dtype, device=device, requires_grad=True)

    def gather(src):
        return gather_rows(src, [2, -1, 0, 2], pad=-1)

    assert torch.autograd.gradcheck(gather, src)
    assert torch.autograd.gradgradcheck(gather, src, fast_mode=True)


def test_no_rows(device):
    src = torch.ones(2, 3, device=device, requires_grad=True)
    gather_rows(src, []).sum().backward()
    assert src.grad.tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_compiles(arch, dtype):
    src = torch.ones(4, 512, dtype=dtype, requires_grad=True)
    with labkit.simulate() as trace:
        gather_rows(src, [1, 1]).backward(torch.ones(2, 512, dtype=dtype))
    compiled = trace.launches[-1].compile(arch)
    assert compiled.spills == 0
    assert compiled.load_width == 16


@pytest.mark.gpu
def test_an_embedding_gives_the_same_bits_each_time_with_no_float32_table(gpu_memory):
    src = torch.randn(5000, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tokens = (5000 * torch.rand(8, 2048, device="cuda") ** 6).long()
    out = gather_rows(src, tokens)
    grad = torch.randn_like(out)
    gpu_memory.start()
    (first,) = torch.autograd.grad(out, src, grad, retain_graph=True)
    assert gpu_memory.peak() < 1.2 * src.nbytes
    assert torch.equal(first, torch.autograd.grad(out, src, grad)[0])
    exact = (
        torch.zeros_like(src).double().index_add_(0, tokens.flatten(), grad.flatten(0, 1).double())
    )
    torch.testing.assert_close(first.double(), exact, rtol=2**-8, atol=1e-3)


@pytest.mark.gpu
def test_a_graph_replays_the_sort_on_new_indices():
    rows, grad = torch.arange(9000, device="cuda") // 3, torch.ones(9000, 8, device="cuda")
    backward.sum_rows(grad, rows, None, 3000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        table = backward.sum_rows(grad, rows, None, 3000)
    for new in (torch.randint_like(rows, 3000), torch.arange(9000, device="cuda") // 9):
        rows.copy_(new)
        graph.replay()
        assert torch.equal(table[:, 7].long(), rows.bincount(minlength=3000))


def test_the_threads_of_an_odd_row_each_load_its_key_once():
    """If the warps were spread along the row, each thread would have several chunks."""
    with labkit.simulate() as trace:
        backward.sum_rows(torch.ones(2, 91).half(), torch.tensor([1, 1]), None, 4)
    plan = backward._plan(torch.ones(2, 91).half(), torch.ones(2).int(), True).arguments
    in_loop = trace.launches[-1].compile("sm_90").opcodes(loop=True)
    assert in_loop["LDG"] <= 8 * (plan["PIECES"] + 2) + 2
    assert in_loop["BAR"] == 0


@pytest.mark.broad
def test_the_radix_sort_compiles(arch):
    with labkit.simulate() as trace:
        backward.sum_rows(torch.ones(4097), torch.arange(4097) % 500, None, 500)
    assert trace.findings == []
    compiled = [launch.compile(arch) for launch in trace.launches]
    assert [each.spills for each in compiled] == [0] * 4
    assert max(each.shared for each in compiled) <= 48 * 1024  # more needs the driver's leave
