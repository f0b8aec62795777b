"""Other packages' conv1d, each behind labkit's arguments. Conversions happen before the timing."""

import importlib
import os
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from labkit import dropin
from labkit.bench.cases import Call

Tensor = torch.Tensor


def torch_conv1d(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Call:
    """The result stays in the layout that `F.conv1d` gives it: no copy back is charged."""
    length, channels = x.shape[-2:]
    filters = w.expand(channels, -1).unsqueeze(1).contiguous()

    def call() -> Tensor:
        y = F.conv1d(x.mT, filters, bias, padding=w.shape[-1] - 1, groups=channels)[..., :length]
        return (y if bias is None else F.silu(y)).mT

    return call


@contextmanager
def replaced(names: MutableMapping[str, Any], **replacements: Any) -> Iterator[None]:
    """It may be entered in each timed call, for which `unittest.mock` is too slow."""
    before = {name: names[name] for name in replacements}
    names.update(replacements)
    try:
        yield
    finally:
        names.update(before)


def with_fla(gluon: bool, prepare: Callable[..., Call]) -> Callable[..., Call]:
    """fla-core has a second set of kernels, in Gluon, behind an environment variable."""

    def prepared(*inputs: Tensor) -> Call:
        os.environ.setdefault("FLA_GLUON", "0")
        chosen = replaced(os.environ, FLA_GLUON=str(int(gluon)))
        return chosen(chosen(prepare)(*inputs))

    return prepared


def fla(x: Tensor, w: Tensor, bias: Tensor, offsets: Tensor | None = None) -> Call:
    from fla.modules.causal_conv1d import causal_conv1d

    if offsets is None:
        return lambda: causal_conv1d(x, w, bias, activation="silu")[0]
    return lambda: causal_conv1d(x[None], w, bias, activation="silu", cu_seqlens=offsets)[0][0]


def cuda_package() -> ModuleType:
    """The real causal-conv1d. Under its name, labkit must not be timed as its own peer."""
    package = importlib.import_module("causal_conv1d")
    if package.causal_conv1d_fn is dropin.causal_conv1d_fn:
        raise ImportError("labkit.dropin has taken the place of causal-conv1d in this process")
    return package


def cuda(x: Tensor, w: Tensor, bias: Tensor, offsets: Tensor | None = None) -> Call:
    causal_conv1d_fn = cuda_package().causal_conv1d_fn

    if offsets is None:
        return lambda: causal_conv1d_fn(x.mT, w, bias, activation="silu").mT
    sequence = torch.repeat_interleave(offsets.diff()).int()[None]
    return lambda: causal_conv1d_fn(x.T[None], w, bias, sequence, activation="silu")[0].T


def _oldest_first(ring: Tensor, pos: Tensor) -> Tensor:
    """For a peer that shifts its state at each step, in place of keeping a position."""
    rows = (pos[:, None] + torch.arange(ring.shape[1], device=ring.device)) % ring.shape[1]
    return ring.gather(1, rows[:, :, None].expand_as(ring))


def cuda_step(
    circular: bool, x: Tensor, ring: Tensor, pos: Tensor, w: Tensor, bias: Tensor
) -> Call:
    causal_conv1d_update = cuda_package().causal_conv1d_update
    state = (ring.clone() if circular else _oldest_first(ring, pos)).mT
    seen, row = pos if circular else None, x[:, 0]
    return lambda: causal_conv1d_update(row, state, w, bias, "silu", seen)[:, None]


def fla_step(x: Tensor, ring: Tensor, pos: Tensor, w: Tensor, bias: Tensor) -> Call:
    from fla.modules.causal_conv1d import causal_conv1d_update

    cache = F.pad(_oldest_first(ring, pos).mT, (1, 0)).contiguous()
    return lambda: causal_conv1d_update(x, cache, None, w, bias, "silu")[0]


def _shift_and_sum(x: Tensor, state: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    window = torch.cat([state, x], 1)
    state.copy_(window[:, 1:])
    return F.silu((window.float() * w.T).sum(1, keepdim=True) + bias).to(x.dtype)


def compiled_step(x: Tensor, ring: Tensor, pos: Tensor, w: Tensor, bias: Tensor) -> Call:
    torch.compiler.reset()
    step, state = torch.compile(_shift_and_sum, dynamic=False), _oldest_first(ring, pos)
    return lambda: step(x, state, w, bias)
