"""Remembers whose `data_ptr()` the program took, since a kernel may get it in a table."""

from collections import Counter
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary


class Addresses:
    def __init__(self) -> None:
        self._taken: Any = WeakIdKeyDictionary()  # a name and a type, by storage
        self._per_line: Counter[str] = Counter()

    def taken(self, tensor: torch.Tensor, line: str) -> None:
        """A launch tells its tensors by name, and one line may take many addresses."""
        self._per_line[line] += 1
        call = f", call {self._per_line[line]}" if self._per_line[line] > 1 else ""
        self._taken[tensor.untyped_storage()] = f"(the data_ptr() of {line}{call})", tensor.dtype

    def lookup(self, address: int) -> tuple[str, torch.Tensor] | None:
        for storage, (name, dtype) in list(self._taken.items()):
            whole = torch.empty(0, dtype=dtype).set_(storage)
            if 0 <= address - whole.data_ptr() < whole.nbytes:
                return name, whole
        return None
