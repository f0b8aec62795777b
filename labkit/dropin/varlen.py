"""The states that packed sequences leave for decoding."""

import torch
from torch import Tensor

from labkit._runtime import checks
from labkit._runtime.dispatch import operator
from labkit.ops.conv1d.state import write_state


def _empty_states(x: Tensor, cu_seqlens: Tensor, length: int) -> Tensor:
    return x.new_empty(cu_seqlens.shape[0] - 1, length, x.shape[1])


@operator("causal_conv1d_varlen_states", fake=_empty_states, tables=["x"], part_of="causal_conv1d")
def _last_inputs(x: Tensor, cu_seqlens: Tensor, length: int) -> Tensor:
    rising = (cu_seqlens[0] >= 0) & (cu_seqlens.diff() >= 0).all() & (cu_seqlens[-1] <= len(x))
    problem = "cu_seqlens must never fall, and must lie between 0 and len(x)"
    if cu_seqlens.is_cuda:
        torch._assert_async(rising, f"labkit: {problem}")
    elif not rising:
        raise ValueError(problem)
    states = _empty_states(x, cu_seqlens, length)
    write_state(states, x, None, cu_seqlens)
    return states


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` inputs of each sequence, behind zeros if it is shorter. No backward.

    Args:
        x: `(T, N)`: the packed sequences.
        cu_seqlens: `(S + 1,)`: where each starts, and where the last one ends.

    Returns:
        `(S, N, state_len)`, with channels contiguous.
    """
    checks.floats("x", x)
    checks.tensor("cu_seqlens", cu_seqlens)
    checks.indices("cu_seqlens", cu_seqlens)
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (T, N)")
    if cu_seqlens.ndim != 1 or not cu_seqlens.shape[0]:
        raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; it must be (S + 1,)")
    if state_len < 0:
        raise ValueError(f"state_len={state_len} must be at least 0")
    return _last_inputs(x.detach(), cu_seqlens, state_len).mT
