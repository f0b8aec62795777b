"""`labkit.compare`: whether a launcher agrees with its reference, and if not, why."""

import html
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from labkit.sim.comparing import calls, evidence, patterns, picture, suspects, tolerance
from labkit.sim.comparing.calls import Call, Outcome
from labkit.sim.findings import GIVING_UP, Finding, first_of_each
from labkit.sim.flow.story import Story
from labkit.sim.internals.fake_gpu import unseen
from labkit.sim.memory import Index, Mask, element
from labkit.sim.source import Site

_SHOWN = 3  # suspects


def compare(
    launcher: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Any,
    backward: bool = False,
    names: Sequence[str] = (),
    **options: Any,
) -> "Comparison":
    """Run both on copies of the inputs, on a fake GPU and with all of `labkit.check`'s checks.

    Their results may be tensors or tuples of them, or be written into the inputs. Each autotune
    configuration is compared. The result is true if all agree, and prints as a report.

    Args:
        backward: Compare the gradients of the inputs too: of those that require one, or else of
            all that are floats.
        names: What the report is to call the inputs. By default, the launcher's parameters.
        options: Those of `labkit.sim.Options`, such as `arch` and `seed`.
    """
    ours, theirs = calls.pair(launcher, reference, inputs, names, backward, options)
    if (expected := theirs.run()).trace.exception:
        raise expected.trace.exception
    comparison = Comparison(ours, theirs, expected)
    named = (launch.configuration for launch in comparison.trace.launches)
    configurations = [*dict.fromkeys(filter(None, named))]
    if len(configurations) > 1 and not comparison.has_failed:
        each = {name: Comparison(ours.winning(name), theirs, expected) for name in configurations}
        wrong = [name for name in configurations if not each[name]]
        if wrong:
            comparison = each[wrong[0]]
            comparison.wrong_configurations = wrong if len(wrong) < len(each) else []
    return comparison


class Comparison:
    """True if the results agree. If not, the reasons are worked out when they are first asked for.

    Attributes:
        trace: That of the launcher's run.
        findings: Its errors and warnings, and what was not checked.
        name: That of the first result that is wrong, such as "result" or "x.grad", or else None.
        wrong: Which of that one's elements are.
        wrong_configurations: The autotune configurations that are wrong, if others are right.
    """

    def __init__(self, call: Call, reference: Call, expected: Outcome) -> None:
        self._call, self._reference, self._expected = call, reference, expected
        self._outcome = outcome = call.run()
        self.trace = outcome.trace
        self.findings = [f for f in first_of_each(self.trace.all_findings) if f.severity != "note"]
        self.wrong_configurations: list[str] = []
        self.name: str | None = None
        self.wrong: Mask = np.zeros(0, bool)
        self._mismatch = ""
        if self.trace.exception and not self.has_failed:
            raise self.trace.exception
        with unseen():
            self._pairs = {} if self.has_failed else calls.matched(outcome, expected)
            self._all_wrong = {name: self._judge(name) for name in self._pairs}
        self._all_wrong = {name: wrong for name, wrong in self._all_wrong.items() if wrong.any()}
        self.name, self.wrong = next(iter(self._all_wrong.items()), (None, self.wrong))

    def _judge(self, name: str) -> Mask:
        actual, expected = self._values(name)
        if actual is None or expected is None or actual.shape != expected.shape:
            got, wanted = ("missing" if t is None else tuple(t.shape) for t in (actual, expected))
            self._mismatch = self._mismatch or f"The shape of {name} is {got}, and not {wanted}."
            return np.ones((), bool)
        key = self._pairs[name][1]
        return tolerance.outside(actual, self._outcome, self._reference, self._expected, key)

    def _values(self, name: str) -> tuple[Any, Any]:
        ours, theirs = self._pairs[name]
        return self._outcome.results.get(ours), self._expected.results.get(theirs)

    @property
    def _failures(self) -> list[Finding]:
        return [f for f in self.findings if f.severity == "error" or f.kind in GIVING_UP]

    @property
    def has_failed(self) -> bool:
        """Whether a launch had an error or could not be run, so that nothing was compared."""
        return bool(self._failures)

    def __bool__(self) -> bool:
        return not self.has_failed and self.name is None

    @cached_property
    def index(self) -> Index | None:
        """The first wrong element. One that nothing wrote comes before any other."""
        if self.name is None or self._mismatch:
            return None
        unwritten = self.wrong & (self._writers.programs < 0)
        return tuple(np.argwhere(unwritten if unwritten.any() else self.wrong)[0].tolist())

    @cached_property
    def _writers(self) -> patterns.Writers:
        with unseen():
            return patterns.writers_of(self._values(self.name or "")[0], self.trace)

    @cached_property
    def _second_run(self) -> Outcome:
        return self._call.run(keeps_values=True)

    @cached_property
    def _evidence(self) -> list[evidence.Evidence]:
        """On the first wrong element and on two more, since one alone may be a special case."""
        if self.name is None or self.index is None:
            return []
        (ours, theirs), wrong = self._pairs[self.name], np.argwhere(self.wrong)
        others = (tuple(wrong[int(share * (len(wrong) - 1))].tolist()) for share in (0.55, 1))
        found = [
            evidence.gather(self._second_run, ours, self._reference, theirs, index, self.wrong)
            for index in dict.fromkeys([self.index, *others])
        ]
        if fault := self._ignored_strides(self.name):
            return [evidence.Evidence(each.outcome, each.index, each.flow, fault) for each in found]
        return found

    def _ignored_strides(self, name: str) -> evidence.Fault | None:
        actual, expected = self._values(name)
        with unseen():
            if not patterns.is_stored_as_contiguous(actual, expected, self._writers):
                return None
        return evidence.Fault(
            "misplaced",
            f"The right values are stored as if {name} were contiguous, but its strides are "
            f"{actual.stride()}. Store by those, or make it with torch.empty(shape): "
            "torch.empty_like copies its input's strides.",
        )

    @cached_property
    def suspects(self) -> list[Site]:
        """The lines that may have made the wrong result, likeliest first."""
        if not self._evidence:
            return [finding.site for finding in self._failures if finding.site]
        return suspects.rank(self._evidence, self.findings, self._relation)

    @cached_property
    def _relation(self) -> patterns.Relation | None:
        with unseen():
            actual, expected = self._values(self.name or "")
            return patterns.relation(actual, expected, self.wrong, self._writers)

    def explain(self, index: int | Index | None = None, name: str | None = None) -> Story:
        """How an element of the result of that `name` came to be; by default, the first wrong."""
        if not self._pairs:
            raise ValueError("the launcher has no result to explain; print this to see why")
        name = name or self.name or next(iter(self._pairs))
        if name not in self._pairs:
            raise ValueError(f"name={name!r} must be one of {', '.join(self._pairs)}")
        tensor = self._second_run.results[self._pairs[name][0]]
        if index is None:
            index = self.index if name == self.name and self.index else (0,) * tensor.ndim
        return self._second_run.trace.explain(index, tensor)

    def diagnosis(self) -> str:
        """The lines of the report on the first wrong element's inputs, and on the suspects."""
        if not self._evidence:
            return ""
        found = next((each for each in self._evidence if each.names_a_fault), self._evidence[0])
        lines = [f"  {line}" for line in found.lines()]
        if lines:
            other = "" if found.index == self.index else f", for element {list(found.index)}"
            lines.insert(0, f"From what{other}:")
        if self.suspects:
            has_a_clue = found.names_a_fault or self._relation
            lines.append("Which line, likeliest first:" if has_a_clue else "Its last steps:")
        return "\n".join([*lines, *map(str, self.suspects[:_SHOWN])])

    def __repr__(self) -> str:
        notes = [f"{each.severity} [{each.kind}]: {each}" for each in self.findings]
        if self.has_failed:
            return "\n\n".join(["✗ The results were not compared.", *notes])
        if self.name is None:
            names = ", ".join(self._pairs)
            return "\n\n".join([f"✓ The launcher agrees with the reference on {names}.", *notes])
        if self.index is None:
            return "\n\n".join([f"✗ {self._mismatch}", *notes])
        lines = [*self._summary(self.name, self.index), self.diagnosis()]
        lines.append("labkit.compare(...).explain() shows each line's values.")
        return "\n\n".join(["\n".join(lines), *notes])

    def _summary(self, name: str, index: Index) -> list[str]:
        count, size = int(self.wrong.sum()), self.wrong.size
        share = f" in {count:,} of {size:,} elements ({count / size:.0%})" if size > 1 else ""
        lines = [f"✗ {name} is wrong{share}."]
        if others := [each for each in self._all_wrong if each != name]:
            lines[0] += f" Also wrong: {', '.join(others)}."
        if right := [each for each in self._pairs if each not in self._all_wrong]:
            lines[0] += f" Right: {', '.join(right)}."
        if self.wrong_configurations:
            lines.append(f"Only with the configuration {'; or '.join(self.wrong_configurations)}.")
        if size > 1:
            lines.append(f"Where: {patterns.where(name, self.wrong, self._writers)}.")
        if self._relation:
            lines.append(f"How: {self._relation.text}.")
        with unseen():
            got, wanted = (_number(each[index]) for each in self._values(name))
        return [*lines, f"{element(name, index)} is {got}, and should be {wanted}."]

    def _repr_html_(self) -> str:
        text = f"<pre>{html.escape(repr(self))}</pre>"
        has_map = self.index is not None and self.wrong.size > 1
        return text + picture.error_map(self.wrong, self._writers.programs) if has_map else text


def _number(value: torch.Tensor) -> str:
    return f"{value.item():.7g}" if value.is_floating_point() else str(value.item())
