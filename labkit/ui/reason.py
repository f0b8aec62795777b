"""Why a setting is as fast as it is: its profile in a few lines, and how two profiles differ."""

from collections import defaultdict

from labkit._tables import as_text, counted
from labkit.sim.cards import SECTOR
from labkit.sim.profile import Profile
from labkit.sim.profile.requests import Line

_MOST_ROWS = 4
_NAME = 19  # characters in the first column, beyond which the table would wrap
_COLUMNS = "requests", "sectors", "wanted", "vector"


def _traffic(lines: list[Line]) -> dict[str, str]:
    requests, sectors = sum(x.requests for x in lines), sum(x.sectors for x in lines)
    wanted = sum(line.bytes for line in lines) / (SECTOR * sectors)
    vector = max(lines, key=lambda line: line.bytes).vector_bytes
    figures = f"{requests:,}", f"{sectors:,}", f"{wanted:.0%}", f"{vector} B"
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
        f"shared. {counted(fit.programs_per_sm, 'program')} per SM{limit}."
    )
    return "\n".join(text)


def _facts(profile: Profile) -> dict[str, str]:
    fit = profile.occupancy
    counts = {
        "global atomics": sum(line.atomics for line in profile.atomics),
        "longest queue": max((line.longest_queue for line in profile.atomics), default=0),
        "bank conflicts": sum(line.bank_conflicts for line in profile.bins),
        "registers": fit.registers,
        "bytes spilled": fit.spills,
        "bytes shared": fit.shared,
        "programs per SM": fit.programs_per_sm,
        "programs": profile.programs,
    }
    return {name: f"{count:,}" for name, count in counts.items()}


def _total(profile: Profile, kind: str) -> dict[str, str]:
    lines = [line for line in profile.lines if line.kind == kind and line.sectors]
    return _traffic(lines) if lines else {"requests": "0"}


def changes(before: Profile, after: Profile) -> str:
    """A line each for the loads, the stores and the rest, with only the figures that differ."""
    groups = {
        "all loads: ": (_total(before, "load"), _total(after, "load")),
        "all stores: ": (_total(before, "store"), _total(after, "store")),
        "": (_facts(before), _facts(after)),
    }
    text = []
    for heading, (old, new) in groups.items():
        if moved := [f"{n} {old[n]} → {new[n]}" for n in new if old.get(n, new[n]) != new[n]]:
            text.append(f"- {heading}{', '.join(moved)}")
    return "\n".join(text) or "- the same counts"
