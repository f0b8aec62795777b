"""Rewrite the measured tables in README.md and docs/ from the shipped recordings: `make docs`.

A table stands between `<!-- headline: CHAPTER/CASE ... -->` and `<!-- end -->`. Its kind may
also be `comparison`, `times` for a comparison that leaves the copy out, or `summary` and
`operations` for the random draw. A name may have wildcards.
"""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median

from labkit import bench
from labkit._tables import as_markdown
from labkit.bench import Record, report
from labkit.bench.report import best, cell, latest, origins
from labkit.bench.runner import COPY
from labkit.bench.suites import draw
from labkit.bench.suites.calls import UNCHECKED
from tools.estimates import accuracy

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
_PEERS = "PyTorch", "torch.compile"
_CHECK_US = 25  # about what the host's wait for a check of indices costs

Run = dict[str, Record]  # by method


def headline(records: Iterable[Record], cases: Sequence[str] = ()) -> str:
    """labkit with its checks on, the copy and the fastest peer, one row per case."""
    last = latest(records)
    chosen = [best(last[case]) for case in cases or last]
    rows = []
    for run, title in zip(chosen, report.titles([run[0] for run in chosen]), strict=True):
        ours = next((r for r in run if r.role == "labkit" and r.method != UNCHECKED), None)
        peers = [r for r in run if r.role == "peer" and r.median_us]
        peer = min(peers, key=lambda r: r.median_us or 0, default=None)
        rival = f"{cell(peer)}, {peer.method}" if peer else ""
        rows.append([run[0].chapter, title, cell(run[0]), cell(ours), rival])
    table = as_markdown(["chapter", "case", "plain copy", "labkit", "fastest peer"], rows)
    return f"{table}\n\n{origins(run[0] for run in chosen)}"


def _drawn(records: Iterable[Record]) -> list[Run]:
    return [{record.method: record for record in run} for run in latest(records).values()]


def _copies(run: Run) -> float:
    return run["labkit"].ratio or math.inf


def _slower(runs: Iterable[Run], peer: str) -> list[float]:
    """A peer's time over labkit's, wherever its result was right."""
    times = ((run[peer].median_us, run["labkit"].median_us) for run in runs)
    return [theirs / ours for theirs, ours in times if theirs and ours]


def _is_behind(run: Run, peer: str) -> bool:
    """Whether a peer is more than 5% ahead, beyond what is allowed for checking indices."""
    ours = (run["labkit"].median_us or math.inf) - _CHECK_US * (UNCHECKED in run)
    return ours > 1.05 * (run[peer].median_us or math.inf)


def summary(records: Iterable[Record], _: Sequence[str] = ()) -> str:
    """A draw of shapes in a few sentences: its median, its worst, and where a peer is ahead."""
    runs = _drawn(records)
    worst = max(runs, key=_copies)
    eager, compiled = (
        f"{median(_slower(runs, peer)):.1f} times as long as labkit at the median, and is ahead "
        f"in {sum(_is_behind(run, peer) for run in runs)}"
        for peer in _PEERS
    )
    return (
        f"The median of these {len(runs)} calls takes **{median(map(_copies, runs)):.2f} times as "
        f"long as copying its data**. The slowest takes {_copies(worst):.0f} times as long: "
        f"{worst['labkit'].title}. Eager PyTorch takes {eager}. `torch.compile` takes {compiled}. "
        f"Ahead means by more than 5%, after allowing {_CHECK_US} µs where labkit checks indices."
    )


def operations(records: Sequence[Record], _: Sequence[str] = ()) -> str:
    """A draw of shapes with a row for each operation, and then the calls that a peer wins."""
    runs, cases = _drawn(records), {case.name: case for case in draw.cases()}
    rows = []
    for name, group in groupby(runs, lambda r: re.split(r" [(\d]| into", r["labkit"].title)[0]):
        alike = list(group)
        ours = [run["labkit"] for run in alike]
        sectors = [report.against_sectors(r, cases[r.case]) or r.ratio or math.inf for r in ours]
        copies = list(map(_copies, alike))
        figures = median(copies), max(copies), median(sectors), max(sectors)
        peers = (median(_slower(alike, peer)) for peer in _PEERS)
        rows.append([name, str(len(alike)), *(f"{x:.2f}" for x in (*figures, *peers))])
    heads = ["operation", "calls", "median copies", "worst", "median by sectors", "worst", *_PEERS]
    lost = [run["labkit"].case for run in runs if any(_is_behind(run, p) for p in _PEERS)]
    methods = [COPY, "labkit", UNCHECKED, *_PEERS]
    return "\n\n".join([as_markdown(heads, rows), *report.comparison(records, lost, methods)])


def comparison(records: Iterable[Record], cases: Sequence[str], ratios: bool = True) -> str:
    return "\n\n".join(report.comparison(records, cases, ratios=ratios))


_KINDS: dict[str, Callable[..., str]] = {
    "headline": headline,
    "comparison": comparison,
    "times": partial(comparison, ratios=False),
    "summary": summary,
    "operations": operations,
    "estimates": lambda *_: accuracy.table(),
}
_TABLE = re.compile(rf"(<!-- ({'|'.join(_KINDS)}): (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def updated(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        known = dict.fromkeys(f"{r.chapter}/{r.case}" for r in bench.recordings())
        names = [
            n for wanted in match[3].split() for n in fnmatch.filter(known, wanted) or [wanted]
        ]
        records = [r for r in bench.recordings() if f"{r.chapter}/{r.case}" in names]
        cases = [name.partition("/")[2] for name in names]
        return f"{match[1]}{_KINDS[match[2]](records, cases)}\n{match[4]}"

    return _TABLE.sub(fill, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
