"""An estimate, which shows itself as a report in a terminal and in a notebook."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from labkit._tables import Document, Table
from labkit.sim.estimating.causes import Cause
from labkit.sim.profile import Profile

_BAR = 30  # characters
_MINOR = 0.02  # a limit below this share of the first is left out of the report

# On kernels that the model was not developed on: the median factor between an estimate and its
# measurement, and the share that were within a factor of 1.25. A test holds both.
ERRORS = {"H100": (1.07, 0.90), "H200": (1.08, 0.87)}


@dataclass(frozen=True, repr=False, kw_only=True)
class _Timed(Document):
    card: str
    microseconds: float | None = None
    limits: Mapping[str, float] = field(default_factory=dict)  # the longest first
    causes: Mapping[str, Cause] = field(default_factory=dict)
    unknown: str = ""  # why there is no time, if there is none

    @property
    def limited_by(self) -> str | None:
        return next(iter(self.limits), None)

    @property
    def accuracy(self) -> str:
        if self.card not in ERRORS:
            return f"This is an estimate from published figures: the {self.card} is unmeasured."
        factor, share = ERRORS[self.card]
        return (
            f"This is an estimate. Tried against an {self.card}, half of such estimates were "
            f"within {factor - 1:.0%}, and {share:.0%} within a factor of 1.25."
        )

    def _parts(self) -> list[str | Table]:
        return [*self._body(), *[self.accuracy] * (not self.unknown)]

    def _body(self) -> list[str | Table]:
        raise NotImplementedError


def _us(time: float | None) -> str:
    return "unknown" if time is None else f"{time:,.{int(time < 10)}f} µs"


@dataclass(frozen=True, repr=False, kw_only=True)
class LaunchEstimate(_Timed):
    """One `kernel[grid](...)`. For an autotuned kernel it is the fastest configuration's."""

    kernel: str
    profile: Profile | None = None  # scaled up from the sample to the whole launch
    configuration: str | None = None
    ranking: Sequence["LaunchEstimate"] = ()  # every autotune configuration, the fastest first

    @staticmethod
    def fastest_of(configurations: Sequence["LaunchEstimate"]) -> "LaunchEstimate":
        ranking = sorted(configurations, key=lambda each: each.microseconds or float("inf"))
        # One that has no estimate may be the fastest of all.
        return replace(next((x for x in ranking if x.unknown), ranking[0]), ranking=ranking)

    def _body(self) -> list[str | Table]:
        name = f"{self.kernel} with {self.configuration}" if self.configuration else self.kernel
        if not (self.limited_by and self.profile):
            return [f"{name} has no estimate, because {self.unknown}"]
        longest, cause = self.limits[self.limited_by], self.causes[self.limited_by]
        rows = [
            [limit, _us(time).rjust(9), "█" * round(_BAR * time / longest)]
            for limit, time in self.limits.items()
            if time >= _MINOR * longest
        ]
        where = f"\n{cause.site}" if cause.site else ""
        ranking = _times("configuration", ((each.configuration, each) for each in self.ranking))
        remarks = [f"- {remark}" for remark in self.profile.remarks if remark.cost]
        return [
            f"{name}: about {_us(self.microseconds)} on {self.profile.occupancy.card.name}, "
            f"limited by {self.limited_by}.",
            Table(["limit", "alone".rjust(9), ""], rows),
            f"{cause.text}{where}\n{cause.cure}",
            *["\n".join(remarks)] * bool(remarks),
            *[ranking] * (len(self.ranking) > 1),
        ]


def _times(what: str, rows: Iterable[tuple[str | None, LaunchEstimate]]) -> Table:
    cells = [[name or "", _us(each.microseconds), each.limited_by or ""] for name, each in rows]
    return Table([what, "estimate", "limited by"], cells)


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate(_Timed):
    """All the Triton launches of a function, one after another."""

    launches: Sequence[LaunchEstimate]

    @staticmethod
    def of(launches: Sequence[LaunchEstimate], card: str, unknown: str = "") -> "Estimate":
        if not launches:
            unknown = unknown or "no Triton kernel was launched."
        if unknown := next((each.unknown for each in launches if each.unknown), unknown):
            reason = f"There is no estimate, because {unknown}"
            return Estimate(card=card, launches=launches, unknown=reason)
        limits = sum((Counter(each.limits) for each in launches), Counter[str]())
        return Estimate(
            card=card,
            launches=launches,
            microseconds=sum(each.microseconds or 0 for each in launches),
            limits=dict(limits.most_common()),
            causes={
                limit: max(launches, key=lambda each: each.limits.get(limit, 0)).causes[limit]
                for limit in limits
            },
        )

    def _body(self) -> list[str | Table]:
        if self.unknown:
            return [self.unknown]
        slowest = max(self.launches, key=lambda each: each.microseconds or 0)
        if len(self.launches) == 1:
            return slowest._body()
        return [
            f"{len(self.launches)} launches take about {_us(self.microseconds)} in all.",
            _times("launch", ((each.kernel, each) for each in self.launches)),
            *slowest._body(),
        ]
