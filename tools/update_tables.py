"""Rewrite the measured tables in README.md and docs/ from the shipped recordings: `make docs`.

A table stands between `<!-- headline: CHAPTER/CASE ... -->` and `<!-- end -->`. Its kind may
also be `comparison`, `times` for a comparison that leaves the copy out, or `summary`. A name may
have wildcards.
"""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from labkit import bench
from labkit._tables import as_markdown
from labkit.bench import Record, report
from labkit.bench.report import best, cell, latest, microseconds, origins

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
_UNCHECKED = "labkit, check=False"
_LARGE_US = 30  # a copy that takes less is mostly its launch


def headline(records: Iterable[Record], cases: Sequence[str] = ()) -> str:
    """labkit with its checks on, the copy and the fastest peer, one row per case."""
    last = latest(records)
    chosen = [best(last[case]) for case in cases or last]
    rows = []
    for run, title in zip(chosen, report.titles([run[0] for run in chosen]), strict=True):
        ours = next((r for r in run if r.role == "labkit" and r.method != _UNCHECKED), None)
        peers = [r for r in run if r.role == "peer" and r.median_us]
        peer = min(peers, key=lambda r: r.median_us or 0, default=None)
        rival = f"{cell(peer)}, {peer.method}" if peer else ""
        rows.append([run[0].chapter, title, cell(run[0]), cell(ours), rival])
    table = as_markdown(["chapter", "case", "plain copy", "labkit", "fastest peer"], rows)
    return f"{table}\n\n{origins(run[0] for run in chosen)}"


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


def comparison(records: Iterable[Record], cases: Sequence[str], ratios: bool = True) -> str:
    return "\n\n".join(report.comparison(records, cases, ratios=ratios))


_KINDS: dict[str, Callable[..., str]] = {
    "headline": headline,
    "comparison": comparison,
    "times": partial(comparison, ratios=False),
    "summary": summary,
}
_TABLE = re.compile(rf"(<!-- ({'|'.join(_KINDS)}): (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def updated(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        known = dict.fromkeys(f"{r.chapter}/{r.case}" for r in bench.recordings())
        names = [
            n for wanted in match[3].split() for n in fnmatch.filter(known, wanted) or [wanted]
        ]
        records = [r for r in bench.recordings() if f"{r.chapter}/{r.case}" in names]
        cases = [name.split("/")[1] for name in names]
        return f"{match[1]}{_KINDS[match[2]](records, cases)}\n{match[4]}"

    return _TABLE.sub(fill, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
