"""Each operation in plain PyTorch, with the same signature: the definition, for any size.

`config` is accepted and ignored, so either function can replace the other.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F

from labkit._runtime import checks
from labkit.ops import bincount as bincount_op
from labkit.ops import conv1d, diagonals, tiles
from labkit.ops import cumsum as cumsum_op
from labkit.ops import rows as rows_op
from labkit.ops.conv1d import packing, step
from labkit.ops.conv1d.parts import state_dtype


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    state: torch.Tensor | None = None,
    cu_seqlens: checks.Indices | None = None,
    return_state: bool = False,
    check: bool = True,
    config: checks.Config | None = None,
) -> Any:
    """`labkit.causal_conv1d` in plain PyTorch: a sum of shifted copies of `x`."""
    offsets = conv1d.check_arguments(x, weight, bias, activation, state, cu_seqlens)
    wide, width = checks.sum_dtype(x), weight.shape[-1]
    kept = state_dtype(x, state)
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
        packing.check_offsets(offsets, len(x))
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
    pos: checks.Indices,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    slots: checks.Indices | None = None,
    check: bool = True,
    config: checks.Config | None = None,
) -> torch.Tensor:
    """`labkit.causal_conv1d_step` in plain PyTorch."""
    pos, slots = step.check_arguments(x, ring, pos, weight, bias, activation, slots)
    slots = torch.arange(len(x)) if slots is None else slots
    if check:
        step.check_positions(pos, slots)
        step.check_slots(slots, len(ring))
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
    rows: checks.Indices,
    *,
    pad: int | None = None,
    check: bool = True,
    config: checks.Config | None = None,
) -> torch.Tensor:
    """`labkit.gather_rows` in plain PyTorch."""
    rows, pad = rows_op.check_gather(src, rows).to(src.device), checks.padding(pad)
    if check:
        rows_op.check_rows(None, 0, rows, len(src), pad)
    taken = _usable(rows, len(src), pad)
    wide = src
    if src.requires_grad and src.dtype in (*checks.FLOATS, torch.complex64):
        # Through float64, so that autograd sums the gradients of repeated rows in it.
        wide = src.to(torch.promote_types(src.dtype, torch.float64))
    out = wide.new_zeros((*rows.shape, *src.shape[1:]))
    out[taken] = wide[rows[taken]]
    return out.to(src.dtype)


def copy_rows(
    dst: torch.Tensor,
    dst_rows: checks.Indices,
    src: torch.Tensor,
    src_rows: checks.Indices,
    *,
    pad: int | None = None,
    check: bool = True,
    config: checks.Config | None = None,
) -> torch.Tensor:
    """`labkit.copy_rows` in plain PyTorch."""
    targets, sources = (i.to(src.device) for i in rows_op.check_copy(dst, dst_rows, src, src_rows))
    pad = checks.padding(pad)
    if check:
        rows_op.check_rows(targets, len(dst), sources, len(src), pad)
    copied = _usable(targets, len(dst), pad) & _usable(sources, len(src), pad)
    dst[targets[copied]] = src[sources[copied]]
    return dst


def copy_tiles(
    dst: torch.Tensor,
    src: torch.Tensor,
    *,
    addressing: str = "auto",
    config: checks.Config | None = None,
) -> torch.Tensor:
    """`labkit.copy_tiles` in plain PyTorch. It takes any layout, whatever the addressing."""
    tiles.check_copy(dst, src, addressing)
    return dst.copy_(src.clone())


def transpose(
    x: torch.Tensor, *, addressing: str = "auto", config: checks.Config | None = None
) -> torch.Tensor:
    """`labkit.transpose` in plain PyTorch."""
    tiles.check_matrix("x", x, addressing)
    return x.T.clone(memory_format=torch.contiguous_format)


def bincount(
    index: checks.Indices,
    weights: torch.Tensor | None = None,
    *,
    bins: int,
    method: str = "auto",
    deterministic: bool = False,
    pad: int | None = None,
    check: bool = True,
    config: checks.Config | None = None,
) -> torch.Tensor:
    """`labkit.bincount` in plain PyTorch. It sums in float64, and rounds once."""
    (index, bins), pad = (
        bincount_op.check_arguments(index, weights, bins, method),
        checks.padding(pad),
    )
    if check:
        bincount_op.check_index(index, bins, pad)
    values = torch.ones_like(index, dtype=torch.int64) if weights is None else weights.double()
    index = index.to(values.device)
    counted = _usable(index, bins, pad)
    sums = values.new_zeros(bins).index_put_((index[counted],), values[counted], accumulate=True)
    return sums.to(checks.sum_dtype(weights))


def diagonal_sums(
    grad: torch.Tensor, *, deterministic: bool = False, config: checks.Config | None = None
) -> torch.Tensor:
    """`labkit.diagonal_sums` in plain PyTorch. It sums in float64, and rounds once."""
    diagonals.check_arguments(grad)
    rows, columns = grad.shape[-2:]
    summed = grad.double() if grad.ndim == 2 else grad.sum(0, dtype=torch.float64)
    m, n = (torch.arange(size, device=grad.device) for size in (rows, columns))
    index = (n - m[:, None] + rows - 1).flatten()
    sums = summed.new_zeros(diagonals.result_shape(grad)).index_add_(-1, index, summed.flatten(-2))
    return sums.to(checks.sum_dtype(grad))


def cumsum(x: torch.Tensor, *, config: checks.Config | None = None) -> torch.Tensor:
    """`labkit.cumsum` in plain PyTorch. It sums floats in float64, and rounds once."""
    x = cumsum_op.check_arguments(x)
    if x.is_floating_point() or x.is_complex():
        return x.cumsum(-1, dtype=torch.promote_types(x.dtype, torch.float64)).to(x.dtype)
    return x.cumsum(-1)


def _usable(rows: torch.Tensor, length: int, pad: int | None) -> torch.Tensor:
    rows = rows.long()
    return (rows >= 0) & (rows < length) & (rows != (-1 if pad is None else pad))
