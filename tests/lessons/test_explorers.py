import pytest

from labkit.lessons.atomics.explorer import explore_bins
from labkit.lessons.barriers.explorer import explore_waits
from labkit.lessons.basics.explorer import explore_blocks
from labkit.lessons.conv1d.explorer import explore_ring
from labkit.lessons.gather.explorer import explore_rows
from labkit.lessons.tiles.explorer import explore_tiles, explore_window


@pytest.mark.parametrize(
    "explore",
    [
        explore_blocks,
        explore_ring,
        explore_rows,
        explore_window,
        explore_tiles,
        explore_bins,
        explore_waits,
    ],
)
@pytest.mark.sweep
def test_every_control_redraws_at_both_ends(explore):
    explorer = explore()
    for name, control in explorer.controls.items():
        start, pictures = control.index, set()
        for index in (0, len(control.options) - 1):
            control.index = index
            assert explorer.error is None or name in ("mask", "checked"), (name, explorer.error)
            pictures.add(explorer.error or explorer.picture.png)
        assert len(pictures) == 2, f"{name} changes nothing"
        control.index = start


def test_taking_the_mask_away_shows_the_error_until_the_length_fits():
    explorer = explore_blocks()
    explorer.controls["mask"].value = False
    assert "OutOfBoundsError: program 3 loads x_ptr[100]" in explorer.error
    explorer.controls["n"].value = 128
    assert explorer.error is None
    explorer.controls["block"].value = 128
    assert "loads of 16 bytes" in explorer.picture.notes[-1]


def test_the_ring_spills_where_the_chapter_says():
    explorer = explore_ring()
    assert ", 0 bytes spilled" in explorer.picture.notes[-1]
    with explorer._together():
        explorer.controls["width"].value = 16
        explorer.controls["block_n"].value = 512
    explorer.controls["warps"].value = 1
    assert ", 0 bytes spilled" not in explorer.picture.notes[-1]


def test_row_widths_change_the_loads_as_the_chapter_says():
    explorer = explore_rows()
    for width, load in [(13, 4), (16, 16), (20, 16)]:
        explorer.controls["width"].value = width
        assert f"loads of {load} bytes" in explorer.picture.notes[-1]


def test_a_window_over_an_unchecked_edge_reads_the_next_row_or_fails():
    explorer = explore_window()
    assert explorer.picture.title.startswith("8 lanes are over the edge")
    explorer.controls["checked"].value = (0,)
    assert explorer.picture.title.startswith("8 lanes are over an unchecked edge")
    explorer.controls["row"].value = 2
    assert "OutOfBoundsError" in explorer.error


def test_a_flat_tile_wastes_a_transposes_stores_as_the_chapter_says():
    explorer = explore_tiles()
    assert explorer.picture.title.endswith("100% of their sectors, and the stores 100%")
    explorer.controls["block_m"].value = 2
    assert explorer.picture.title.endswith("100% of their sectors, and the stores 25%")
    explorer.controls["addressing"].value = "descriptor"
    assert "widened" in explorer.picture.notes[1]
    assert "loads by the TMA unit" in explorer.picture.notes[-2]
    explorer.controls["shape"].value = (31, 45)
    assert "180 bytes apart" in explorer.error


def test_copies_end_a_warps_queues_and_bins_can_outnumber_the_values():
    explorer = explore_bins()
    assert explorer.picture.title.endswith("take 1,024 global atomics")
    explorer.controls["method"].value = "shared, up to 32 copies"
    assert "that fit: 32." in explorer.picture.notes[1]
    explorer.controls["bins"].value = 4096
    assert "that fit: 2." in explorer.picture.notes[1]
    assert explorer.picture.title.endswith("take 32,768 global atomics")


def test_who_deadlocks_and_who_races_is_as_the_chapter_says():
    explorer = explore_waits()
    assert explorer.picture.title == "All 64 cells are right, and there is no race"
    explorer.controls["programs"].value = 7
    assert explorer.picture.title.startswith("Deadlock: 6 waiting")
    explorer.controls["wait"].value = "the neighbours"
    assert explorer.picture.title == "All 112 cells are right, and there is no race"
    explorer.controls["resident"].value = 2
    assert explorer.picture.title.startswith("Deadlock: 2 waiting")
    explorer.controls["wait"].value = "nobody"
    assert explorer.picture.title.endswith("there is a race")
