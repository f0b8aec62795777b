"""A profile as tables, for a terminal and for a notebook."""

import html
import textwrap
from typing import NamedTuple

from labkit.sim.profile.requests import Line
from labkit.sim.profile.totals import Totals

_WORDS = 3  # how many of a table's first columns hold words, not numbers
_WIDTH = 100


class _Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header


def _tables(profile: Totals) -> list[_Table]:
    several = len({line.site.function for line in _every_line(profile)}) > 1

    def table(title: str, header: list[str], rows: list[tuple[Line, list[object]]]) -> _Table:
        body = [
            [f"{line.site.function}:" * several + str(line.site.line), line.kind, line.argument]
            + [f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells]
            for line, cells in rows
        ]
        return _Table(title, [["line", "access", "of", *header], *body])

    traffic = table(
        "Global loads and stores",
        ["requests", "sectors", "bytes wanted", "bytes a thread"],
        [(x, [x.requests, x.sectors, f"{x.wanted:.0%}", x.vector_bytes]) for x in profile.lines],
    )
    for kind, requests, sectors in (
        ("loads", profile.load_requests, profile.load_sectors),
        ("stores", profile.store_requests, profile.store_sectors),
    ):
        traffic.rows.append(["all", kind, "", f"{requests:,}", f"{sectors:,}", "", ""])
    tables = [
        traffic,
        table(
            "Global atomics",
            ["requests", "atomics", "most on one address"],
            [(x, [x.requests, x.atomics, x.longest_queue]) for x in profile.atomics],
        ),
        table(
            "Shared bins",
            ["requests", "atomics", "bank conflicts"],
            [(x, [x.requests, x.atomics, x.bank_conflicts]) for x in profile.bins],
        ),
        table("Not counted above", ["bytes"], [(x, [x.bytes]) for x in profile.apart]),
    ]
    return [each for each in tables if len(each.rows) > 1]


def _every_line(profile: Totals) -> list[Line]:
    return [*profile.lines, *profile.atomics, *profile.bins, *profile.apart]


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _heading(profile: Totals) -> str:
    programs, warps = (
        _counted(profile.programs, "program"),
        _counted(profile.occupancy.warps, "warp"),
    )
    return f"{profile.kernel} on {profile.arch}: {programs} of {warps}"


def _resources(profile: Totals) -> str:
    fit = profile.occupancy
    limit = (
        "the most that it can hold"
        if fit.limited_by == "programs"
        else f"limited by {fit.limited_by}"
    )
    return (
        f"A thread has {fit.registers} registers and spills {fit.spills:,} bytes. A program has "
        f"{fit.shared:,} bytes of shared memory. An SM holds "
        f"{_counted(fit.programs_per_sm, 'program')}, {limit}."
    )


def as_text(profile: Totals) -> str:
    parts = [_heading(profile)]
    for title, rows in _tables(profile):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join(
                cell.ljust(width) if i < _WORDS else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        )
        parts.append("\n".join([title, *lines]))
    parts.append(textwrap.fill(_resources(profile), _WIDTH))
    if remarks := [f"- {remark}" for remark in profile.remarks]:
        parts.append("\n".join(textwrap.fill(r, _WIDTH, subsequent_indent="  ") for r in remarks))
    return "\n\n".join(parts)


def as_html(profile: Totals) -> str:
    def row(cells: list[str], tag: str) -> str:
        sides = ["left"] * _WORDS + ["right"] * (len(cells) - _WORDS)
        pairs = zip(cells, sides, strict=True)
        inner = (f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>' for c, s in pairs)
        return f"<tr>{''.join(inner)}</tr>"

    parts = [f"<p><b>{html.escape(_heading(profile))}</b></p>"]
    for title, (header, *body) in _tables(profile):
        rows = "".join(row(cells, "td") for cells in body)
        parts.append(
            f'<p>{title}</p><table style="margin-left:0"><thead>{row(header, "th")}</thead>'
            f"<tbody>{rows}</tbody></table>"
        )
    parts.append(f"<p>{_resources(profile)}</p>")
    items = "".join(f"<li>{html.escape(str(remark))}</li>" for remark in profile.remarks)
    return "\n".join([*parts, f"<ul>{items}</ul>"])
