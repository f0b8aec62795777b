"""How far rounding alone can take a right result from its reference."""

import math
import re

import numpy as np
import torch
from torch import Tensor

from labkit.sim.comparing.calls import Call, Outcome
from labkit.sim.comparison import absolute_errors
from labkit.sim.memory import Mask

_TF32 = 2.0**-10
_NUDGE = 1e-4  # the relative change of the inputs, by which a result's sensitivity is measured
_ROUNDINGS = 4  # how many times the spacing of its type a value may be off, in a short calculation


def outside(actual: Tensor, ours: Outcome, reference: Call, theirs: Outcome, key: str) -> Mask:
    """The elements that are wrong. `key` names the expected result among the reference's."""
    expected, widens = theirs.results[key], not theirs.trace.launches  # a kernel has its own types
    if not any(each.is_floating_point() or each.is_complex() for each in (actual, expected)):
        return np.asarray(absolute_errors(actual, expected).numpy() > 0)
    spacing, drift = _spacing(actual, expected, ours), _drift(actual, ours)
    actual, expected = _wide(actual), _wide(expected)
    errors = absolute_errors(actual, expected)
    if (errors <= spacing * _size(expected)).all():
        return np.zeros(errors.shape, bool)
    # Terms that cancel leave an error far above the result's own rounding. How much the result
    # moves with its inputs tells how large those terms are.
    exact, *nudged = (_again(reference, key, seed, widens, expected) for seed in (None, 0, 1, 2))
    terms = torch.stack([_size(each - exact) for each in nudged]).amax(0) / _NUDGE
    scale = _size(exact) + terms
    if scale.any():  # an element may be insensitive by chance, so none gets far less than most
        scale = scale.clamp_min(scale[scale > 0].median() / 4)
    errors = torch.minimum(errors, absolute_errors(actual, exact))
    return np.asarray((errors.isinf() | (errors > (_ROUNDINGS * spacing + drift) * scale)).numpy())


def _spacing(actual: Tensor, expected: Tensor, ours: Outcome) -> float:
    """The relative spacing of the coarsest type that the calculation may round to."""
    inputs = [each for each in ours.inputs.values() if each.element_size() > 1]
    floats = [t for t in (actual, expected, *inputs) if t.is_floating_point() or t.is_complex()]
    spacings = [torch.finfo(each.dtype).eps for each in floats]
    for launch in {each.kernel: each for each in ours.trace.launches}.values():
        code = launch.compile(launch.arch).kernel.asm.get("ttir", "")
        if re.search(r"inputPrecision = tf32 : tensor<\w+xf32>", code):
            spacings.append(_TF32)
    return min(max(spacings), 1 / _ROUNDINGS / 4)


def _drift(actual: Tensor, ours: Outcome) -> float:
    """The relative error of the longest sum that the inputs allow, added one by one."""
    inputs = [each for each in ours.inputs.values() if each.ndim]
    length = max((max(*t.shape, t.numel() / max(actual.numel(), 1)) for t in inputs), default=1)
    accumulator = torch.float64 if actual.dtype == torch.float64 else torch.float32
    return torch.finfo(accumulator).eps * (4 + math.sqrt(length) + length / 8)


def _again(reference: Call, key: str, seed: int | None, widens: bool, otherwise: Tensor) -> Tensor:
    """The reference's result from inputs that a `seed` nudges, if it takes them in float64."""

    def change(_: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = 0 if seed is None else torch.randn(tensor.shape, generator=generator).sign()
        nudged = tensor.double() * (1 + _NUDGE * noise)
        return nudged if widens else tensor.copy_(nudged) if all(tensor.stride()) else tensor

    generator = torch.Generator().manual_seed(seed or 0)
    result = reference.run(change).results.get(key)
    return otherwise if result is None or result.shape != otherwise.shape else _wide(result)


def _size(tensor: Tensor) -> Tensor:
    return tensor.abs().nan_to_num(0, 0)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)
