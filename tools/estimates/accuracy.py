"""Compare the estimates with the recorded times, and their limits with Nsight Compute's counters.

    python -m tools.estimates.accuracy            # from the recorded work, in a second
    python -m tools.estimates.accuracy --refresh  # sample every setting again first

It needs no GPU. A refresh compiles every setting, which takes a core about half an hour, and should
use the Triton that the times were recorded with.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import labkit
from labkit import _tables
from labkit.sim.cards import card_of
from labkit.sim.profile.limits import times
from labkit.sim.profile.work import Work
from tools.estimates.kernels import CASES

RECORDINGS = Path(__file__).with_name("recordings")
CARDS = [card for card in ("H100", "H200") if (RECORDINGS / f"{card.lower()}.json").exists()]
# The counter that shows how busy each limit's unit is. The other limits leave all units idle.
COUNTERS = {
    "memory": "memory_percent",
    "L2 cache": "l2_percent",
    "spills": "l2_percent",
    "L1 cache": "l1_percent",
    "shared memory": "l1_percent",
    "instructions": "issue_percent",
    "tensor cores": "tensor_percent",
}
BUSY, CLOSE = 60, 10  # percent of a unit's peak


class Error(NamedTuple):
    kernels: int
    settings: int
    median: float  # of the factor between an estimate and its measurement
    within_quarter: float  # the share that are within a factor of 1.25
    within_twice: float
    good_choices: int  # kernels for which the best estimate's setting is within 10% of the best


def recorded(name: str) -> dict[str, list[dict[str, Any]]]:
    return dict(json.loads((RECORDINGS / f"{name}.json").read_text())["cases"])


def recorded_work() -> dict[str, list[Work]]:
    rows = json.loads((RECORDINGS / "work.json").read_text())
    return {name: [Work(*row) for row in settings] for name, settings in rows.items()}


def sampled_work(name: str) -> Iterator[Work]:
    case = CASES[name]
    inputs = case.inputs("cpu")
    for setting in case.settings:
        (launch,) = labkit.estimate(lambda: case.launch(*inputs, **setting)).launches  # noqa: B023
        assert launch.profile, launch.unknown
        yield launch.profile.work


def refresh() -> None:
    rows = {
        name: [
            [x if isinstance(x, int) else float(f"{x:.4g}") for x in work]
            for work in sampled_work(name)
        ]
        for name in CASES
    }
    (RECORDINGS / "work.json").write_text(json.dumps(rows).replace("], ", "],\n") + "\n")


def error(card: str, held_out: bool) -> Error:
    """A card gets the work that was sampled for an H100, and its own published figures."""
    factors, choices, work = [], [], recorded_work()
    for name, rows in recorded(card.lower()).items():
        if CASES[name].held_out == held_out:
            pairs = [
                (times(each, card_of(card))[0], row["microseconds"])
                for each, row in zip(work[name], rows, strict=True)
            ]
            factors += [max(pair) / min(pair) for pair in pairs]
            chosen = min(pairs, key=lambda pair: pair[0])[1]
            choices.append(chosen <= 1.1 * min(measured for _, measured in pairs))
    close, near = [statistics.mean(factor <= most for factor in factors) for most in (1.25, 2)]
    return Error(len(choices), len(factors), statistics.median(factors), close, near, sum(choices))


def limits_confirmed() -> list[bool]:
    """For each counted setting: whether the limit's unit is the busiest, or close to that.

    For a limit that has no counter, such as waiting, it is whether no unit is busy.
    """
    confirmed, work = [], recorded_work()
    for name, rows in recorded("counters").items():
        for row in rows:
            each = work[name][CASES[name].settings.index(row["setting"])]
            limit = next(iter(times(each, card_of("H100"))[1]))
            busiest = max(row[counter] for counter in COUNTERS.values())
            counter = COUNTERS.get(limit)
            confirmed.append(row[counter] >= busiest - CLOSE if counter else busiest < BUSY)
    return confirmed


def table() -> str:
    header = ["card", "kernels", "settings", "median factor", "within 1.25", "within 2"]
    rows = [
        [
            card,
            f"{found.kernels} {'held out' if held_out else 'studied'}",
            found.settings,
            f"{found.median:.2f}",
            f"{found.within_quarter:.0%}",
            f"{found.within_twice:.1%}",
            f"{found.good_choices} of {found.kernels}",
        ]
        for card in CARDS
        for held_out in (True, False)
        for found in [error(card, held_out)]
    ]
    confirmed = limits_confirmed()
    return (
        _tables.as_markdown([*header, "its choice is within 10% of the best"], rows)
        + f"\n\nNsight Compute bears out the named limit for {sum(confirmed)} of a sample of "
        f"{len(confirmed)} settings on the H100."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--refresh", action="store_true", help="sample every setting again first")
    if parser.parse_args().refresh:
        refresh()
    print(table())
