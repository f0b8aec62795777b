"""Records in words and tables, for the terminal, the docs and the notebooks."""

from collections.abc import Iterable, Sequence

from labkit._tables import as_markdown
from labkit.bench.cases import TARGET_CARD, Case
from labkit.bench.labbook.records import Record, recordings


def latest(records: Iterable[Record]) -> dict[str, list[Record]]:
    """The last run of each case."""
    runs: dict[str, list[Record]] = {}
    for record in records:
        runs.setdefault(record.run, []).append(record)
    return {run[0].case: run for run in runs.values()}


def recorded(chapter: str, case: str) -> list[Record]:
    """The run of one case that ships with labkit."""
    return latest(recordings(chapter))[case]


def best(run: Iterable[Record]) -> list[Record]:
    """One record per method: its fastest, except that labkit gets no choice of block sizes."""
    chosen: dict[str, Record] = {}
    for record in run:
        if record.role != "labkit" or record.config is None:
            so_far = chosen.setdefault(record.method, record)
            if record.median_us and record.median_us < (so_far.median_us or float("inf")):
                chosen[record.method] = record
    return list(chosen.values())


def leaders(run: Iterable[Record]) -> list[Record]:
    """The fastest method, and then any others that are within 2% of it."""
    timed = [r for r in best(run) if r.median_us and r.role != "ceiling"]
    timed.sort(key=lambda record: record.median_us or 0)
    return [r for r in timed if (r.median_us or 0) <= 1.02 * (timed[0].median_us or 0)]


def verdict(run: Sequence[Record]) -> str:
    """What a run found, in a few words."""
    if len(ahead := leaders(run)) != 1:
        return f"the fastest {len(ahead)} are within 2%" if ahead else "no result"
    (winner,) = ahead
    if leaders(record for record in run if record.method != winner.method):
        return f"{winner.method} is fastest"
    if winner.config:
        return f"{winner.method} is fastest at {block_sizes(winner)}"
    return f"only {winner.method} has a time"


def block_sizes(record: Record, separator: str = ", ") -> str:
    sizes = sorted((record.config or {}).items())
    return separator.join(f"{name}={value}" for name, value in sizes)


def microseconds(us: float) -> str:
    return f"{us:,.0f}" if us >= 100 else f"{us:.1f}"


def cell(record: Record | None, ratio: bool = True, unit: str = "×") -> str:
    """A record's time and, in brackets, its ratio to the copy's. With no time, its status."""
    if record is None or record.median_us is None:
        return record.status if record else ""
    time = f"{microseconds(record.median_us)} µs"
    if record.role == "ceiling" or record.clock == "enqueue" or not (ratio and record.ratio):
        return time
    return f"{time} ({record.ratio:.2f}{unit})"


def line(record: Record, case: Case | None) -> str:
    """A record for the terminal. Its columns are fixed, since each is printed as it is measured."""
    sizes = block_sizes(record, " ")
    if record.status != "ok":
        return f"  {record.method:23} {record.status}: {record.reason}  {sizes}".rstrip()
    remark = record.origin if record.role == "ceiling" else sizes or _against_target(record, case)
    if not remark and case and (ratio := against_sectors(record, case)):
        remark = f"{ratio:.2f}× against whole sectors and indices"
    low, high = record.p10_us, record.p90_us
    spread = f"{low:.1f} to {high:.1f}" if low and high else ""
    return f"  {record.method:24}{cell(record):>22}  {spread:>20}  {remark}".rstrip()


def against_sectors(record: Record, case: Case) -> float | None:
    """For narrow random rows: the time over what the copy would take for all that they touch."""
    if record.ratio and record.title == case.title and case.sector_bytes > 1.1 * case.bytes:
        return record.ratio * case.bytes / case.sector_bytes
    return None


def _against_target(record: Record, case: Case | None) -> str:
    """A target is for a case's first method, on the problem and the card that it was set for."""
    if not (case and case.target and record.ratio and record.card == TARGET_CARD):
        return ""
    if (record.method, record.title) != (case.methods[0].name, case.title):
        return ""
    return f"target {case.target:.2f}×: {'met' if record.ratio <= case.target else 'MISSED'}"


def comparison(
    records: Iterable[Record],
    cases: Sequence[str] = (),
    methods: Sequence[str] = (),
    ratios: bool = True,
) -> tuple[str, str]:
    """A Markdown table with a row per case and a column per method, and where it was measured.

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
        [title, *(cell(row.get(name), ratios) for name in names)]
        for title, row in zip(titles(firsts), rows, strict=True)
    ]
    return as_markdown(["case", *names], body), origins(firsts, ratios)


def titles(records: Sequence[Record]) -> list[str]:
    """Those of a table's rows. If they come from several cards, each names its own."""
    if len({record.card for record in records}) == 1:
        return [record.title for record in records]
    return [f"{each.title}, on {each.card.removeprefix('NVIDIA ').split()[0]}" for each in records]


def origins(records: Iterable[Record], ratios: bool = True) -> str:
    """The line under a table of times, which says where and when they were measured."""
    days: dict[str, set[str]] = {}
    for record in records:
        days.setdefault(record.machine, set()).add(record.date[:10])
    where = "; ".join(f"{place}, {' and '.join(sorted(each))}" for place, each in days.items())
    brackets = ", and in brackets the time over that of the copy" if ratios else ""
    return f"Median times{brackets}. Measured on {where}."
