"""Random generators. They are the CPU's, so their numbers are not those that a GPU would draw.

A GPU's state is a seed and an offset, which programs read and advance for kernels of their own.
Here each such pair is a name for one state of the CPU's generator.
"""

import struct
import zlib
from typing import Any, Self

import torch

from labkit.sim.internals.fake_gpu.state import as_device, gpu_index, unseen

_CPU = torch._C.Generator
_PAIR = struct.Struct("QQ")
_states: dict[bytes, torch.Tensor] = {}  # by pair
_pairs: dict[int, bytes] = {}  # by the state's checksum


class Generator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return _CPU(device) if gpu_index(device) is None else super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        self._device = as_device(device)
        self._source: Any = self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> Self:
        for each in (self, self._source):
            _CPU.manual_seed(each, int(seed))
        return self

    def initial_seed(self) -> int:
        return int(_PAIR.unpack(self._pair())[0])

    def get_offset(self) -> int:
        return int(_PAIR.unpack(self._pair())[1])

    def set_offset(self, offset: int) -> Self:
        return self._go_to(_PAIR.pack(self.initial_seed(), offset))

    def get_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self._pair()), dtype=torch.uint8)

    def set_state(self, state: torch.Tensor) -> Self:
        return self._go_to(bytes(state.tolist()))

    def _pair(self, name: bytes = b"") -> bytes:
        """The name of the present state. If it has none yet, it takes this one or a new one."""
        with unseen():
            state = _CPU.get_state(self._source)
            checksum = zlib.crc32(state.numpy().tobytes())
        fresh = name or _PAIR.pack(_CPU.initial_seed(self._source), checksum // 16 * 4)
        _states.setdefault(pair := _pairs.setdefault(checksum, fresh), state)
        return pair

    def _go_to(self, pair: bytes) -> Self:
        if pair in _states:
            _CPU.set_state(self._source, _states[pair])
        else:
            _CPU.manual_seed(self._source, zlib.crc32(pair))
            self._pair(pair)
        return self


def default(device: int) -> Generator:
    """It stands for the generator that PyTorch's operations draw from."""
    generator = Generator(device)
    generator._source = torch.default_generator
    return generator
