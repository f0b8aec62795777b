"""Tables as plain text, Markdown and HTML.

A cell may be anything, and an integer gets commas. `left` is how many of the first columns are
aligned to the left, by default all of them. The others are aligned to the right, as suits numbers.
"""

import html
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Row = Sequence[object]

# Control codes, line separators, changes of writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Table(NamedTuple):
    header: Row
    rows: Sequence[Row]
    left: int | None = None
    title: str = ""


class Document:
    """Shows its paragraphs and tables as text in a terminal, and as HTML in a notebook."""

    def _parts(self) -> list[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(map(_text_of, self._parts()))

    def _repr_html_(self) -> str:
        return "\n".join(map(_html_of, self._parts()))


def _text_of(part: str | Table) -> str:
    if isinstance(part, Table):
        return f"{part.title}\n{as_text(*part[:3])}".removeprefix("\n")
    return "\n".join(
        textwrap.fill(line, 100, subsequent_indent="  " * line.startswith("- "))
        for line in part.splitlines()
    )


def _html_of(part: str | Table) -> str:
    if isinstance(part, Table):
        return _html_of(part.title) + as_html(*part[:3])
    return part and f'<p style="white-space:pre-wrap">{html.escape(part)}</p>'


def as_text(header: Row, rows: Iterable[Row], left: int | None = None, gap: str = "  ") -> str:
    """Columns with `gap` between them. No cell can break its line, or steer the terminal."""
    table = [[printable(cell) for cell in _cells(row)] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    sides = ["<"] * len(header[:left]) + [">"] * len(header)
    lines = (gap.join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in table)
    return "\n".join(lines)


def as_markdown(header: Row, rows: Iterable[Row]) -> str:
    """The cells are Markdown too, but for a vertical bar, which stays inside its cell."""

    def line(row: Row) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in _cells(row)) + " |"

    return "\n".join([line(header), "|:--" * len(header) + "|", *map(line, rows)])


def as_html(header: Row, rows: Iterable[Row], left: int | None = None) -> str:
    """The cells are shown as text, whatever markup they hold."""
    sides = ["left"] * len(header[:left]) + ["right"] * len(header)

    def line(row: Row, tag: str) -> str:
        cell = f'<{tag} style="text-align:{{}}">{{}}</{tag}>'
        return f"<tr>{''.join(map(cell.format, sides, map(html.escape, _cells(row))))}</tr>"

    head, body = line(header, "th"), "".join(line(row, "td") for row in rows)
    return f'<table style="margin-left:0"><thead>{head}</thead><tbody>{body}</tbody></table>'


def printable(text: str) -> str:
    """The text with a question mark for each control character."""
    return _UNPRINTABLE.sub("?", text)


def counted(count: int, thing: str) -> str:
    """Such as "1 warp", "1,024 warps", "2 launches" or "3 entries"."""
    plural = re.sub("ry$", "rie", re.sub("ch$", "che", thing)) + "s"
    return f"{count:,} {thing if count == 1 else plural}"


def _cells(row: Row) -> list[str]:
    return [f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row]
