"""One of PyTorch's operators with its arguments: what it reads and writes, and how to run it."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from labkit.sim.internals.fake_gpu import cpu_gaps
from labkit.sim.internals.fake_gpu.streams import Moment
from labkit.sim.internals.tensors import tensors_in

_OVERWRITING = {
    "bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_",
}  # fmt: skip
_MOVING_NO_DATA = {
    "_unsafe_view", "_has_same_storage_numel", "is_pinned", "is_same_size", "is_set_to",
    "new_empty", "new_empty_strided", "resize_", "resize_as_", "set_",
}  # fmt: skip
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ASKING_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Traits(NamedTuple):
    name: str
    moves_data: bool  # if not, it only makes a view, or memory with nothing in it
    parameters: tuple[str, ...]
    unread: frozenset[str]  # the parameters whose values make no difference
    written: frozenset[str]


@cache
def traits(operator: Any) -> Traits:
    name, parameters = operator._schema.name.partition("::")[2], operator._schema.arguments
    written = {p.name for p in parameters if p.alias_info and p.alias_info.is_write}
    unread = {p.name for p in parameters if p.is_out}
    if name in _OVERWRITING or name.endswith("_like") or name.startswith("new_"):
        unread.add("self")
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    moves_data = not (is_view or name in _MOVING_NO_DATA or name.startswith(("empty", "sym_")))
    names = tuple(p.name for p in parameters)
    return Traits(name, moves_data, names, frozenset(unread), frozenset(written))


class Operation:
    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any], gpu: int | None) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.gpu = gpu  # None for work on the host
        self.moment: Moment | None = None  # its place on a stream, once it has one
        known = traits(operator)
        self.name = known.name
        self.named = named = dict(zip(known.parameters, args, strict=False)) | kwargs
        self.reads = [*tensors_in(v for name, v in named.items() if name not in known.unread)]
        self._written = [*tensors_in(named.get(name) for name in known.written)]

    def writes(self, result: Any) -> list[Tensor]:
        return [*{id(each): each for each in tensors_in([self._written, result])}.values()]

    @property
    def needs_values(self) -> bool:
        """Whether the host must see values: to give a number, or to know the result's shape."""
        if self.name in _INDEXING:
            masks = any(i.dtype == torch.bool for i in tensors_in(self.named["indices"]))
            return masks and (self.name == "index" or self.named["values"].numel() > 1)
        is_told_the_shape = self.named.get("output_size") is not None
        return not is_told_the_shape and not _ASKING_FOR_VALUES.isdisjoint(self.operator.tags)

    def run(self) -> Any:
        if self.gpu is None:
            return self.operator(*self.args, **self.kwargs)
        return cpu_gaps.run(self.operator, self.args, self.kwargs)

    def allocate(self) -> Any:
        """Give results of the right shapes with nothing in them, and write to no argument."""
        if self.name in _INDEXING - {"index"}:  # the meta device cannot take a mask
            return self.args[0] if self._written else torch.empty_like(self.args[0])
        arguments: dict[int, Tensor] = {}

        def to_meta(tensor: Tensor) -> Tensor:
            arguments[id(meta := _like(tensor, "meta"))] = tensor
            return meta

        def from_meta(meta: Any) -> Any:
            if not isinstance(meta, Tensor):
                return meta
            if (given := arguments.get(id(meta))) is None:
                return _like(meta, "cpu")
            return given if given.shape == meta.shape else given.resize_(meta.shape)

        args, kwargs = tree_map_only(Tensor, to_meta, (self.args, self.kwargs))
        if "device" in traits(self.operator).parameters:
            kwargs["device"] = torch.device("meta")
        return tree_map(from_meta, self.operator(*args, **kwargs))


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
