import numpy as np
import pytest

import labkit
from labkit import ui
from labkit.sim.threads.placement import Placement
from labkit.ui.footprint import Footprint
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


def test_the_tma_has_no_threads_to_draw():
    assert "have no thread" in ui.touched(simulated("descriptor"), by="warp").notes[0]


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
