"""A lab book as one HTML file, which needs no other file, no network and no script."""

import os
import uuid
from collections.abc import Sequence
from html import escape

from labkit.bench.book import expanded
from labkit.bench.entries import Entry
from labkit.ui import entry_html, offers
from labkit.ui.charts import swept_methods
from labkit.ui.picture import GREY

_MOST_CHARTS = 200  # each takes a moment to draw, and about 80 kB
_HEAD = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }}
article {{ border-top: 1px solid {GREY}; padding: 1em 0; break-inside: avoid }}
</style>
{entry_html.STYLE}
"""


def write(
    page: str | os.PathLike[str],
    book: str | os.PathLike[str],
    entries: Sequence[Entry],
    problems: Sequence[str] = (),
) -> str:
    """Write the page, whole or not at all, and say what was written."""
    page, book = expanded(page), expanded(book)
    if page.suffix.lower() not in (".html", ".htm") or page.resolve() == book.resolve():
        raise ValueError(f"the page cannot be {page}; name a file of its own, ending in .html")
    if not page.parent.is_dir():
        raise ValueError(f"the page cannot be written, since there is no folder {page.parent}")
    if not entries:
        raise ValueError(f"{book} has no entries to export")
    # The page is for other people, so it names the book and not the folder.
    text = _page(book.name, entries, [line.replace(str(book), book.name) for line in problems])
    draft = page.with_name(f".{uuid.uuid4().hex}.html")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        os.replace(draft, page)
    finally:
        draft.unlink(missing_ok=True)
    return f"Wrote {entry_html.counted(entries)} to {page}"


def _page(name: str, entries: Sequence[Entry], problems: Sequence[str]) -> str:
    about = f"{name}: {entry_html.counted(entries)}, newest first."
    if len(entries) > _MOST_CHARTS:
        about += f" The newest {_MOST_CHARTS} have charts, and all have their numbers."
    parts = [_HEAD, f"<title>Lab book: {escape(name)}</title>", "<h1>Lab book</h1>"]
    parts += [f"<p>{escape(line)}</p>" for line in (about, *problems)]
    for number, entry in enumerate(entries):
        figure = _figure(entry) if number < _MOST_CHARTS else ""
        table = entry_html.numbers(entry)
        parts.append(f"<article>{entry_html.summary(entry)}{figure}{table}</article>")
    return "\n".join([*parts, "</html>\n"])


def _figure(entry: Entry) -> str:
    return offers.chart(entry, None, next(iter(swept_methods(entry.records)), None))._as_html()
