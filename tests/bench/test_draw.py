"""The random draw of shapes, the calls that it is made of, and measuring in several processes."""

import re
from functools import partial

import pytest
import torch

from labkit import bench, cli
from labkit.bench import report, workers
from labkit.bench.suites import calls, draw
from labkit.sim import relative_error

SMALL = [
    case
    for clock in ("device", "held")
    for case in (
        calls.conv((2, 9, 5), 3, torch.float32, "transposed", clock),
        calls.gather(9, (5, 3), torch.bfloat16, "Zipf, sliced", clock),
        calls.bincount(20, 5, torch.float16, "half padding", clock),
        calls.cumsum((3, 5), torch.float16, "", clock),
    )
] + [
    calls.step(2, 8),
    calls.copy(3, (5, 2), torch.uint8, "sliced"),
    calls.bincount(20, 5, None, "sorted"),
    calls.diagonals((2, 2, 5, 3), layout="transposed"),
    calls.transpose((3, 4), torch.uint8),
    calls.tiles((3, 4), torch.float32, "sliced"),
]


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_each_formulation_of_a_call_gives_its_reference(case, device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    inputs = case.inputs(device)
    expected = case.expected(*inputs)
    for method in case.methods:
        assert relative_error(method.prepare(*inputs)(), expected) <= case.tolerance, method.name


def test_a_seed_settles_the_draw_and_another_gives_other_shapes():
    first, again, other = ([case.name for case in draw.cases(seed)] for seed in (1, 1, 2))
    assert first == again and len(set(first)) == 120 and not set(first) & set(other)


def test_any_seed_gives_calls_of_tens_or_hundreds_of_megabytes():
    for seed in range(30):
        for case in draw.cases(seed):
            assert 10**7 < case.bytes < 7 * 10**8, case.title


def test_the_command_takes_a_seed(capsys):
    assert cli.main(["bench", "draw", "--list", "--seed", "5"]) == 0
    names = re.findall(r"^draw/(\S+)", capsys.readouterr().out, re.MULTILINE)
    assert names == [case.name for case in draw.cases(5)]
    for wrong, message in [("--seed=5", "leave out --seed"), ("--jobs=0", "at least 1")]:
        assert cli.main(["bench", "draw", "--recorded", wrong]) == 2
        assert message in capsys.readouterr().err


def test_narrow_rows_are_shown_against_their_sectors_too():
    narrow, wide = (calls.gather(1000, (50, width), torch.float32) for width in (1, 1024))
    like = vars(bench.recordings("shapes")[1]) | {"median_us": 55.0, "copy_us": 5.0}
    # A row of 4 bytes takes a sector of 32 to read, and an index of 8.
    assert "2.00× against" in report.line(bench.Record(**like | {"title": narrow.title}), narrow)
    assert "against" not in report.line(bench.Record(**like | {"title": wide.title}), wide)


@pytest.mark.gpu
def test_several_processes_measure_the_cases_in_order():
    wanted = ["basics/small", "gather/asker"]
    runs = workers.measure_all(partial(cli._chosen_cases, wanted, None), jobs=2)
    for name, run in zip(wanted, runs, strict=True):
        assert {(f"{r.chapter}/{r.case}", r.status) for r in run} == {(name, "ok")}
