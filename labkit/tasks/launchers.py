"""Tasks whose answer is a launcher: what it returns, and whether its own kernels did the work."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import triton

from labkit import sim
from labkit.tasks import faults
from labkit.tasks.judging import CodeTask, parameters, quietly
from labkit.tasks.task import Verdict
from labkit.tasks.trials import Attempt, Trial

_LARGEST_BLOCK = 2**15  # lanes
_MOST_LAUNCHES = 100
_ONLY_FILLING = "Your kernel must do the work, and PyTorch may only make and fill tensors."


@dataclass(repr=False)
class LauncherTask(CodeTask):
    """A task whose answer is a launcher: the function that picks the grid, blocks and strides."""

    schedules: int = 2

    IDLE = "nothing is launched or returned"
    CHOOSES_BLOCKS = True

    def judge(self, launcher: Any) -> Verdict:
        """Call `launcher` on awkward inputs, with every configuration, and estimate its time."""
        names = parameters(self.answer)
        try:
            inspect.signature(launcher).bind(*names)
        except (TypeError, ValueError):
            launcher = None
        if launcher is None or isinstance(launcher, triton.KernelInterface):
            return Verdict("signature", f"✗ Pass a plain function of ({', '.join(names)}).")
        with sim.as_now_defined(launcher):
            return self._try_all(launcher)

    def _call(self, answer: Any, trial: Trial, arguments: Sequence[Any]) -> Any:
        return answer(*arguments)

    def _refusal(self, answer: Any, trial: Trial) -> Verdict | None:
        if not trial.long:
            return None
        survey = _Survey(sim.Options(winner=""))
        with suppress(Exception), quietly(), survey:  # the real run reports any other error
            self._on_gpu(answer, trial)
        return survey.refusal

    def _fault(self, attempt: Attempt) -> Verdict | None:
        if (fault := _in_result(attempt)) is not None:
            return fault
        problem = next(_work_by_others(attempt), None)
        return Verdict("rule", f"The values are right, but {problem}") if problem else None


class _Survey(sim.Session):
    """Runs nothing, and stops at what would take the checker minutes, and a GPU far too long."""

    refusal: Verdict | None = None
    _launches = 0

    def launch(self, kernel: Any, grid: Any, arguments: dict[str, Any]) -> Any:
        self._launches += 1
        if self._launches > _MOST_LAUNCHES:
            problem = f"It makes over {_MOST_LAUNCHES} launches. Let the grid cover the input."
            self.refusal = Verdict("rule", problem)
        for name in (each.name for each in kernel.params if each.is_constexpr):
            size = arguments.get(name)
            if isinstance(size, int) and size > _LARGEST_BLOCK and size.bit_count() == 1:
                self.refusal = Verdict(
                    "compile",
                    f"{name} is {size:,}, and no program can hold such a block. Keep it to a few "
                    "thousand, and cover a long input with more programs or with a loop.",
                )
        if self.refusal is not None:
            raise ValueError(self.refusal.message)


def _in_result(attempt: Attempt) -> Verdict | None:
    result, expected = attempt.trace.result, attempt.trial.result
    assert expected is not None
    if not isinstance(result, torch.Tensor):
        got = "nothing" if result is None else f"a {type(result).__name__}"
        return Verdict("wrong", f"The launcher returns {got}. End it by returning the output.")
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        got, wanted = (f"{each.dtype} of shape {tuple(each.shape)}" for each in (result, expected))
        return Verdict("wrong", f"The result is {got}, and should be {wanted}.")
    changed = {_memory(access.buffer.tensor) for access in attempt.writes if access.offsets.size}
    changed |= {_memory(each) for step in attempt.trace.operations for each in step.wrote}
    for position, tensor in attempt.trial.tensors.items():
        if _memory(tensor) in changed:
            problem = f"The launcher changes {attempt.names[position]}, which is an input."
            return Verdict("input changed", problem)
    if result.numel() and attempt.reuses_result:
        return Verdict(
            "wrong",
            "The launcher returns memory that an earlier call wrote too, so each call spoils the "
            "last one's result. Make a new output in every call.",
        )
    if result.numel() and not faults.written(result, attempt.writes).any():
        problem = "No kernel writes the tensor that the launcher returns."
        if not attempt.accesses and attempt.trace.launches:
            return Verdict("rule", f"{problem} Does the grid round up, with triton.cdiv?")
        return Verdict("rule", f"{problem} {_ONLY_FILLING}")
    return faults.in_values("result", result.detach(), expected, attempt, None, True)


def _work_by_others(attempt: Attempt) -> Iterator[str]:
    if not (attempt.tunes or attempt.trial.is_vast):  # tuning copies tensors of its own accord
        yield from _work_on_the_host(attempt)
    read = {access.buffer.address for access in attempt.accesses if access.kind == "load"}
    for position, tensor in attempt.trial.tensors.items():
        if attempt.trace.result.numel() and tensor.numel() and tensor.data_ptr() not in read:
            name = attempt.names[position]
            yield f"no kernel reads {name} where it lies. Pass it as it is, with no copy."


def _work_on_the_host(attempt: Attempt) -> Iterator[str]:
    """The host may look at data, as an assertion does, but what it works out must go no further."""
    trace = attempt.trace
    data = set(map(_memory, attempt.trial.tensors.values()))  # and later what kernels have written
    filled: set[object] = set()  # by PyTorch, from no data
    computed: dict[object, str] = {}  # by PyTorch from data, and how
    for number, launch in enumerate([*trace.launches, None]):
        for step in (each for each in trace.operations if each.launches == number):
            reads, wrote = set(map(_memory, step.reads)), set(map(_memory, step.wrote))
            if reads & (data | computed.keys()):
                how = f"PyTorch's {step.name} does part of the work. {_ONLY_FILLING}\n{step.site}"
                computed |= dict.fromkeys(wrote, how)
            elif reads <= filled:
                filled |= wrote
        if launch is None:
            break
        for buffer in launch.buffers:
            tensor, accesses = buffer.tensor, [a for a in launch.accesses if a.buffer is buffer]
            memory, kinds = _memory(tensor), {a.kind for a in accesses if a.offsets.size}
            if memory in computed and kinds - {"store"}:
                yield computed[memory]
            elif memory in computed and faults.written(tensor, accesses).all():
                del computed[memory]
            elif kinds - {"load"}:
                data.add(memory)
            elif kinds and memory not in data | filled and _has_many_floats(tensor):
                yield f"{buffer.name} was worked out on the host. {_ONLY_FILLING}"
    if _memory(trace.result) in computed:
        yield computed[_memory(trace.result)]


def _memory(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage()


def _has_many_floats(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.min() < tensor.max())
