"""The states of packed sequences, and the same in plain PyTorch."""

from torch import Tensor

from labkit.dropin.varlen import causal_conv1d_varlen_states

__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """`causal_conv1d_varlen_states` in plain PyTorch."""
    offsets = cu_seqlens.tolist()
    states = x.new_zeros(len(offsets) - 1, state_len, x.shape[1])
    for sequence, end in enumerate(offsets[1:]):
        count = min(end - offsets[sequence], state_len)
        states[sequence, state_len - count :] = x[end - count : end]
    return states.mT
