"""Tasks whose answer is a kernel or a launcher, and the one loop that judges both."""

import contextvars
import inspect
import io
import math
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self
from weakref import WeakSet

import torch
import triton

from labkit import sim
from labkit.tasks import faults, syntax
from labkit.tasks.rules import Rule
from labkit.tasks.scorecard import Scorecard
from labkit.tasks.task import Task, Verdict, listing
from labkit.tasks.trials import Attempt, Rng, Trial, Trials
from labkit.ui.text import Markdown, describe

_SCHEDULES: tuple[dict[str, Any], ...] = (
    {"seed": 0, "undefined": faults.HUGE},
    {"seed": 1, "undefined": torch.nan, "resident": 1, "shuffle": True},
    {"seed": 2, "undefined": -faults.HUGE, "resident": 3, "shuffle": True},
    {"seed": 3, "resident": 2, "shuffle": True},
    {"seed": 4, "shuffle": True},
)
_NOT_TUNED = "\nThis task sets the launch, so only the kernel under @triton.jit was checked."
_MAX_STEPS = 50_000  # every trial is small, so a kernel that needs more is stuck
_LONG_RUN = 300  # accesses: a trial that takes more is run on one schedule only
_FARTHEST = 2**16  # lanes: the longest that `Rng.long` makes an input
# A long trial runs whole if it is within these limits, which take about half a second.
_LONG_STEPS, _LONG_LANES = 1_500, 2**21
_OUR_KERNELS = tuple(str(Path(__file__).parents[1] / folder) for folder in ("ops", "lessons"))
# Memory that answers have used. One that keeps some between calls finds it on each new fake GPU.
_used: WeakSet[torch.UntypedStorage] = WeakSet()


@dataclass(repr=False)
class CodeTask(Task):
    """The reader's answer takes the same arguments as the model `answer`.

    `trials` come smallest first, and each runs on as many `schedules`. The `rules` are on
    technique. The `helpers` are the jitted functions that the solution shows with the answer.
    """

    answer: Any
    trials: Callable[[Rng], Trials]
    hints: Sequence[str]
    rules: Sequence[Rule] = ()
    helpers: Sequence[Any] = ()
    lent: Sequence[Any] = ()  # the only ones of labkit's jitted functions that an answer may run
    schedules: int = 3
    waits: bool = False  # whether programs wait for each other
    real: Callable[[Rng], Trial] | None = None  # an input of a real size, for the scorecard
    explain: Callable[[Attempt, Verdict], Verdict] | None = None  # puts a fault in the task's terms

    IDLE: ClassVar[str]  # what is said of an answer that does nothing
    CHOOSES_BLOCKS: ClassVar[bool] = False  # whether the grid and the block sizes are the reader's

    def __post_init__(self) -> None:
        self.name = self.trials.__name__
        self._model: sim.Estimate | None = None  # the model answer's, once it has been needed

    @classmethod
    def of(cls, answer: Any, *hints: str, **options: Any) -> Callable[[Any], Self]:
        """A decorator that turns a function which yields trials into the task of its name."""
        return lambda trials: cls(answer, trials, hints, **options)

    def solution(self) -> Markdown:
        """One right answer."""
        return listing(self.name, self.answer, self.helpers)

    def scored_trial(self) -> Trial:
        """The trial with blocks of a real size: the one that is marked so, or else the last."""
        trials = [trial for trial in self.trials(Rng(0)) if not trial.long]
        return next((trial for trial in trials if trial.scored), trials[-1])

    @abstractmethod
    def _call(self, answer: Any, trial: Trial, arguments: Sequence[Any]) -> Any:
        """Run the answer on the trial's arguments, or on copies of them."""

    @abstractmethod
    def _fault(self, attempt: Attempt) -> Verdict | None:
        """What is wrong with the outputs of an attempt that ran to its end."""

    def _refusal(self, answer: Any, trial: Trial) -> Verdict | None:
        """What is wrong before anything has run."""
        return None

    def _try_all(self, answer: Any) -> Verdict:
        """Fail at the first fault. A broken rule is held back, since a wrong value matters more."""
        rngs = [Rng(seed, whole=seed != 1) for seed in range(self.schedules)]
        winners: dict[str, None] = {}  # every autotune configuration so far, in order
        firsts: dict[int, Attempt] = {}  # by shape, the first attempt that did not tune
        broken = None
        for shape, variants in enumerate(zip(*map(self.trials, rngs), strict=True)):
            if (fault := self._refusal(answer, variants[0])) is not None:
                return faults.on_input(fault, variants[0].describe(self._names(answer)))
            for attempt in self._attempts(answer, variants, winners):
                if not firsts and self._does_nothing(attempt):
                    return Verdict("unsolved", f"Not solved yet: {self.IDLE}.")
                partly = faults.in_sample, self._borrowed, faults.too_few_programs
                whole = faults.raised, self._borrowed, self._fault, faults.lucky
                for find in partly if attempt.is_partial else whole:
                    if (fault := find(attempt)) is not None:
                        fault = self.explain(attempt, fault) if self.explain else fault
                        return faults.in_full(fault, attempt)
                if broken is None and not attempt.is_partial:
                    broken = faults.broken(self.rules, attempt)
                if not attempt.tunes:
                    firsts.setdefault(shape, attempt)
            for rng in rngs:
                rng.reach = _reach(firsts[0])
        return self._score(answer, len(firsts)) if broken is None else broken

    def _borrowed(self, attempt: Attempt) -> Verdict | None:
        """labkit's own code may not do the work, whether it is launched or called in a kernel."""
        lent = {sim.jit_function(function).__name__ for function in self.lent}
        ran: dict[str, Sequence[Any]]
        ran = {"kernels": attempt.accesses, "launchers": attempt.trace.launches}
        for kind, events in ran.items() if attempt.answer is not self.answer else ():
            for site in (event.site for event in events):
                if site and site.file.startswith(_OUR_KERNELS) and site.function not in lent:
                    problem = f"{site.function} is one of labkit's {kind}"
                    return Verdict("rule", f"{problem}. This task asks for your own.")
        return None

    def _attempts(
        self, answer: Any, variants: Sequence[Trial], winners: dict[str, None]
    ) -> Iterator[Attempt]:
        """One shape on each schedule. An answer that tunes runs again with each configuration."""
        for trial, schedule in zip(variants, _SCHEDULES, strict=False):
            tunes = trial is variants[0] and not (trial.long or trial.is_vast)
            yield (first := self._attempt(answer, trial, None if tunes else "", **schedule))
            winners.update(dict.fromkeys(first.configurations))
            for winner in winners if trial is variants[0] or self.waits else ():
                if tunes or [winner] != first.configurations:
                    yield self._attempt(answer, trial, winner, **schedule)
            if trial.long or (len(first.accesses) > _LONG_RUN and not self.waits):
                return

    def _names(self, answer: Any) -> list[str]:
        """A kernel's arguments go by the reader's names, and a launcher's by the task's."""
        return parameters(answer if isinstance(answer, triton.JITFunction) else self.answer)

    def _on_gpu(self, answer: Any, trial: Trial) -> Any:
        """Run the answer, with the trial's tensors on the fake GPU that is open."""
        session = sim.current()
        assert session
        session.takes_all = True  # a launcher's own simulation would run a large input whole
        kept = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in _used]
        for tensor in (*trial.tensors.values(), *kept):
            sim.put_on_fake_gpu(tensor)
        return self._call(answer, trial, trial.arguments)

    def _attempt(self, answer: Any, trial: Trial, winner: str | None, **options: Any) -> Attempt:
        given = trial.describe(names := self._names(answer))
        for position, output in trial.outputs.items():
            if output.start is None:
                trial.arguments[position].copy_(torch.tensor(options.get("undefined", torch.nan)))
        if trial.together:
            options["resident"] = math.prod(trial.grid)
        options |= {"winner": winner, "max_steps": _MAX_STEPS, "allows_cpu": False}
        outputs = () if trial.is_vast else trial.outputs
        starts = {position: trial.arguments[position].clone() for position in outputs}

        def compare(position: int | None) -> sim.Comparison | None:
            def output_of(function: Any, *arguments: Any) -> Any:
                result = self._call(function, trial, arguments)
                return result if position is None else arguments[position]

            if trial.long or trial.is_vast:
                return None
            arguments = list(trial.arguments)
            for i, start in starts.items():
                layout = arguments[i].shape, arguments[i].stride()
                arguments[i] = start.new_empty_strided(*layout).copy_(start)
            ours, model = partial(output_of, answer), partial(output_of, self.answer)
            with quietly():
                comparison = sim.compare(ours, model, *arguments, names=names, **options)
            is_of_use = comparison.name == "result" and comparison.index is not None
            return comparison if is_of_use else None

        # A launcher's calls to PyTorch are kept, to tell whose work the result is.
        more: dict[str, Any] = {"keeps_values": not (trial.grid or trial.is_vast)}
        if trial.long:  # a sample of programs that wait for each other shows little, so more run
            steps = _LONG_STEPS * (4 if self.waits else 1)
            more |= {"samples": True, "max_steps": steps, "max_lanes": _LONG_LANES}
        with quietly() as printed:
            trace = sim.run(partial(self._on_gpu, answer, trial), max_record=None, **options | more)
        reused = torch.is_tensor(trace.result) and trace.result.untyped_storage() in _used
        used = {b.tensor.untyped_storage() for launch in trace.launches for b in launch.buffers}
        _used.update(used - {tensor.untyped_storage() for tensor in trial.tensors.values()})
        return Attempt(
            answer, trial, names, given, winner, trace, printed.getvalue(), reused, compare
        )

    def _does_nothing(self, first: Attempt) -> bool:
        """Whether the answer is a stub: it has no effect on the smallest trial, nor a large one."""

        def is_idle(attempt: Attempt) -> bool:
            trace = attempt.trace
            return trace.exception is None and trace.result is None and not attempt.accesses

        return is_idle(first) and is_idle(self._attempt(first.answer, self.scored_trial(), None))

    def _score(self, answer: Any, shapes: int) -> Verdict:
        right = f"✓ Right on {shapes} shapes under several schedules, and it compiles for an H100."
        if self.real is None:
            return Verdict("passed", right, efficient=True)
        trial = self.real(Rng(0))
        given = trial.describe(self._names(answer)).partition("\n")[0]
        try:
            estimate = self._estimate(answer, trial)
        except Exception as error:  # a real size is one that the task allows
            return faults.on_input(Verdict("error", describe(error)), given)
        if not estimate.launches:
            return faults.on_input(Verdict("rule", "No kernel is launched."), given)
        self._model = self._model or self._estimate(self.answer, trial)
        if unknown := estimate.unknown or self._model.unknown:
            return Verdict("passed", f"{right}\n{unknown}")
        card = Scorecard(estimate, self._model, given, self.CHOOSES_BLOCKS)
        return Verdict("passed", f"{right}\n{card}", efficient=card.is_efficient, scorecard=card)

    def _estimate(self, answer: Any, trial: Trial) -> sim.Estimate:
        with quietly():
            return sim.estimate(partial(self._on_gpu, answer, trial))


class KernelTask(CodeTask):
    """A task whose answer is one kernel, which each trial launches."""

    IDLE = "the kernel touches no memory"

    def judge(self, kernel: Any) -> Verdict:
        """Run `kernel` on awkward inputs under several schedules, and estimate its time."""
        is_bare = isinstance(kernel, triton.JITFunction)
        try:
            kernel = sim.jit_function(kernel)
        except TypeError:
            return Verdict("signature", "✗ Pass the kernel itself, decorated with @triton.jit.")
        params = self.answer.params
        if [p.is_constexpr for p in kernel.params] != [p.is_constexpr for p in params]:
            wanted = (f"{p.name}: tl.constexpr" if p.is_constexpr else p.name for p in params)
            message = f"✗ Keep the kernel's arguments as they were: ({', '.join(wanted)})."
            return Verdict("signature", message)
        with sim.as_now_defined(kernel):
            verdict = self._try_all(kernel)
        if verdict.passed:
            return verdict if is_bare else replace(verdict, message=verdict.message + _NOT_TUNED)
        if syntax.has_blanks(kernel):
            return Verdict("unsolved", "Not solved yet: put your code in place of each `...`.")
        if problem := syntax.missing_store(kernel, is_idle=verdict.cause == "unsolved"):
            return Verdict("unwritten", f"✗ {problem}")
        return replace(verdict, message=verdict.message + syntax.advice_on_brackets(kernel))

    def _call(self, answer: Any, trial: Trial, arguments: Sequence[Any]) -> None:
        context = contextvars.copy_context()  # which leaves the reader's own allocator alone
        context.run(triton.set_allocator, _allocate)
        context.run(answer[trial.grid], *arguments)

    def _fault(self, attempt: Attempt) -> Verdict | None:
        return faults.in_outputs(attempt)


@contextmanager
def quietly() -> Iterator[io.StringIO]:
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()) as printed:
        yield printed


def parameters(function: Any) -> list[str]:
    return list(inspect.signature(getattr(function, "fn", function)).parameters)


def _allocate(size: int, *_: object) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _reach(attempt: Attempt) -> int:
    """The most lanes that one program used on one argument, masked ones included."""
    lanes: Counter[tuple[int, str]] = Counter()
    for access in attempt.accesses:
        lanes[access.program, access.argument] += access.offsets.size + access.masked
    return min(max(lanes.values(), default=0), _FARTHEST)
