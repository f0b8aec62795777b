"""Chapter 7's explorers. Each opens on a slow setting, for the reader to mend."""

from labkit.lessons.limits import figures, sweep
from labkit.ui.kernel_explorer import KernelExplorer, footprints


def explore_softmax() -> KernelExplorer:
    start = {"BLOCK": 256, "num_warps": 4, "STAGES": 1}
    return KernelExplorer(sweep.SOFTMAX, start, footprints("x_ptr"))


def explore_matmul() -> KernelExplorer:
    start = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 1}
    return KernelExplorer(sweep.MATMUL, start, footprints("out_ptr"))


def explore_attention() -> KernelExplorer:
    pictures = {"tiles of scores": lambda run, _: figures.score_tiles(run.launch)}
    return KernelExplorer(sweep.ATTENTION, {}, pictures | footprints("out_ptr"))
