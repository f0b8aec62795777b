"""Records as tables, for the terminal, the docs and the notebooks."""

import math
from collections.abc import Iterable, Sequence
from statistics import median

from labkit.bench.book import Record

_UNCHECKED = "labkit, check=False"
_LARGE_US = 30  # a copy that takes less is mostly its launch


def runs(records: Iterable[Record]) -> list[list[Record]]:
    """The records that were measured together, in the order of the book."""
    grouped: dict[str, list[Record]] = {}
    for record in records:
        grouped.setdefault(record.run, []).append(record)
    return list(grouped.values())


def latest(records: Iterable[Record]) -> dict[str, list[Record]]:
    """The last run of each case."""
    return {run[0].case: run for run in runs(records)}


def best(run: Iterable[Record]) -> list[Record]:
    """One record per method: its fastest, except that labkit gets no choice of block sizes."""
    chosen: dict[str, Record] = {}
    for record in run:
        if record.role != "labkit" or record.config is None:
            so_far = chosen.setdefault(record.method, record)
            if record.median_us and record.median_us < (so_far.median_us or float("inf")):
                chosen[record.method] = record
    return list(chosen.values())


def microseconds(us: float) -> str:
    return f"{us:,.0f}" if us >= 100 else f"{us:.1f}"


def cell(record: Record | None, ratio: bool = True) -> str:
    if record is None or record.median_us is None:
        return record.status if record else ""
    time = f"{microseconds(record.median_us)} µs"
    if record.role == "ceiling" or record.clock == "enqueue" or not (ratio and record.ratio):
        return time
    return f"{time} ({record.ratio:.2f}×)"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        texts = (f"{c:,}" if isinstance(c, int) else str(c).replace("|", "\\|") for c in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(header), "|:--" * len(header) + "|", *map(line, rows)])


def comparison(
    records: Iterable[Record],
    cases: Sequence[str] = (),
    methods: Sequence[str] = (),
    ratios: bool = True,
) -> str:
    """One row per case and one column per method, over a line that says where it was measured.

    Without `ratios` the copy is left out, for cases that memory does not limit.
    """
    last = latest(records)
    if unknown := [case for case in cases if case not in last]:
        raise ValueError(f"no recording of the case {unknown[0]!r}; there are {list(last)}")
    rows = [{r.method: r for r in best(last[case])} for case in cases or last]
    names = list(dict.fromkeys(method for row in rows for method in row))
    if unknown := [method for method in methods if method not in names]:
        raise ValueError(f"no recording of the method {unknown[0]!r}; there are {names}")
    names = list(methods) or names[0 if ratios else 1 :]
    firsts = [next(iter(row.values())) for row in rows]
    body = [
        [first.title, *(cell(row.get(name), ratios) for name in names)]
        for first, row in zip(firsts, rows, strict=True)
    ]
    return f"{markdown_table(['case', *names], body)}\n\n{_origins(firsts, ratios)}"


def headline(records: Iterable[Record], cases: Sequence[str] = ()) -> str:
    """labkit with its checks on, the copy and the fastest peer, one row per case."""
    last = latest(records)
    chosen = [best(last[case]) for case in cases or last]
    rows = []
    for run in chosen:
        ours = next((r for r in run if r.role == "labkit" and r.method != _UNCHECKED), None)
        peers = [r for r in run if r.role == "peer" and r.median_us]
        peer = min(peers, key=lambda r: r.median_us or 0, default=None)
        rival = f"{cell(peer)}, {peer.method}" if peer else ""
        rows.append([run[0].chapter, run[0].title, cell(run[0]), cell(ours), rival])
    table = markdown_table(["chapter", "case", "plain copy", "labkit", "fastest peer"], rows)
    return f"{table}\n\n{_origins(run[0] for run in chosen)}"


def summary(records: Iterable[Record], cases: Sequence[str] = ()) -> str:
    """A sweep of shapes in a few sentences: its median, its worst, and where PyTorch is ahead."""
    last = latest(records)
    chosen = [{r.method: r for r in best(last[case])} for case in cases or last]

    def time(run: dict[str, Record], method: str) -> float:
        return run[method].median_us or math.inf

    def copies(run: dict[str, Record], method: str = "labkit") -> float:
        return run[method].ratio or math.inf

    large = [run for run in chosen if (run["labkit"].copy_us or 0) >= _LARGE_US]
    worst = max(large, key=copies)
    behind = [
        f"{run['labkit'].title} ({microseconds(ours)} µs, to {microseconds(theirs)})"
        for run in chosen
        if (ours := time(run, _UNCHECKED if _UNCHECKED in run else "labkit"))
        > 1.02 * (theirs := time(run, "PyTorch"))
    ]
    return (
        f"Of {len(chosen)} default calls, the {len(large)} whose copy takes {_LARGE_US} µs or more "
        f"take a median of **{median(map(copies, large)):.2f} copies**. The worst is "
        f"{worst['labkit'].title}, at {copies(worst):.1f}, where PyTorch takes "
        f"{copies(worst, 'PyTorch'):.0f}. Leaving out the check of indices, eager PyTorch is more "
        f"than 2% ahead in {len(behind)}{': ' if behind else ''}{'; '.join(behind)}."
    )


def _origins(records: Iterable[Record], ratios: bool = True) -> str:
    days: dict[str, set[str]] = {}
    for record in records:
        place, _, day = record.origin.rpartition(", ")
        days.setdefault(place, set()).add(day)
    where = "; ".join(f"{place}, {' and '.join(sorted(each))}" for place, each in days.items())
    brackets = ", and in brackets the time over that of the copy" * ratios
    return f"Median times{brackets}. Measured on {where}."
