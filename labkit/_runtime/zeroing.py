"""Filling a tensor with zeros from extra programs of a launch that has other work.

That spares a launch. And if the other work leaves memory idle, the zeros cost no time at all.
"""

import torch
import triton
import triton.language as tl

from labkit._runtime.launch import cdiv

_PIECE = tl.constexpr(8192)  # words that one program writes


def words(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor as 16-bit words, so that one compiled kernel serves every dtype."""
    return tensor.view(-1).view(torch.int16)


def pieces(count: int) -> int:
    """How many programs it takes to fill so many words."""
    return cdiv(count, _PIECE.value)


@triton.jit
def fill(words_ptr: tl.tensor, count: tl.tensor, piece: tl.tensor) -> None:
    whole = count // 8 * 8  # a mask that ends on a multiple of 16 bytes keeps the stores wide
    i = piece.to(tl.int64) * _PIECE + tl.arange(0, _PIECE)
    tl.store(words_ptr + i, 0, i < whole)
    rest = whole + tl.arange(0, 8)
    tl.store(words_ptr + rest, 0, (rest < count) & (piece == 0))
