"""How fast each part of a card is: its published figures, and what microbenchmarks found.

The measured figures are an H100's, from `tools/estimates/microbenchmarks.py`. Each is kept in
cycles, or as a share of a published figure, so that it carries over to other cards.
"""

from typing import NamedTuple

from labkit.sim.cards import Card

# Dense float16 FLOPs of one SM in a cycle, with float32 sums, by architecture. GeForce cards run
# those at half the rate of their professional twins.
_TENSOR_FLOPS = {75: 1024, 80: 2048, 86: 1024, 87: 2048, 89: 1024, 90: 4096, 100: 8192, 103: 8192}
_FLOAT64_LANES = {80: 32, 90: 64, 100: 64}


class Rates(NamedTuple):
    # Published.
    cycles_per_us: float
    memory_peak: float  # bytes a microsecond
    tensor_flops: float  # of one SM in a cycle
    lanes: dict[str, int]  # the results that each kind of arithmetic gives in a cycle, on one SM
    l2_size: int  # bytes
    link_bytes: int = 64  # from L2 to one SM in a cycle. Stores go the other way at half of that

    # Measured: starting.
    launch_us: float = 3.9
    start_cycles: int = 157  # between two programs' starts on one SM
    handover_cycles: int = 355  # from a program's end until the next one runs in its place
    # Memory, as shares of its peak.
    one_way_share: float = 0.965
    copy_share: float = 0.905
    half_line_bytes: int = 100  # reading 64 bytes of a cache line takes as long as so many
    l2_share: float = 0.64  # of L2's size is how much data it holds, as its halves keep copies
    # L2, in cycles of each SM while all SMs ask at once.
    l2_write_bytes: float = 15  # that it takes from each SM in a cycle
    l2_read_cycles: float = 2.0  # for a request to one cache line
    l2_write_cycles: float = 4.0
    atomic_cycles: float = 2.9  # for each sector
    returning_atomic_cycles: float = 4.5
    # Cycles between two atomics on one slice of L2, and between two float adds to one sector.
    slice_cycles: float = 1.45
    float_add_cycles: float = 3.5
    l1_lines: float = 3.5  # that L1 looks up in a cycle
    # Latencies, in cycles.
    shared_latency: int = 24
    barrier_latency: int = 20
    l1_latency: int = 40
    l2_latency: int = 284
    memory_latency: int = 800
    fence_latency: int = 886
    # The share of their peak that the tensor cores keep up, the share of the clock rate that is
    # left while they work, and the share of their speed that Hopper's older `mma` gets.
    tensor_share: float = 0.958
    tensor_clock: float = 0.835
    mma_share: float = 1.0
    # Two limits of a and b take (a**p + b**p) ** (1 / p) together. This is p where one queues for
    # the other, and where they run side by side.
    queued_sharpness: float = 2.2
    side_by_side_sharpness: float = 3.4

    @property
    def l2_bytes(self) -> float:
        """How much different data L2 holds."""
        return self.l2_share * self.l2_size


def rates_of(card: Card) -> Rates:
    float32 = 64 if card.arch <= 80 else 128
    return Rates(
        cycles_per_us=card.clock_mhz,
        memory_peak=2 * card.memory_clock_mhz * card.bus_bits / 8,
        tensor_flops=_TENSOR_FLOPS.get(card.arch, 1024) / (2 if "RTX" in card.name else 1),
        lanes={
            "float32": float32,
            "16-bit float": 128 if card.arch in (80, 90, 100, 103) else 64,
            "integer multiply": 64,
            "integer and logic": 64,
            "special function and conversion": 16,
            "float64": _FLOAT64_LANES.get(card.arch, 2),
        },
        l2_size=card.l2_mib * 2**20,
        mma_share=0.545 if card.arch == 90 else 1.0,
    )
