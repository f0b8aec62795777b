"""Notices a `tl.constexpr` argument that keeps changing, so that a kernel keeps being compiled."""

from collections import defaultdict
from collections.abc import Iterator

from labkit.sim.findings import Finding
from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.record import LaunchRecord

_MANY = 6  # different values, besides the powers of two that a block size may take


class Constants:
    def __init__(self) -> None:
        self._seen: dict[object, set[float]] = defaultdict(set)  # by kernel and argument

    def remarks(self, launch: LaunchRecord) -> Iterator[Finding]:
        for name in (p.name for p in launch.kernel.params if p.is_constexpr):
            value, seen = launch.arguments[name], self._seen[launch.kernel.fn, name]
            is_odd = isinstance(value, float) or (isinstance(value, int) and value & (value - 1))
            if is_odd and value not in seen:
                seen.add(value)
                if len(seen) == _MANY:
                    site = first_line(launch.kernel)
                    text = (
                        f"{launch.name} is compiled again for each value of {name}, which is a "
                        f"tl.constexpr: {', '.join(map(str, sorted(seen)))} so far.\n{site}\n"
                        "Unless it sizes a block, pass it as a plain argument."
                    )
                    yield Finding("recompiles", text, site, name)
