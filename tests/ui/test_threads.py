import numpy as np
import pytest
import torch

import labkit
from labkit import ui
from labkit.lessons.basics.explorer import tally
from labkit.sim.placement import Placement
from labkit.ui.contention import warp_queues
from labkit.ui.footprint import Footprint
from labkit.ui.threads import owners
from tools import race_rates
from tools.counter_cases import CASES


def simulated(name):
    with labkit.simulate() as trace:
        CASES[name]("cpu")
    return trace.launches[0]


def test_elements_are_coloured_by_the_compilers_threads():
    launch = simulated("copy")
    access = next(a for a in launch.select("x") if a.program == 0)
    threads = Placement(launch).first_threads(access)
    assert np.array_equal(threads, np.arange(1024) // 4 % 128)
    for by, size in (("thread", 1), ("warp", 32)):
        drawn = Footprint([access], by, [threads]).last
        assert set(np.unique(drawn)) == {-1, *range(128 // size)}
        assert ui.touched(launch, by=by).title == f"Which {by} touched each element"


@pytest.mark.parametrize(("shape", "warps"), [((8, 32), 2), ((2, 8), 4), ((64, 4), 1)])
def test_a_compiled_kernels_owners_are_those_of_its_launch(shape, warps):
    x, counts = torch.zeros(shape, dtype=torch.int16), torch.zeros(8, dtype=torch.int32)
    with labkit.simulate() as trace:
        tally[(1,)](counts, x, 1, *shape, 8, 1, num_warps=warps)
    (launch,) = trace.launches
    held = Placement(launch).first_threads(launch.select("x_ptr")[0])
    assert np.array_equal(owners(launch.compile(), shape).ravel(), held)


def test_a_warps_queues_at_shared_bins_are_the_profiles():
    x, counts = torch.arange(256) % 128, torch.zeros(128, dtype=torch.int32)
    with labkit.simulate() as trace:
        tally[(1,)](counts, x.int(), 1, 8, 32, 128, 1, num_warps=2)
    (line,) = trace.launches[0].profile().bins
    turns = warp_queues(trace.launches[0])
    assert turns.tolist() == [4] * line.requests and (turns - 1).sum() == line.bank_conflicts


def test_the_tma_has_no_threads_so_its_tiles_are_drawn_by_program():
    assert "drawn by program" in ui.touched(simulated("descriptor"), by="warp").notes[0]


def test_a_request_is_drawn_over_its_sectors():
    launch = simulated("copy, odd length")
    assert (
        "Warp 1 asks for 128 bytes of x, and 512 move: 25%" in ui.request(launch, "x", warp=1).title
    )
    for options, words in (({"warp": 4}, "from 0 to 3"), ({"number": 8}, "makes 8 such requests")):
        with pytest.raises(ValueError, match=words):
            ui.request(launch, "x", **options)


def test_a_timeline_shows_the_warps_only_if_they_race():
    pictures = []
    for fix in (False, True):
        with labkit.simulate(strict=False) as trace:
            race_rates.run(race_rates.counter, 2, "cpu", fix)
        pictures.append(ui.timeline(trace))
    assert ["Each warp" in picture.notes[0] for picture in pictures] == [True, False]
