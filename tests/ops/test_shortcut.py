"""A repeated call skips its checks, so each test first teaches it a call that looks the same."""

import pytest
import torch

import labkit
from labkit import _checks, causal_conv1d, copy_rows, gather_rows, reference

pytestmark = pytest.mark.gpu


def rows(*indices):
    return torch.tensor(indices, device="cuda")


def table():
    return torch.randn(64, 32, device="cuda")


def test_a_repeat_is_not_checked_again_and_uses_its_own_tensors(monkeypatch):
    for _ in range(3):
        src, dst, weight = table(), table(), torch.randn(3, device="cuda")
        targets, sources = torch.randperm(64, device="cuda").view(2, 32)
        expected = dst.index_copy(0, targets, src[sources])
        version = dst._version
        assert copy_rows(dst, targets, src, sources, check=False) is dst
        assert torch.equal(dst, expected) and dst._version > version
        assert torch.equal(gather_rows(src, sources, check=False), src[sources])
        y = causal_conv1d(src.T, weight=weight)
        assert y.stride() == src.T.stride()
        exact = torch.conv1d(src[:1].double(), weight[None, None].double(), padding=2)
        torch.testing.assert_close(y[:, 0], exact[0, :32].float())
        monkeypatch.setattr(_checks, "tensor", None)


def test_overlap_is_still_noticed():
    targets, sources = torch.arange(4095, device="cuda"), torch.arange(1, 4096, device="cuda")
    x = torch.randn(4096, 4096, device="cuda")
    copy_rows(x.clone(), targets, x, sources, check=False)
    expected = reference.copy_rows(x.clone(), sources, x, targets)
    assert torch.equal(copy_rows(x, sources, x, targets, check=False), expected)


def test_a_tensor_passed_twice_is_not_mistaken_for_two():
    src, same = table(), rows(1, 2, 3, 4, 5)
    copy_rows(table(), same, src, same, check=False)
    dst = copy_rows(table(), same + 9, src, same, check=False)
    assert torch.equal(dst[10:15], src[1:6])


def test_what_was_refused_is_still_refused():
    src = torch.randn(4, 4, device="cuda", dtype=torch.cfloat)
    for _ in range(2):
        gather_rows(src, rows(1), pad=1, check=False)
        gather_rows(src, rows(1))
    with pytest.raises(IndexError):
        gather_rows(src, rows(4))
    with pytest.raises(TypeError):
        gather_rows(src, rows(1), pad=True, check=False)
    with pytest.raises(ValueError, match="resolve_conj"):
        gather_rows(src.conj(), rows(1), pad=1, check=False)
    with pytest.raises(ValueError, match="simulator runs CPU tensors"), labkit.simulate():
        gather_rows(src, rows(1), pad=1, check=False)
    assert gather_rows(src.requires_grad_(), rows(1), pad=1, check=False).requires_grad
