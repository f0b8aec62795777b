"""Runs a launcher or its reference on fresh copies of the inputs, and names what comes out."""

import inspect
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.sim.comparison import absolute_errors
from labkit.sim.internals.fake_gpu import unseen
from labkit.sim.session import put_on_fake_gpu, run
from labkit.sim.trace import Trace

Tensors = dict[str, Tensor]
Change = Callable[[str, Tensor], Tensor]  # from an input's name and copy, to what is passed


class Outcome(NamedTuple):
    trace: Trace
    inputs: Tensors  # the copies that it ran on
    results: Tensors  # what it returned, the inputs as they were left, and the gradients
    returned: list[str]
    changed: list[str]  # the inputs that it wrote to


def _named(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named(f"{name}[{key!r}]", item)


def _replaced(name: str, value: Any, tensors: Tensors) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(f"{name}[{key!r}]", item, tensors) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(f"{name}[{i}]", item, tensors) for i, item in enumerate(value))
    return tensors.get(name, value)


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    differentiated: list[str]  # the inputs whose gradients are wanted
    options: dict[str, Any]

    @property
    def tensors(self) -> Tensors:
        return dict(pair for name, value in self.arguments.items() for pair in _named(name, value))

    def winning(self, configuration: str) -> "Call":
        return replace(self, options=self.options | {"winner": configuration})

    def run(self, change: Change | None = None, **options: Any) -> Outcome:
        def call() -> None:
            inputs.update(self.copies(change))
            results.update(self.results_for(inputs))

        inputs: Tensors = {}
        results: Tensors = {}
        # What the function prints is shown once, on its first and plain run.
        with redirect_stdout(io.StringIO()) if change or options else nullcontext():
            trace = run(call, **{"max_record": None} | self.options | options)
        with unseen():
            originals = self.tensors if results and change is None else {}
            changed = [n for n, t in originals.items() if absolute_errors(inputs[n], t.cpu()).any()]
        returned = [name for name in results if name.startswith("result") and name not in inputs]
        return Outcome(trace, inputs, results, returned, changed)

    def copies(self, change: Change | None) -> Tensors:
        """The copies are on the fake GPU. They keep their strides, and share what the inputs do."""
        storages, copies = {}, {}
        for name, tensor in self.tensors.items():
            with unseen():
                storage = tensor.untyped_storage()
                if id(storage) not in storages:
                    storages[id(storage)] = storage, storage.cpu().clone()
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                copy = torch.empty(0, dtype=tensor.dtype).set_(storages[id(storage)][1], *layout)
                copy = change(name, copy) if change else copy
            copies[name] = put_on_fake_gpu(copy)
        return copies

    def results_for(self, inputs: Tensors) -> Tensors:
        """With gradients, it adds the ones that it starts the backward pass with to `inputs`."""
        tracked = any(tensor.requires_grad for tensor in inputs.values())
        for name in self.differentiated:
            inputs[name].requires_grad_()
        # A function may write to its inputs, which autograd does not allow on a leaf.
        given = {n: t.clone() if tracked and t.requires_grad else t for n, t in inputs.items()}
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.manual_seed(0)
            value = self.function(*(_replaced(n, v, given) for n, v in self.arguments.items()))
        results = dict(_named("result", value))
        if self.differentiated:
            outputs = {name: each for name, each in results.items() if each.requires_grad}
            if not outputs:
                raise ValueError("backward=True needs a result that has a gradient")
            for name, output in outputs.items():
                noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
                inputs[f"{name}.grad"] = noise.bfloat16().to(output).requires_grad_(tracked)
            gradients = torch.autograd.grad(
                [*outputs.values()],
                [inputs[name] for name in self.differentiated],
                [inputs[f"{name}.grad"] for name in outputs],
                create_graph=tracked,
                materialize_grads=True,
            )
            results |= {f"{n}.grad": g for n, g in zip(self.differentiated, gradients, strict=True)}
        return results | given


def pair(
    launcher: Any,
    reference: Any,
    inputs: Sequence[Any],
    names: Sequence[str],
    backward: bool,
    options: dict[str, Any],
) -> tuple[Call, Call]:
    for role, function in ("launcher", launcher), ("reference", reference):
        if not callable(function) or hasattr(function, "arg_names"):
            raise TypeError(f"the {role} must be a Python function of the inputs, not {function!r}")
    parameters = inspect.signature(getattr(launcher, "forward", launcher)).parameters.values()
    names = [*names] or [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    names += [f"inputs[{i}]" for i in range(len(names), len(inputs))]
    call = Call(launcher, dict(zip(names, inputs, strict=False)), [], options)
    if backward:
        floats = {name: each for name, each in call.tensors.items() if each.is_floating_point()}
        if not floats:
            raise ValueError("backward=True needs an input of floats")
        wanted = [name for name, each in floats.items() if each.requires_grad]
        call = replace(call, differentiated=wanted or [*floats])
    return call, replace(call, function=reference, options=options | {"allows_cpu": True})


def matched(ours: Outcome, theirs: Outcome) -> dict[str, tuple[str, str]]:
    """What to compare: for each name in the report, the launcher's result and the reference's.

    One may return what the other writes into its inputs.
    """
    mine, others = ours.returned or ours.changed, theirs.returned or theirs.changed
    returner = ours if ours.returned else theirs
    if ours.returned and theirs.returned:
        names = [*dict.fromkeys(theirs.returned + ours.returned + theirs.changed)]
    elif returner.returned and not returner.changed and len(mine) == len(others):
        return {name: (name, other) for name, other in zip(mine, others, strict=True)}
    else:
        names = theirs.changed or theirs.returned or ours.changed
    names = names + [n for n in theirs.results if n.endswith(".grad") and n not in theirs.inputs]
    if not names:
        raise ValueError(
            "there is nothing to compare: neither function returns or changes a tensor"
        )
    return {name: (name, name) for name in names}
