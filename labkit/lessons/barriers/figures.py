"""Chapter 5's tables of races, and its picture of a stale cache."""

from collections.abc import Mapping

from matplotlib.patches import Rectangle

import labkit
from labkit.lessons.barriers import pieces
from labkit.ui.colours import INK, PALE, RIGHT, WRONG
from labkit.ui.picture import Picture, Sheet, centred
from labkit.ui.text import Markdown, table


def _with_rates(header: list[str], rows: Mapping[str, list[str]]) -> Markdown:
    """`rows` are by their kernels' names in the recording. Each gets its counts."""
    recorded = pieces.recording()
    machine = f"{recorded['card']}, Triton {recorded['triton']}"
    return table(
        [*header, *(f"wrong, with {warps} warps" for warps in pieces.WARPS)],
        [[*row, *recorded["wrong"][name]] for name, row in rows.items()],
        f"Of {recorded['runs']:,} runs. Measured on {machine}.",
    )


def recorded_rates(*kinds: str) -> Markdown:
    """How often the named kernels of the recording went wrong, as they are and once mended."""
    names = [name for kind in kinds for name in (kind, f"{kind}, mended")]
    return _with_rates(["a program that"], {name: [name] for name in names})


def each_piece_out(kernel: str) -> Markdown:
    """What the simulator finds in each variant of "rally" or "scramble", and what a GPU did."""
    rows = {}
    for piece in pieces.WITHOUT:
        with labkit.simulate(strict=False) as trace:
            pieces.wrong_runs(kernel, piece, 1, "cpu", turns=2)
        found = "no race"
        for race in trace.findings[:1]:
            problem, *_, advice = race.message.splitlines()
            found = problem if race.warps else f"{problem} {advice}"  # between warps, that says all
        rows[pieces.label(kernel, piece)] = [piece, found]
    return _with_rates(["taken out", "the simulator finds"], rows)


def stale_box() -> Picture:
    """The two ways in which a consumer that has seen a relaxed flag can read an old box."""
    note = "A sketch of what the rules allow, at the moment when the consumer has seen the flag."
    sheet = Sheet("The flag is set, and yet the consumer can read the old box", 2.75, [note])
    cases = [
        ("With no release, the flag can arrive first", "new box,\nstill on its way", "", "old"),
        (
            "With no acquire, an old copy can be used",
            "",
            "old box, loaded\nfrom its own cache",
            "new",
        ),
    ]
    for column, (heading, leaving, cached, shared) in enumerate(cases):
        axes = sheet.panel(0.2 + 4.45 * column, 0.3, 4.15, 2.3, heading)
        axes.set(xlim=(0, 10), ylim=(0, 6))
        axes.axis("off")
        places = [
            (0.1, 3.2, 4.6, "the producer's SM"),
            (5.3, 3.2, 4.6, "the consumer's SM"),
            (0.1, 0.1, 9.8, "memory that all SMs share"),
        ]
        for left, bottom, width, name in places:
            axes.add_patch(Rectangle((left, bottom), width, 2.4, fc=PALE, ec=INK, lw=0.8))
            axes.text(left + 0.2, bottom + 2.2, name, size=9, va="top", color=INK)
        things = [(2.4, 4.1, leaving), (7.6, 4.1, cached), (2.4, 1, "flag = 1")]
        for x, y, words in [*things, (7.6, 1, f"{shared} box")]:
            if words:
                box = {"fc": WRONG if words.startswith("old") else RIGHT, "ec": "none"}
                centred(axes, x, y, words, bbox=box)
        if not cached:
            axes.annotate(
                "", (7.6, 3.8), (7.6, 1.35), arrowprops={"arrowstyle": "->", "color": INK}
            )
            centred(axes, 7.6, 4.1, "loads the box")
    return sheet.finish()
