"""What is known of tensors between launches, from watching the program's calls to PyTorch."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from labkit.sim.findings import Finding
from labkit.sim.internals.tensors import ByIdentity, is_plain
from labkit.sim.source import callers_site
from labkit.sim.values.outputs import Outputs
from labkit.sim.values.unwritten import Unwritten


class HostMemory:
    def __init__(self) -> None:
        self.unwritten = Unwritten()
        self.outputs = Outputs(self.unwritten)
        # A kernel may get a `data_ptr()` in a table, so each storage that gave one out is kept
        # here with a name and a dtype. Names must differ, and one line may take many addresses.
        self._addressed: Any = ByIdentity()
        self._calls_by_line: Counter[str] = Counter()

    def called(self, function: Any, args: Any, kwargs: Any, result: Any) -> Iterator[Finding]:
        if function is torch.Tensor.data_ptr and is_plain(tensor := args[0]):
            line = callers_site().name
            self._calls_by_line[line] += 1
            call = f", call {count}" if (count := self._calls_by_line[line]) > 1 else ""
            name = f"(the data_ptr() of {line}{call})"
            self._addressed[tensor.untyped_storage()] = name, tensor.dtype
        return self.outputs.called(function, args, kwargs, result)

    def tensor_at(self, address: int) -> tuple[str, torch.Tensor] | None:
        """The whole storage that holds an address, if the program took its `data_ptr()`."""
        for storage, (name, dtype) in list(self._addressed.items()):
            whole = torch.empty(0, dtype=dtype).set_(storage)
            if 0 <= address - whole.data_ptr() < whole.nbytes:
                return name, whole
        return None
