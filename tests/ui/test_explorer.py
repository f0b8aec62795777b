import dataclasses

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit import bench, cli, ui
from labkit.bench import report
from labkit.ui import charts
from labkit.ui.explorer import slider
from labkit.ui.picture import Sheet


@triton.jit
def fill(x_ptr, BLOCK: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, BLOCK), 1 < 2)


def test_a_block_size_that_does_not_compile_shows_its_reason():
    statuses = []

    def draw(block):
        labkit.compile(fill, torch.ones(8), block)
        return Sheet(f"block {block}", 0.1).finish()

    explorer = ui.Explorer(draw, block=slider("BLOCK", [2, 3, 4], 2))
    explorer._status.observe(lambda change: statuses.append(change.new), "value")
    explorer.controls["block"].value = 3
    assert "Working" in statuses[0]
    assert "power of 2" in statuses[1] and "1 &lt; 2" in statuses[1]
    assert explorer._image.layout.display == "none", "the old picture would mislead"
    explorer.controls["block"].value = 4
    assert (statuses[-1], explorer.error, explorer.picture.title) == ("", None, "block 4")


def test_a_still_goes_with_the_widget_and_follows_its_controls(in_child):
    result = in_child(
        """
        from IPython import InteractiveShell
        from IPython.utils.capture import capture_output
        from labkit import ui
        from labkit.ui.explorer import slider
        from labkit.ui.picture import Sheet

        InteractiveShell.instance()
        explorer = ui.Explorer(lambda n: Sheet(f"<{n}>", 0.1).finish(), n=slider("n", [1, 2], 1))
        with capture_output() as captured:
            explorer._ipython_display_()
            explorer.controls["n"].value = 2
        widget, first, second = captured.outputs
        assert "application/vnd.jupyter.widget-view+json" in widget.data
        assert second.update and second.transient == first.transient
        for n, still in enumerate([first, second], 1):
            assert "image/png" in still.data and "bring it to life" in still.data["text/html"]
            assert f'alt="&lt;{n}&gt;' in still.data["text/html"]
        """
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("chapter", cli.BENCHMARKED)
@pytest.mark.sweep
def test_every_recorded_case_is_drawn_with_its_card_and_date(chapter, tmp_path):
    cases = [case for case in cli.all_cases().values() if case.chapter == chapter]
    explorer = ui.BenchmarkExplorer(cases, tmp_path / "none")
    for case in cases:
        explorer.case.value = case.name
        for control in (explorer.runs.controls[name] for name in ("swept", "run", "against")):
            control.index = len(control.options) - 1 if control.options else None
            assert explorer.runs.error is None
        assert explorer.runs.picture.title.startswith(case.title)
        assert report.recorded(chapter, case.name)[0].origin in explorer.runs.picture.notes[0]
    assert explorer.bar.start.disabled != torch.cuda.is_available()


@pytest.mark.parametrize(("second", "verdict"), [(101, "are within 2%"), (103, "a is fastest")])
def test_a_tie_is_not_called_a_win(second, verdict):
    copy = bench.recordings()[0]
    rivals = [
        dataclasses.replace(copy, method=method, role="peer", median_us=us)
        for method, us in (("a", 100), ("b", second))
    ]
    assert charts.run_chart([copy, *rivals]).title.endswith(verdict)
