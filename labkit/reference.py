"""Each operation in plain PyTorch, with the same signature: the definition, for any size.

`config` is accepted and ignored, so one can stand in for the other.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F

from labkit import _checks


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    state: torch.Tensor | None = None,
    cu_seqlens: _checks.Indices | None = None,
    return_state: bool = False,
    check: bool = True,
    config: _checks.Config | None = None,
) -> Any:
    """The twin of `labkit.causal_conv1d`: a sum of shifted copies of `x`."""
    offsets = _checks.conv1d(x, weight, bias, activation, state, cu_seqlens)
    wide, width = _checks.sum_dtype(x), weight.shape[-1]
    kept = _checks.state_dtype(x, state)
    inputs, taps = x.to(torch.promote_types(wide, kept)), weight.to(wide)

    def convolve(inputs: torch.Tensor, before: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        steps = inputs.shape[-2]
        if before is None:
            padded = F.pad(inputs, (0, 0, width - 1, 0))
        else:
            padded = torch.cat([before.to(inputs.dtype), inputs], -2)
        y = padded[..., :steps, :].to(wide) * taps[..., 0]
        for j in range(1, width):
            y = y + padded[..., j : j + steps, :].to(wide) * taps[..., j]
        return y, padded[..., steps:, :]

    if offsets is None:
        y, last = convolve(inputs, state)
    else:
        _checks.sequence_values(offsets, len(x))
        ends = enumerate(itertools.pairwise(offsets.tolist()))
        each = [convolve(inputs[a:b], None if state is None else state[s]) for s, (a, b) in ends]
        y = torch.cat([inputs[:0].to(wide), *(part for part, _ in each)])
        last = torch.cat([inputs.new_empty(0, width - 1, x.shape[1]), *(s[None] for _, s in each)])
    if bias is not None:
        y = y + bias.to(wide)
    y = (F.silu(y) if activation == "silu" else y).to(x.dtype)
    return (y, last.to(kept, copy=True)) if return_state else y


def causal_conv1d_step(
    x: torch.Tensor,
    ring: torch.Tensor,
    pos: _checks.Indices,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    slots: _checks.Indices | None = None,
    check: bool = True,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """The twin of `labkit.causal_conv1d_step`."""
    pos, slots = _checks.conv1d_step(x, ring, pos, weight, bias, activation, slots)
    slots = torch.arange(len(x)) if slots is None else slots
    if check:
        _checks.position_values(pos, slots)
        _checks.slot_values(slots, len(ring))
    pos, slots = pos.to(x.device), slots.to(x.device)
    active, length, steps = _usable(slots, len(ring), None) & (pos >= 0), ring.shape[1], x.shape[1]
    pos, slots = pos[active, None].long(), slots[active, None]
    before = pos + torch.arange(1 - weight.shape[-1], 0, device=x.device)
    state = torch.where(before[..., None] >= 0, ring[slots, before % max(length, 1)], 0)
    y = x.new_zeros(x.shape)
    y[active] = causal_conv1d(x[active], weight, bias, activation=activation, state=state)
    last = torch.arange(max(steps - length, 0), steps, device=x.device)
    ring[slots, (pos + last) % max(length, 1)] = x[active][:, last].to(ring.dtype)
    return y


def gather_rows(
    src: torch.Tensor,
    rows: _checks.Indices,
    *,
    pad: int | None = None,
    check: bool = True,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """The twin of `labkit.gather_rows`."""
    rows, pad = _checks.gather_rows(src, rows).to(src.device), _checks.padding(pad)
    if check:
        _checks.row_values(None, 0, rows, len(src), pad)
    taken = _usable(rows, len(src), pad)
    # Through float32, so that autograd sums the gradients of repeated rows in it.
    wide = src.float() if src.requires_grad and src.dtype in (torch.half, torch.bfloat16) else src
    out = wide.new_zeros((*rows.shape, *src.shape[1:]))
    out[taken] = wide[rows[taken]]
    return out.to(src.dtype)


def copy_rows(
    dst: torch.Tensor,
    dst_rows: _checks.Indices,
    src: torch.Tensor,
    src_rows: _checks.Indices,
    *,
    pad: int | None = None,
    check: bool = True,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """The twin of `labkit.copy_rows`."""
    targets, sources = (i.to(src.device) for i in _checks.copy_rows(dst, dst_rows, src, src_rows))
    pad = _checks.padding(pad)
    if check:
        _checks.row_values(targets, len(dst), sources, len(src), pad)
    copied = _usable(targets, len(dst), pad) & _usable(sources, len(src), pad)
    dst[targets[copied]] = src[sources[copied]]
    return dst


def copy_tiles(
    dst: torch.Tensor,
    src: torch.Tensor,
    *,
    addressing: str = "auto",
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """The twin of `labkit.copy_tiles`. It takes any layout, whatever the addressing."""
    _checks.copy_tiles(dst, src, addressing)
    return dst.copy_(src.clone())


def transpose(
    x: torch.Tensor, *, addressing: str = "auto", config: _checks.Config | None = None
) -> torch.Tensor:
    """The twin of `labkit.transpose`."""
    _checks.matrix("x", x, addressing)
    return x.T.clone(memory_format=torch.contiguous_format)


def bincount(
    index: _checks.Indices,
    weights: torch.Tensor | None = None,
    *,
    bins: int,
    method: str = "auto",
    deterministic: bool = False,
    pad: int | None = None,
    check: bool = True,
    config: _checks.Config | None = None,
) -> torch.Tensor:
    """The twin of `labkit.bincount`. It sums in float64, and rounds once."""
    (index, bins), pad = _checks.bincount(index, weights, bins, method), _checks.padding(pad)
    if check:
        _checks.bin_values(index, bins, pad)
    values = torch.ones_like(index, dtype=torch.int64) if weights is None else weights.double()
    index = index.to(values.device)
    counted = _usable(index, bins, pad)
    sums = values.new_zeros(bins).index_put_((index[counted],), values[counted], accumulate=True)
    return sums.to(_checks.sum_dtype(weights))


def diagonal_sums(
    grad: torch.Tensor, *, deterministic: bool = False, config: _checks.Config | None = None
) -> torch.Tensor:
    """The twin of `labkit.diagonal_sums`. It sums in float64, and rounds once."""
    _checks.diagonal_sums(grad)
    rows, columns = grad.shape[-2:]
    summed = grad.double() if grad.ndim == 2 else grad.sum(0, dtype=torch.float64)
    m, n = (torch.arange(size, device=grad.device) for size in (rows, columns))
    index = (n - m[:, None] + rows - 1).flatten()
    sums = summed.new_zeros(_checks.diagonals_shape(grad)).index_add_(-1, index, summed.flatten(-2))
    return sums.to(_checks.sum_dtype(grad))


def cumsum(x: torch.Tensor, *, config: _checks.Config | None = None) -> torch.Tensor:
    """The twin of `labkit.cumsum`. It sums floats in float64, and rounds once."""
    _checks.cumsum(x)
    if x.is_floating_point() or x.is_complex():
        return x.cumsum(-1, dtype=torch.promote_types(x.dtype, torch.float64)).to(x.dtype)
    return x.cumsum(-1)


def _usable(rows: torch.Tensor, length: int, pad: int | None) -> torch.Tensor:
    rows = rows.long()
    return (rows >= 0) & (rows < length) & (rows != (-1 if pad is None else pad))
