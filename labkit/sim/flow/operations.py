"""PyTorch's operations between launches, as a trace keeps them, and the way back through one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from labkit.sim.internals.fake_gpu import Operation
from labkit.sim.internals.interpreter.tape import SEEN, WEIGHT, Signal
from labkit.sim.internals.tensors import is_plain, tensors_in
from labkit.sim.source import callers_site


class KeptOperation:
    """Make it before the operation runs, and then give it what that `wrote`."""

    def __init__(self, operation: Operation, launches: int) -> None:
        self.name, self.site = operation.name, callers_site()
        self.launches = launches  # how many of the trace's came before it
        self.reads = [*{id(t): t for t in operation.reads if is_plain(t)}.values()]
        self.wrote: list[torch.Tensor] = []
        self._operation = operation
        self._values = {id(tensor): tensor.detach().clone() for tensor in self.reads}

    def pull(self, signals: list[Signal]) -> Iterator[tuple[torch.Tensor, Signal]]:
        """From the signal of each tensor that it wrote, to those that it read. It may raise."""
        sources = [t for t in self.reads if t.is_floating_point()] or self.reads
        with torch.inference_mode(False), torch.enable_grad():
            leaves = {id(t): self._values[id(t)].double().clone().requires_grad_() for t in sources}

            def again(value: Any) -> Any:
                if isinstance(value, list | tuple):
                    return [*map(again, value)]
                if not isinstance(value, torch.Tensor):
                    return value
                if id(value) in leaves:
                    return leaves[id(value)].clone()
                return self._values.get(id(value), torch.empty(value.shape, dtype=torch.float64))

            operation = self._operation
            named = {k: again(v) for k, v in operation.kwargs.items() if k != "dtype"}
            results = [*tensors_in([operation.operator(*again(operation.args), **named)])]
            pairs = [(r, s) for r, s in zip(results, signals, strict=True) if r.requires_grad]
            rng = np.random.default_rng(0)  # random weights cannot cancel each other
            layers = [
                torch.autograd.grad(
                    [result for result, _ in pairs],
                    [*leaves.values()],
                    [torch.tensor(layer(signal)) for _, signal in pairs],
                    retain_graph=True,
                    materialize_grads=True,
                )
                for layer in (
                    lambda s: s[WEIGHT],
                    lambda s: (s[SEEN] > 0) * rng.random(s.shape[1:]),
                )
            ]
        for tensor, weight, seen in zip(sources, *layers, strict=True):
            yield tensor, np.stack([weight.numpy(), (weight != 0).numpy(), (seen != 0).numpy()])
