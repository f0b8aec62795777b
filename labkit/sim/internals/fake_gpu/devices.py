"""The cards' properties, and the choice of the current one."""

import uuid
from types import SimpleNamespace
from typing import Any

from labkit.sim.internals.fake_gpu.state import gpu_index, gpus, index_or_current, selected


def properties(device: Any = None) -> SimpleNamespace:
    """As `torch.cuda.get_device_properties` gives them. Clock rates are in kHz."""
    card = gpus[-1].card
    name = f"NVIDIA {card.model} (fake)"
    return SimpleNamespace(
        name=name,
        major=card.arch // 10,
        minor=card.arch % 10,
        total_memory=card.memory_gib << 30,
        multi_processor_count=card.sms,
        max_threads_per_multi_processor=32 * card.warps,
        shared_memory_per_multiprocessor=card.shared_kib * 1024,
        shared_memory_per_block_optin=card.shared_per_program,
        L2_cache_size=card.l2_mib << 20,
        clock_rate=1000 * card.clock_mhz,
        memory_clock_rate=1000 * card.memory_clock_mhz,
        memory_bus_width=card.bus_bits,
        gcnArchName=name,
        uuid=uuid.UUID(int=index_or_current(device)),
        shared_memory_per_block=48 * 1024,
        regs_per_multiprocessor=65_536,
        max_threads_per_block=1024,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def set_device(device: Any) -> None:
    selected.device = _chosen(device)


def _chosen(device: Any) -> int:
    """As in PyTorch, None and a negative number leave the current device as it is."""
    if device is None or (isinstance(device, int) and device < 0):
        return selected.device
    if (index := gpu_index(device)) is None:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


class Device:
    """`torch.cuda.device`."""

    def __init__(self, device: Any) -> None:
        self.idx = _chosen(device)

    def __enter__(self) -> None:
        self.prev_idx, selected.device = selected.device, self.idx

    def __exit__(self, *_: object) -> None:
        selected.device = self.prev_idx
