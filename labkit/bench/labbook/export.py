"""A lab book as one HTML file, which needs no other file, no network and no script."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from html import escape

from labkit._tables import counted
from labkit.bench.labbook import display
from labkit.bench.labbook.comparisons import Comparison, comparisons
from labkit.bench.labbook.entries import ChartChoice, Entry, load
from labkit.bench.labbook.records import expanded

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
article {{ border-top: 1px solid #8a8a8a; padding: 1em 0; break-inside: avoid }}
</style>
{display.STYLE}
"""


def write(
    page: str | os.PathLike[str],
    book: str | os.PathLike[str],
    entries: Sequence[Entry],
    chosen_by: str,
    chart: Callable[[Comparison], str],
    unsaved: Mapping[object, ChartChoice] = {},
) -> str:
    """Write some of a book's entries, whole or not at all, and say what was written.

    `chosen_by` has the words that picked them out, if any did, and `chart` gives HTML.
    """
    page, book = expanded(page), expanded(book)
    if page.suffix.lower() not in (".html", ".htm") or page.resolve() == book.resolve():
        raise ValueError(f"the page cannot be {page}; name a file of its own, ending in .html")
    if not page.parent.is_dir():
        raise ValueError(f"the page cannot be written, since there is no folder {page.parent}")
    everything, problems = load(book)
    matching = f" that match “{chosen_by}”" if chosen_by else ""
    if not entries:
        raise ValueError(f"{book} has no entries{matching} to export")
    written = counted(len(everything), "entry")
    if len(entries) < len(everything):
        written = f"{len(entries):,} of {written} (those{matching})"
    # The page is for other people, so it names the book and not the folder.
    about = f"{book.name}: {written}, newest first."
    if len(entries) > _MOST_CHARTS:
        about += f" The newest {_MOST_CHARTS} have charts, and all have their numbers."
    parts = [_HEAD, f"<title>Lab book: {escape(book.name)}</title>", "<h1>Lab book</h1>"]
    parts += [f"<p>{escape(line.replace(str(book), book.name))}</p>" for line in (about, *problems)]
    for number, each in enumerate(comparisons(entries, everything, unsaved)):
        figure = chart(each) if number < _MOST_CHARTS else ""
        numbers = display.numbers(each.entry, each.other)
        parts.append(f"<article>{display.summary(each.entry)}{figure}{numbers}</article>")
    draft = page.with_name(f".{uuid.uuid4().hex}.html")
    try:
        draft.write_text("\n".join([*parts, "</html>\n"]), encoding="utf-8", errors="replace")
        os.replace(draft, page)
    finally:
        draft.unlink(missing_ok=True)
    return f"Wrote {written} to {page}"
