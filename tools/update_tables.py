"""Rewrite the measured tables in README.md and docs/ from the shipped recordings: `make docs`.

A table stands between `<!-- headline: CHAPTER/CASE ... -->` and `<!-- end -->`. Its kind may
also be `comparison`, `times` for a comparison that leaves the copy out, or `summary`. A name may
have wildcards.
"""

import fnmatch
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from labkit import bench
from labkit.bench import report

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
_KINDS: dict[str, Callable[..., str]] = {
    "headline": report.headline,
    "comparison": report.comparison,
    "times": partial(report.comparison, ratios=False),
    "summary": report.summary,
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
