"""A setting's counts in a few lines, and what differs between two settings."""

from collections import defaultdict
from collections.abc import Iterator

from labkit import sim
from labkit._tables import as_text, counted
from labkit.bench.report import microseconds
from labkit.sim.cards import SECTOR
from labkit.sim.profile import Profile
from labkit.sim.profile.requests import Line

_MOST_ROWS = 4
_NAME = 15  # characters in the first column, beyond which the table would wrap
_COLUMNS = "requests", "sectors", "distinct", "wanted", "vector"
_NOTICED = 1.03  # a time must change by this factor to be worth a mention


def _traffic(lines: list[Line]) -> dict[str, str]:
    requests, sectors = sum(x.requests for x in lines), sum(x.sectors for x in lines)
    distinct = sum(line.distinct for line in lines)
    wanted = sum(line.bytes for line in lines) / (SECTOR * sectors)
    vector = max(lines, key=lambda line: line.bytes).vector_bytes
    figures = f"{requests:,}", f"{sectors:,}", f"{distinct:,}", f"{wanted:.0%}", f"{vector} B"
    return dict(zip(_COLUMNS, figures, strict=True))


def summary(profile: Profile) -> str:
    fit = profile.occupancy
    text = [
        f"{profile.kernel}, {profile.arch}: "
        f"{counted(profile.programs, 'program')} of {counted(fit.warps, 'warp')}"
    ]
    groups = defaultdict(list)
    for line in profile.lines:
        if line.sectors:
            groups[f"{line.kind} {line.argument}"].append(line)
    largest = sorted(groups, key=lambda name: -sum(line.sectors for line in groups[name]))
    rows = {name: lines for name, lines in groups.items() if name in largest[:_MOST_ROWS]}
    if others := [line for name in largest[_MOST_ROWS:] for line in groups[name]]:
        rows["the others"] = others
    if rows:
        labels = {name: name if len(name) <= _NAME else f"{name[: _NAME - 1]}…" for name in rows}
        body = ([labels[name], *_traffic(lines).values()] for name, lines in rows.items())
        text.append(as_text(["", *_COLUMNS], body, left=1, gap=" "))
    if profile.apart:
        moved = sum(line.bytes for line in profile.apart)
        text.append(f"The TMA moves {moved:,} bytes, with no requests.")
    facts = _facts(profile)
    if profile.atomics:
        text.append(
            f"Global atomics: {facts['global atomics']}, with up to {facts['longest queue']} on "
            "one address."
        )
    if profile.bins:
        text.append(f"Bank conflicts at shared bins: {facts['bank conflicts']}.")
    limit = "" if fit.limited_by == "programs" else f", limited by {fit.limited_by}"
    text.append(
        f"{fit.registers} registers a thread, {fit.spills:,} bytes spilled, {fit.shared:,} bytes "
        f"shared. Room for {counted(fit.programs_per_sm, 'program')} per SM{limit}."
    )
    return "\n".join(text)


def _facts(profile: Profile) -> dict[str, str]:
    fit = profile.occupancy
    counts = {
        "global atomics": sum(line.atomics for line in profile.atomics),
        "longest queue": max((line.longest_queue for line in profile.atomics), default=0),
        "bank conflicts": sum(line.bank_conflicts for line in profile.bins),
        "bytes spilled": fit.spills,
        "bytes shared": fit.shared,
    }
    return {name: f"{count:,}" for name, count in counts.items()}


def count_changes(before: Profile, after: Profile) -> Iterator[str]:
    """A line each for the loads, the stores and the rest, with only the figures that differ."""
    for kind in ("load", "store"):
        old, new = ([x for x in p.lines if x.kind == kind and x.sectors] for p in (before, after))
        moved = [
            *_differences(_totals(old), _totals(new)),
            *_differences(_vectors(old), _vectors(new)),
        ]
        if moved:
            yield f"{kind}s: {', '.join(moved)}"
    if moved := _differences(_facts(before), _facts(after)):
        yield ", ".join(moved)


def _differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [
        f"{name} {old[name]} → {new[name]}" for name in new if old.get(name, new[name]) != new[name]
    ]


def _totals(lines: list[Line]) -> dict[str, str]:
    figures = _traffic(lines) if lines else {"requests": "0"}
    return {name: figure for name, figure in figures.items() if name != "vector"}


def _vectors(lines: list[Line]) -> dict[str, str]:
    """Each tensor's own widths. Those of different tensors are never to be compared."""
    widths = defaultdict(set)
    for line in lines:
        widths[f"{line.argument}'s vector"].add(line.vector_bytes)
    return {name: f"{' and '.join(map(str, sorted(each)))} B" for name, each in widths.items()}


def estimate_changes(before: sim.Estimate, after: sim.Estimate) -> Iterator[str]:
    """How the estimate moved, and with it the limits that were or are the binding one."""
    assert before.microseconds and after.microseconds and before.limited_by and after.limited_by
    total = _moved(before.microseconds, after.microseconds)
    estimate = f"estimate {total or 'much the same'}"
    if before.limited_by == after.limited_by:
        yield f"{estimate}, still limited by {after.limited_by}"
    else:
        yield from (estimate, f"limited by {before.limited_by} → {after.limited_by}")
    names = [*dict.fromkeys([before.limited_by, after.limited_by])]
    if total:  # the limit that moved most explains a change that leaves the binding one alone
        every = [*before.limits, *after.limits]
        names.append(
            max(every, key=lambda n: abs(after.limits.get(n, 0) - before.limits.get(n, 0)))
        )
    moves = {name: _moved(before.limits.get(name, 0), after.limits.get(name, 0)) for name in names}
    if text := ", ".join(f"{name} {move}" for name, move in moves.items() if move):
        yield text


def measured_change(before: float, after: float) -> str:
    return f"measured {_moved(before, after) or 'much the same'}"


def _moved(old: float, new: float) -> str:
    is_noticed = max(old, new) > _NOTICED * min(old, new)
    return f"{microseconds(old)} → {microseconds(new)} µs" if is_noticed else ""
