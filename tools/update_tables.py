"""Rewrite the measured tables in README.md and docs/ from the shipped recordings: `make docs`.

A table stands between `<!-- headline: CHAPTER [CASE ...] -->` (or `comparison`) and `<!-- end -->`.
"""

import re
from pathlib import Path

from labkit import bench
from labkit.bench import report

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_TABLE = re.compile(r"(<!-- (headline|comparison): (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def updated(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        chapter, *cases = match[3].split()
        table = report.headline if match[2] == "headline" else report.comparison
        return f"{match[1]}{table(bench.recordings(chapter), cases)}\n{match[4]}"

    return _TABLE.sub(fill, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
