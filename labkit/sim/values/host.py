"""What is known of tensors between launches, from watching the program's calls to PyTorch."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from labkit.sim.findings import Finding
from labkit.sim.internals.fake_gpu import Observer, Operation
from labkit.sim.internals.tensors import ByIdentity, is_plain, tensors_in, whole_storage
from labkit.sim.races.history import History
from labkit.sim.source import callers_site
from labkit.sim.values import unknown
from labkit.sim.values.outputs import Outputs

__tracebackhide__ = True  # pytest is to show the program's own lines
_TAKING_VALUES = {
    "__array__", "__bool__", "__dlpack__", "allclose", "equal", "item", "numpy", "tolist",
}  # fmt: skip
_FILLING = re.compile(r"(randn?|zeros|ones|full)(_like)?|(normal|uniform|fill|zero)_")
_RESTRIDING = torch.as_strided, torch.Tensor.as_strided


class HostMemory(Observer):
    """The fake GPU's `Observer`. Its findings go to `report`, and each operation to `keep`."""

    def __init__(
        self, report: Callable[[Iterable[Finding]], None], keep: Callable[[Operation], Any]
    ) -> None:
        self._report, self._keep = report, keep
        self.outputs, self.unknown, self.history = Outputs(), unknown.Unknown(), History()
        self.most_filled: int | None = None  # bytes of floats, past which a fill is left out
        self.timed = defaultdict[object, float](float)  # by kernel: its share of the limits so far
        # A kernel may get a `data_ptr()` in a table, so each storage that gave one out is kept
        # here with a name and a dtype. Names must differ, and one line may take many addresses.
        self._addressed: Any = ByIdentity()
        self._calls_by_line: Counter[str] = Counter()
        self._restrided: Any = ByIdentity()  # the views from `as_strided` that have a stride of 0

    def report(self, findings: Iterable[Finding]) -> None:
        self._report(findings)

    def lose(self, tensor: torch.Tensor, cause: str) -> None:
        """From now on the values of a tensor are unknown, and so is which of them are written."""
        if is_plain(tensor):
            self.unknown.add(tensor, cause)
            self.outputs.forget(tensor)

    def answer(self, function: Any, args: Any) -> Any:
        """Print an unknown tensor as such, and pass an assertion on one, or else stop there."""
        name = getattr(function, "__name__", "")
        if not self.unknown or not (cause := self.unknown.cause(tensors_in(args))):
            return NotImplemented
        if name in ("__repr__", "__format__"):
            return f"<unknown, of shape {tuple(args[0].shape)}>" if args[0].ndim else "<unknown>"
        if name not in _TAKING_VALUES:
            return NotImplemented
        site = callers_site()
        passing = unknown.answer_that_passes(name, site)
        self.report([(unknown.needed if passing is None else unknown.assumed)(cause, site)])
        return passing

    def called(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if function is torch.Tensor.data_ptr and is_plain(tensor := args[0]):
            line = callers_site().name
            self._calls_by_line[line] += 1
            call = f", call {count}" if (count := self._calls_by_line[line]) > 1 else ""
            name = f"(the data_ptr() of {line}{call})"
            self._addressed[tensor.untyped_storage()] = name, tensor.dtype
        elif function in _RESTRIDING and is_plain(result) and 0 in result.stride():
            self._restrided[result] = True
        self.report(self.outputs.called(function, args, kwargs, result))

    def operate(self, operation: Operation) -> Any:
        cause = self.unknown.cause(operation.reads) or self._too_long_to_fill(operation)
        if cause and operation.needs_values:
            self.report([unknown.needed(cause, callers_site())])
        kept = self._keep(operation)
        try:
            result = operation.allocate() if cause else operation.run()
        except NotImplementedError:  # PyTorch cannot tell the results' shapes without values
            self.report([unknown.needed(cause, callers_site())] if cause else [])
            raise
        written = [*filter(is_plain, operation.writes(result))]
        if kept:
            kept.wrote = written
        for tensor in written:
            if cause:
                self.lose(tensor, cause)
            elif self.unknown:
                self.unknown.overwritten(tensor)
            self.outputs.overwritten(tensor)
        self.report(self.history.operated(operation, written))
        return result

    def _too_long_to_fill(self, operation: Operation) -> str | None:
        if self.most_filled and operation.gpu is not None and _FILLING.fullmatch(operation.name):
            filled = operation.allocate()
            if filled.is_floating_point() and filled.nbytes > self.most_filled:
                return f"{operation.name} was too large to run; make that tensor beforehand"
        return None

    def made(self, storages: Iterable[object]) -> None:
        for storage in storages:
            self.history.not_yet_saved(storage)

    def within_reach(self, tensor: torch.Tensor) -> torch.Tensor:
        """What a kernel may access through an argument: as a rule, only its own elements.

        A stride that is set to 0 by hand leaves that axis for the kernel to index, as in a gather.
        """
        if self._restrided and tensor in self._restrided:
            return whole_storage(tensor.untyped_storage(), tensor.dtype)
        return tensor

    def addressed(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each whole storage whose `data_ptr()` the program has taken, with a name for it."""
        for storage, (name, dtype) in list(self._addressed.items()):
            yield name, whole_storage(storage, dtype)

    def tensor_at(self, address: int) -> tuple[str, torch.Tensor] | None:
        """The whole storage that holds an address, if the program took its `data_ptr()`."""
        for name, whole in self.addressed():
            if 0 <= address - whole.data_ptr() < whole.nbytes:
                return name, whole
        return None
