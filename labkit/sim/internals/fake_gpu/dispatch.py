"""The dispatch mode, which sees each operator that a call or a backward pass comes down to.

It places the results, refuses a mix of devices, and puts the work on its stream or in a graph.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from labkit.sim.internals.autograd import is_in_backward
from labkit.sim.internals.fake_gpu import operators, streams
from labkit.sim.internals.fake_gpu.operations import Operation, traits
from labkit.sim.internals.fake_gpu.placement import first_gpu, gpu_at, mark, place_new, storage_of
from labkit.sim.internals.fake_gpu.state import as_device, gpus, report, selected, unseen
from labkit.sim.internals.tensors import tensors_in

__tracebackhide__ = True  # pytest is to show the program's own lines
# The operators that take tensors of several devices, by the start of their names.
_MIXING = (
    "copy", "_foreach_", "_fused_", "_amp_", "_ctc_loss", "_pack_padded", "set_", "is_s",
    "index_put", "_index_put", "fill",
)  # fmt: skip
_WAITS = {
    "_local_scalar_dense": "Taking a number from a tensor, as .item() or an `if` does,",
    "copy_": "A copy between the CPU and the GPU",
    "index": "Indexing by a mask",
}
_TRACING = torch._C._TorchDispatchModeKey.__members__.values()


def is_tracing() -> bool:
    """Whether a mode such as `FakeTensorMode` is on, under which no tensor has memory."""
    return any(torch._C._get_dispatch_mode(key) for key in _TRACING)


class Mode(TorchDispatchMode):
    """`watching` gives the context in which a body that the program has registered is to run."""

    supports_higher_order_operators = True

    def __init__(self, watching: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._watching = watching

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the whole of torch.compile

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not gpus or not isinstance(operator, OpOverload) or is_tracing():
            return operator(*args, **kwargs)
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # a subclass unwraps itself first, and comes back
        with unseen():
            storages = [storage_of(tensor) for tensor in tensors_in((*args, *kwargs.values()))]
        gpu = _gpu_for(storages)
        if key := operators.python_body(operator, on_gpu=gpu is not None):
            if gpu is not None and "device" in kwargs:  # the call was made with the CPU's name
                kwargs = kwargs | {"device": as_device(gpu)}
            with torch._C._EnableTorchFunction(), self._watching(), self._on_the_stack():
                result = operator.redispatch(DispatchKeySet(key), *args, **kwargs)
            with unseen():
                gpus[-1].observer.made(set(map(storage_of, tensors_in([result]))) - set(storages))
            return result
        if _is_composite(operator):
            with torch._C.DisableTorchFunction(), self._on_the_stack():
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        with unseen():
            if traits(operator).moves_data:
                operation = Operation(operator, args, kwargs, gpu)
                result = _submit(operation, storages)
            else:
                result = operator(*args, **kwargs)
            if gpu is not None:
                place_new(result, gpu, storages)
                # Autograd starts a sum from zeros, for which it could only name the CPU.
                if _is_autograds() and traits(operator).written == {"self"}:
                    mark(storages[0], gpu)
        return result

    @contextmanager
    def _on_the_stack(self) -> Iterator[None]:
        """PyTorch takes a mode off its stack while the mode handles an operator."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def _is_autograds() -> bool:
    """Whether autograd itself is running the operator, and not a call of the program's."""
    return selected.call is None and is_in_backward()


@cache
def _is_composite(operator: Any) -> bool:
    """Autograd takes these apart before a mode sees them, but only where it is switched on."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    in_dispatcher = torch._C._dispatch_has_kernel(operator.name())
    return in_dispatcher and has("CompositeImplicitAutograd") and not has("CPU")


def _gpu_for(storages: list[object]) -> int | None:
    """The GPU that an operator with these tensors would run on."""
    gpu = first_gpu(storages)
    if _is_autograds():
        selected.gradients_gpu = gpu if storages else selected.gradients_gpu
        return selected.gradients_gpu
    return gpu if selected.call is None or selected.call.gpu is None else selected.call.gpu


def _submit(operation: Operation, storages: list[object]) -> Any:
    if operation.gpu is None:
        return gpus[-1].observer.operate(operation)
    _refuse_mixing(operation, storages)
    stream = streams.current_stream(operation.gpu)
    waits = operation.needs_values and first_gpu(storages) is not None
    if operation.name == "copy_" and not operation.named.get("non_blocking"):
        waits = _any_on_host(storages)
    if stream.is_capturing() and not waits:
        return _capture(operation)
    if waits:
        stream.synchronize(_WAITS.get(operation.name, f"torch.{operation.name}"))
    # A copy between two GPUs waits for both their streams, and both then wait for it.
    others = {gpu for gpu in map(gpu_at, storages) if gpu not in (None, operation.gpu)}
    for other in others:
        stream.wait_stream(streams.current_stream(other))
    result = _run(operation)
    for other in others:
        streams.current_stream(other).wait_stream(stream)
    if waits:
        stream.synchronize()
    return result


def _run(operation: Operation) -> Any:
    operation.moment = streams.current_stream(operation.gpu).enqueue()
    return gpus[-1].observer.operate(operation)


def _capture(operation: Operation) -> Any:
    """Give the results their memory now, and leave it to each replay to fill them."""
    result = operation.allocate()
    given = [*tensors_in((*operation.args, *operation.kwargs.values()))]
    is_new = [all(each is not old for old in given) for each in tensors_in([result])]
    # The graph keeps the memory, whatever the program goes on to do with these tensors.
    args, kwargs, targets = tree_map_only(
        Tensor, torch.ops.aten.alias.default, (operation.args, operation.kwargs, result)
    )

    def replay() -> None:
        with unseen(), torch._C._AutoDispatchBelowADInplaceOrView():
            fresh = _run(Operation(operation.operator, args, kwargs, operation.gpu))
            pairs = zip(tensors_in([targets]), tensors_in([fresh]), strict=True)
            for pair, new in zip(pairs, is_new, strict=True):
                if new:
                    _run(Operation(torch.ops.aten.copy_.default, pair, {}, operation.gpu))

    streams.current_stream(operation.gpu).captured(replay)
    return result


def _any_on_host(storages: list[object]) -> bool:
    on_host = selected.call.on_host if selected.call else ()
    return any(storage is each for storage in storages for each in on_host)


def _refuse_mixing(operation: Operation, storages: list[object]) -> None:
    """Only the program's own CPU tensors count: those that PyTorch makes may belong on a GPU."""
    if selected.call is None or operation.name.startswith(_MIXING):
        return
    if operation.name == "index":  # indices may be on the CPU
        storages = storages if gpu_at(storages[0]) is None else storages[:1]
    places = {f"cuda:{gpu}" for gpu in map(gpu_at, storages) if gpu is not None}
    if _any_on_host(storages):
        places.add("cpu")
    if len(places) > 1:
        report(
            "device",
            f"Expected all tensors to be on the same device, but {operation.name} is given "
            f"tensors on {' and '.join(sorted(places))}.",
            "Make them all on one device, with device=x.device, or move one with .to(x.device).",
        )
