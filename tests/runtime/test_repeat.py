"""The launch caches. A repeat skips its checks, so most tests first teach it a similar call."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import labkit
from labkit import causal_conv1d, copy_rows, copy_tiles, cumsum, gather_rows, reference, transpose
from labkit._runtime import checks, launch

pytestmark = pytest.mark.usefixtures("launches")


@pytest.fixture
def rows(device):
    return lambda *indices: torch.tensor(indices, device=device)


@pytest.fixture
def table(device):
    return lambda: torch.randn(64, 32, device=device)


@pytest.fixture
def checked(monkeypatch):
    """The names of the tensors that have been checked, which a repeat's are not."""
    names, check = [], checks.tensor
    monkeypatch.setattr(checks, "tensor", lambda *args: (names.append(args[0]), check(*args)))
    return names


def test_every_operation_goes_through_triton_once(call, launches):
    for _ in range(3):
        tensors = [
            t * torch.randint(1, 5, ()) if t.is_floating_point() else t for t in call.fresh()
        ]
        copies = [tensor.clone() for tensor in tensors]
        torch.testing.assert_close((call(*tensors), tensors), (call.expected(*copies), copies))
    each = len(launches) // 3
    assert each and launches == ["triton"] * each + ["direct"] * 2 * each


def test_a_repeat_is_not_checked_again_and_uses_its_own_tensors(device, table, monkeypatch):
    for _ in range(3):
        src, dst, weight = table(), table(), torch.randn(3, device=device)
        targets, sources = torch.randperm(64, device=device).view(2, 32)
        expected = dst.index_copy(0, targets, src[sources])
        version = dst._version
        assert copy_rows(dst, targets, src, sources, check=False) is dst
        assert torch.equal(dst, expected) and dst._version > version
        assert torch.equal(gather_rows(src, sources, check=False), src[sources])
        y = causal_conv1d(src.T, weight=weight)
        assert y.stride() == src.T.stride()
        exact = torch.conv1d(src[:1].double(), weight[None, None].double(), padding=2)
        torch.testing.assert_close(y[:, 0], exact[0, :32].float())
        monkeypatch.setattr(checks, "tensor", None)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x[:4, :5],
        lambda x: x[:8:2, :4],
        lambda x: x[:4, 1:5],
        lambda x: x[:4, :4].view(torch.int32),
    ],
    ids=["shape", "strides", "alignment", "dtype"],
)
def test_a_key_holds(other, table, launches):
    x = table()
    transpose(x[:4, :4]), transpose(x[4:8, 4:8])
    assert torch.equal(transpose(other(x)), other(x).T)
    assert launches == ["triton", "direct", "triton"]


def test_a_key_holds_the_options_and_the_order_of_the_keywords(table, rows):
    src, dst = table(), table()
    for pad in (1, 2):
        assert not gather_rows(src, rows(pad), pad=pad, check=False).any()
    copy_tiles(dst=table(), src=src)
    before = src.clone()
    copy_tiles(src=src, dst=dst)
    assert torch.equal(dst, before) and torch.equal(src, before)


def test_a_plan_goes_back_to_triton_for_tensors_that_it_was_not_compiled_for(table, launches):
    x = table()
    plan = labkit.ops.tiles._plan(x[:4, :4], x[:4, :4], "auto", labkit.ops.tiles.Config())
    for dst in (table()[:4, :4], table()[:4, :4], table()[:4, 1:5]):
        plan(dst, x[:4, :4])
        assert torch.equal(dst, x[:4, :4])
    assert launches == ["triton", "direct", "triton"]


def test_overlap_is_still_noticed(device):
    n = 4096 if device.type == "cuda" else 64
    targets, sources = torch.arange(n - 1, device=device), torch.arange(1, n, device=device)
    x = torch.randn(n, 4096, device=device)
    copy_rows(x.clone(), targets, x, sources, check=False)
    expected = reference.copy_rows(x.clone(), sources, x, targets)
    assert torch.equal(copy_rows(x, sources, x, targets, check=False), expected)


def test_an_overlapping_first_call_does_not_slow_later_ones(table, checked):
    x = table()
    copy_tiles(x[1:], x[:-1]), copy_tiles(table()[1:], x[:-1])
    checked.clear()
    copy_tiles(table()[1:], x[:-1])
    assert not checked


def test_a_tensor_passed_twice_is_not_mistaken_for_two(table, rows):
    src, same = table(), rows(1, 2, 3, 4, 5)
    copy_rows(table(), same, src, same, check=False)
    dst = copy_rows(table(), same + 9, src, same, check=False)
    assert torch.equal(dst[10:15], src[1:6])


def test_calls_with_one_index_for_both_sides_repeat_and_so_do_others_after_them(
    table, rows, checked
):
    for same, learns in [(True, True), (True, False), (False, True), (False, False), (True, False)]:
        dst, src, sources = table(), table(), rows(*torch.randperm(64)[:5].tolist())
        targets = sources if same else 63 - sources
        expected = dst.index_copy(0, targets, src[sources])
        checked.clear()
        assert torch.equal(copy_rows(dst, targets, src, sources, check=False), expected)
        assert bool(checked) == learns


def test_a_call_with_a_descriptor_is_never_repeated(table, checked):
    for _ in range(2):
        assert torch.equal(transpose(x := table(), addressing="descriptor"), x.T)
    assert checked == ["x", "x"]


def test_a_repeat_gets_fresh_scratch(device, checked):
    for value in (1, 2, 3):
        long_row = torch.full((8193,), value, device=device)
        assert torch.equal(cumsum(long_row), long_row.cumsum(0))
    assert checked == ["x"]


@pytest.mark.gpu
@pytest.mark.parametrize("length", [2**14, 2**23], ids=["bitmap", "hash"])
def test_a_repeated_copy_of_many_rows_still_finds_a_destination_given_twice(length, checked):
    dst, src = torch.zeros(length, 2, device="cuda"), torch.randn(5000, 2, device="cuda")
    targets, sources = (torch.randperm(len(t), device="cuda")[:5000] for t in (dst, src))
    for _ in range(3):  # stale scratch would take these for repeats, and go through the checks
        checked.clear()
        assert torch.equal(copy_rows(dst, targets, src, sources)[targets], src[sources])
    assert not checked
    targets[-1], before = targets[0], dst.clone()
    with pytest.raises(ValueError, match="only once"):
        copy_rows(dst, targets, src + 1, sources)
    assert torch.equal(dst, before)


def test_what_was_refused_is_still_refused(device, rows):
    src = torch.randn(4, 4, device=device, dtype=torch.cfloat)
    for _ in range(2):
        gather_rows(src, rows(1), pad=1, check=False)
        gather_rows(src, rows(1))
    with pytest.raises(IndexError):
        gather_rows(src, rows(4))
    with pytest.raises(TypeError):
        gather_rows(src, rows(1), pad=True, check=False)
    with pytest.raises(ValueError, match="resolve_conj"):
        gather_rows(src.conj(), rows(1), pad=1, check=False)
    with pytest.raises(ValueError, match="dense"):
        gather_rows(src.to_sparse(), rows(1), pad=1, check=False)
    assert gather_rows(src.requires_grad_(), rows(1), pad=1, check=False).requires_grad


def test_a_tensor_without_its_memory_is_not_repeated(device, table):
    cumsum(table()[1:]), cumsum(table()[1:])
    zeros = torch._efficientzerotensor((64, 32), device=device)
    assert not cumsum(zeros[1:]).any()
    for size in (0, 8188):
        x = table()[1:]
        x.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match="storage freed or resized"):
            cumsum(x)


def test_nothing_is_repeated_under_a_mode_or_in_a_simulation(device, table, checked):
    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            heard.append(str(function))
            return function(*args, **kwargs or {})

    heard, x = [], table()
    transpose(x), transpose(x)
    with Listener():
        transpose(x)
    assert heard == ["labkit.transpose.default"]
    checked.clear()
    refused = pytest.raises(ValueError, match="simulator runs CPU tensors")
    with refused if device.type == "cuda" else nullcontext(), labkit.simulate():
        transpose(x)
    assert checked == ["x"]


def test_nothing_is_repeated_from_another_current_device(table, checked, monkeypatch):
    transpose(x := table())
    monkeypatch.setattr(launch, "current_device", lambda: 7)
    assert torch.equal(transpose(x), x.T) and checked == ["x", "x"]


def test_the_caches_are_bounded(table, launches, monkeypatch):
    monkeypatch.setattr(launch, "REMEMBERED", 2)
    for height in (2, 3, 4, 2):
        transpose(table()[:height])
    assert launches == ["triton"] * 4
