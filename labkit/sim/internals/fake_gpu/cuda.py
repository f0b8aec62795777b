"""What takes the place of `torch.cuda`, `torch.accelerator` and their like.

A module that is imported under the fake GPU may keep what it finds there. So each replacement
hands over to the original once no fake GPU is open. What PyTorch builds on these in Python, such
as `memory_allocated` on `memory_stats`, is left as it is.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import fake_tensor

from labkit.sim.internals.fake_gpu import devices, generators, graphs, placement, streams
from labkit.sim.internals.fake_gpu.state import (
    DEVICES,
    answer,
    gpus,
    index_or_current,
    note,
    selected,
)
from labkit.sim.internals.patching import Replacements, changed

_CUDA_VERSION = "12.8"  # claimed by a build of torch that has none
RAW_STREAM = "_cuda_getCurrentRawStream"  # launchers call it, and a CPU build lacks it


def _allocated(device: Any = None) -> int:
    return placement.allocated[index_or_current(device)]


def _reset_peak(device: Any = None) -> None:
    placement.peak[index_or_current(device)] = _allocated(device)


def _memory_stats(device: Any = None) -> dict[str, int]:
    stats = defaultdict[str, int](int)
    for kind in ("allocated", "reserved", "active", "requested"):
        stats[f"{kind}_bytes.all.current"] = _allocated(device)
        stats[f"{kind}_bytes.all.peak"] = placement.peak[index_or_current(device)]
    return stats


def _free_and_total(device: Any = None) -> tuple[int, int]:
    total = devices.properties(device).total_memory
    return total - _allocated(device), total


def _device_module(device: Any = None) -> Any:
    return torch.cuda if device is None else getattr(torch, torch.device(device).type)


def _grouped(tensor_lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    """Optimizers group tensors by device and dtype, for which PyTorch would see only the CPU."""
    groups: dict[Any, Any] = {}
    for index, first in enumerate(tensor_lists[0]):
        key = first.device, first.dtype
        lists, indices = groups.setdefault(key, ([[] for _ in tensor_lists], []))
        for group, tensors in zip(lists, tensor_lists, strict=True):
            group += tensors[index : index + 1]
        indices += [index] * with_indices
    return groups


def _uncompiled(model: Any = None, **options: object) -> Any:
    """Inductor would compile for a GPU and launch past the simulator."""
    note("uncompiled", "torch.compile left its function as it is, so it generated no kernels.")
    return _uncompiled if model is None else model


_DOING_NOTHING = (
    *("init", "empty_cache", "ipc_collect", "seed", "seed_all", "_sleep"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "set_sync_debug_mode"),
)
_CUDA: dict[str, Any] = {
    **dict.fromkeys(_DOING_NOTHING, answer(None)),
    **dict.fromkeys(("is_available", "is_initialized", "can_device_access_peer"), answer(True)),
    "device_count": answer(DEVICES),
    "current_device": lambda: selected.device,
    "set_device": devices.set_device,
    "device": devices.Device,
    "device_of": lambda obj: devices.Device(placement.gpu_of(obj)),
    "get_device_properties": devices.properties,
    "get_arch_list": lambda: [f"sm_{gpus[-1].card.arch}"],
    "Stream": streams.Stream,
    "Event": streams.Event,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "set_stream": streams.set_stream,
    "synchronize": streams.synchronize,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capturing,
    "graph_pool_handle": graphs.pool_handle,
    "is_current_stream_capturing": lambda: streams.current_stream().is_capturing(),
    "make_graphed_callables": lambda callables, *args, **options: callables,
    "reset_peak_memory_stats": _reset_peak,
    **dict.fromkeys(("mem_get_info", "get_memory_info"), _free_and_total),
    "memory_stats": _memory_stats,
    "memory_summary": answer("A fake GPU has no allocator to summarise."),
}
_ACCELERATOR: dict[str, Any] = {
    **_CUDA,
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    **dict.fromkeys(("current_device_index", "current_device_idx"), _CUDA["current_device"]),
    **dict.fromkeys(("set_device_index", "set_device_idx"), devices.set_device),
    "device_index": devices.Device,
}
_MARKERS = dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), answer(0))
_BY_MODULE: dict[Any, dict[str, Any]] = {
    torch: {
        "Generator": generators.Generator,
        "Event": streams.Event,
        "Stream": streams.Stream,
        "compile": _uncompiled,
        "get_device_module": _device_module,
    },
    **dict.fromkeys((torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs), _CUDA),
    **dict.fromkeys((torch.accelerator, torch.accelerator.memory), _ACCELERATOR),
    torch.cuda.streams: {"Event": streams.Event, "Stream": streams.Stream},
    torch.cuda.nvtx: _MARKERS,
    torch.cuda.profiler: dict.fromkeys(("start", "stop"), answer(None)),
}


def _function_while_open(ours: Callable[..., Any], original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (ours if gpus else original)(*args, **kwargs)

    return call


def _class_while_open(ours: type, original: type) -> type:
    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is replacement:
            return (ours if gpus else original)(*args, **kwargs)
        return type.__call__(cls, *args, **kwargs)

    def is_instance(cls: type, value: object) -> bool:
        if cls is replacement:
            return isinstance(value, (ours, original))
        return type.__instancecheck__(cls, value)

    methods = {"__call__": construct, "__instancecheck__": is_instance}
    replacement = type("FakeGpu", (type(ours),), methods)(original.__name__, (ours,), {})
    return replacement  # type: ignore[no-any-return]


@functools.cache
def _while_open(ours: Any, original: Any) -> Any:
    both_classes = isinstance(ours, type) and isinstance(original, type)
    return (_class_while_open if both_classes else _function_while_open)(ours, original)


def replacements() -> Replacements:
    """Each must be in `torch.cuda`, and is also replaced in the modules that repeat its name."""
    if missing := [
        n for n in _CUDA if not (hasattr(torch.cuda, n) or hasattr(torch.accelerator, n))
    ]:
        raise changed(f"torch.cuda has no {missing[0]}")
    found: Replacements = {
        (module, name): _while_open(ours, vars(module)[name])
        for module, table in _BY_MODULE.items()
        for name, ours in table.items()
        if callable(vars(module).get(name))
    }
    return found | {
        (torch.cuda, "default_generators"): tuple(map(generators.default, range(DEVICES))),
        (torch.Tensor, "record_stream"): answer(None),  # PyTorch's own takes only a real stream
        (torch.version, "cuda"): torch.version.cuda or _CUDA_VERSION,
        (torch._C, RAW_STREAM): lambda device: torch.cuda.current_stream(device).cuda_stream,
        (torch._C, "_group_tensors_by_device_and_dtype"): _grouped,
        (fake_tensor, "init_gpu_context"): answer(None),  # it would allocate on a real GPU
    }
