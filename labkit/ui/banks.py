"""One warp's add to shared bins, drawn over the banks of shared memory."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from labkit.sim import Launch
from labkit.sim.memory import Ints
from labkit.sim.placement import OFF, Placement, explained
from labkit.sim.profile.requests import BANKS, banks_of
from labkit.ui.colours import ORANGE, SKY
from labkit.ui.picture import centred

TICKS = [0, 8, 16, 24, 31]


def shared_adds(launch: Launch) -> list[Ints]:
    """For each add to shared bins, in order: its banks, indexed by warp, thread and request."""
    adds = [access for access in launch.select(kind="atomic") if access.buffer.on_chip]
    if not adds:
        return []
    with explained(launch):
        placement = Placement(launch, assemble=True)  # as the profile does, so one compile serves
        return [banks_of(add, each) for add in adds for each in placement.instructions(add)]


def draw_banks(axes: Axes, banks: Ints, first_thread: int, upright: bool = False) -> None:
    """Stack the threads of one request on their banks. A wide panel has room for `upright`."""
    style: dict[str, Any] = {"size": 8} if upright else {"size": 6, "rotation": 90}
    queues = np.zeros(BANKS, np.int64)
    tallest = max(int(np.bincount(banks[banks != OFF], minlength=1).max()), 4)
    for lane in np.flatnonzero(banks != OFF):
        bank = banks[lane]
        queues[bank] += 1
        colour = SKY if queues[bank] == 1 else ORANGE
        axes.add_patch(Rectangle((bank - 0.5, queues[bank] - 0.5), 1, 1, fc=colour, ec="white"))
        if tallest <= 8:
            centred(axes, bank, queues[bank], first_thread + lane, **style)
    axes.set(xlim=(-0.5, BANKS - 0.5), ylim=(0.5, tallest + 0.5), xlabel="bank", ylabel="turn")
    axes.set_xticks(TICKS)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
