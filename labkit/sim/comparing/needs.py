"""Which input elements the reference needs for one element of its result."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.sim.comparing.calls import Call, Tensors
from labkit.sim.comparison import absolute_errors
from labkit.sim.flow.tracing import Flow
from labkit.sim.internals.fake_gpu import unseen
from labkit.sim.internals.interpreter.contract import Array
from labkit.sim.internals.interpreter.tape import SEEN, WEIGHT
from labkit.sim.memory import Index, Mask
from labkit.sim.session import run

_MOST_CALLS = 600  # of the reference, for all the inputs that have no gradient


class Need(NamedTuple):
    elements: Mask
    weights: Array | None = None  # the result's derivative by each, where it has one
    is_partial: bool = False  # a float can matter and yet be changed to no effect, as in an argmax


def of(reference: Call, key: str, index: Index) -> dict[str, Need]:
    """By input. One is left out if its part could not be told."""
    outcome = reference.run(keeps_values=True)
    if outcome.trace.launches:  # the reference is a kernel too, which can simply be followed
        with unseen():
            trace = outcome.trace
            flow = Flow(trace.launches, trace.operations, outcome.results[key], index)
            signals = {name: flow.signal_of(tensor) for name, tensor in outcome.inputs.items()}
        return {
            name: Need(signal[WEIGHT] != 0, signal[WEIGHT])
            if signal[WEIGHT].any() and flow.is_exact
            else Need(signal[SEEN] > 0)
            for name, signal in signals.items()
            if flow.is_complete
        }
    found = _by_gradient(reference, key, index, torch.float64)
    found = found or _by_gradient(reference, key, index, None)
    unsettled = [name for name in reference.tensors if name not in found]
    return found | _by_perturbing(reference, key, index, unsettled)


def _by_gradient(
    reference: Call, key: str, index: Index, dtype: torch.dtype | None
) -> dict[str, Need]:
    def track(_: str, tensor: Tensor) -> Tensor:
        return tensor.to(dtype).requires_grad_() if tensor.is_floating_point() else tensor

    def gradients() -> Tensors:
        result = reference.results_for(inputs := reference.copies(track))[key]
        leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        found = torch.autograd.grad(result[index], [*leaves.values()], materialize_grads=True)
        return dict(zip(leaves, found, strict=True))

    result = run(gradients, **reference.options).result or {}
    with unseen():
        weights = {
            name: each.detach().double().nan_to_num(0).numpy() for name, each in result.items()
        }
    # Where all of it is zero, as behind a ReLU, the gradient says nothing.
    if not any(each.any() for each in weights.values()):
        return {}
    return {name: Need(each != 0, each) for name, each in weights.items()}


def _by_perturbing(reference: Call, key: str, index: Index, names: list[str]) -> dict[str, Need]:
    """Change half of an input, and then half of each half that makes a difference, and so on."""
    calls, found = itertools.count(), {}

    def result_with(name: str, start: int, stop: int, reverses: bool = False) -> Tensor:
        def change(each: str, tensor: Tensor) -> Tensor:
            return _changed(tensor, start, stop, reverses) if each == name else tensor

        return reference.results_for(reference.copies(change))[key][index].detach().cpu()

    def search(name: str, start: int, stop: int, before: Tensor) -> list[int]:
        if next(calls) > _MOST_CALLS:
            raise TimeoutError
        ways = (False, True) if reference.tensors[name].is_floating_point() else (False,)
        results = (result_with(name, start, stop, reverses) for reverses in ways)
        if start == stop or not any(absolute_errors(result, before) for result in results):
            return []
        if stop - start == 1:
            return [start]
        middle = (start + stop) // 2
        return search(name, start, middle, before) + search(name, middle, stop, before)

    for name in sorted(names, key=lambda each: reference.tensors[each].numel()):
        tensor = reference.tensors[name]
        whole = lambda n=name, t=tensor: search(n, 0, t.numel(), result_with(n, 0, 0))  # noqa: E731
        if (needed := run(whole, **reference.options).result) is not None:
            elements = np.isin(np.arange(tensor.numel()), needed).reshape(tensor.shape)
            found[name] = Need(elements, is_partial=tensor.is_floating_point())
    return found


def _changed(tensor: Tensor, start: int, stop: int, reverses: bool) -> Tensor:
    """Some elements get another value. An integer may be an index, so it stays within the range."""
    changed = tensor.contiguous().clone()
    part = changed.view(-1)[start:stop]
    if reverses:  # the large become small, which an argmax notices where it may not notice a rise
        part.copy_(part.double().sign() / (part.double().abs() + 0.5))
    elif tensor.is_floating_point():
        part.copy_(part.double() * 1.37 + 3 + torch.arange(start, stop) % 7 / 8)
    else:
        values = tensor.long()
        low, high = values.min(), values.max()
        part.copy_(
            torch.where(part.long() == high, low if low < high else high - 1, part.long() + 1)
        )
    return changed
