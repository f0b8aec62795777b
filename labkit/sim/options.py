"""How the simulator is to run, and how much it is to check."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from labkit.sim.cards import card_of

MAX_STEPS = 500_000
MAX_LANES = 2**26
MAX_RECORD = 2**28

Tensors = Iterable[torch.Tensor] | Mapping[str, torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The defaults make every check.

    Attributes:
        arch: Such as "L4" or "sm_90". None takes each program as one thread, on an H100.
        seed: Picks the order in which the programs' memory accesses interleave.
        resident: How many programs run at once. By default, as many as the fake GPU would hold,
            and with no fake GPU, 132.
        shuffle: Start the programs in a random order instead of by id.
        undefined: What a masked load with no `other` gives.
        tensors: Tensors that kernels reach through a table of pointers, with or without names.
        max_steps: The most memory accesses and loop trips of one launch.
        max_lanes: The most elements that one launch may access, masked ones included.
        max_record: The most bytes that the trace keeps of the launches before the latest, their
            tensors included. None keeps everything.
        fake_gpu: Make PyTorch and Triton answer as if there were a GPU. Each launch is then
            compiled, every autotune configuration runs, and memory from `torch.empty` is watched.
        winner: Skip tuning, as if the autotune configuration that a launch or a finding names
            so had won it. A kernel that has no such configuration takes its first that fits.
        tracks_taint: Follow undefined and non-finite values to see whether they reach a result.
        real_layouts: Compile a kernel whose inline PTX depends on which threads hold an element.
            If not, the elements are dealt out to the threads in order.
        samples: On a fake GPU, run some programs of a launch that is past the limits.
        allows_cpu: Whether a fake GPU takes a launch whose tensors are all on the CPU.
        heeds_comments: Whether `# labkit: ignore[kind]` on a line accepts such a warning.
        keeps_going: Whether the function goes on after a launch that failed, whose results are then
            unknown. What a GPU would refuse still raises.
        keeps_values: Keep what each load read, and PyTorch's operations, for `Trace.explain`.
        stops_at_race: Whether a race ends the function, as other errors do.
        warns: Whether warnings also go to Python's `warnings`.
    """

    arch: str | None = "sm_90"
    seed: int = 0
    resident: int | None = None
    shuffle: bool = False
    undefined: float = 0.0
    tensors: Tensors = ()
    max_steps: int = MAX_STEPS
    max_lanes: int = MAX_LANES
    max_record: int | None = MAX_RECORD
    fake_gpu: bool = True
    winner: str | None = None
    tracks_taint: bool = True
    real_layouts: bool = True
    samples: bool = False
    allows_cpu: bool = True
    heeds_comments: bool = False
    keeps_going: bool = False
    keeps_values: bool = False
    stops_at_race: bool = True
    warns: bool = False

    def __post_init__(self) -> None:
        if self.arch is not None:
            card_of(self.arch)
        if not isinstance(self.seed, int):
            raise TypeError(f"seed={self.seed!r} must be an integer")
        if not isinstance(self.undefined, int | float):
            raise TypeError(f"undefined={self.undefined!r} must be a number")
        for name, least in ("resident", 1), ("max_steps", 1), ("max_lanes", 1), ("max_record", 0):
            if (value := getattr(self, name)) is None and name in ("resident", "max_record"):
                continue
            if not isinstance(value, int):
                raise TypeError(f"{name}={value!r} must be an integer")
            if value < least:
                raise ValueError(f"{name}={value} must be at least {least}")
        object.__setattr__(self, "tensors", by_name(self.tensors))


def by_name(tensors: Tensors) -> Mapping[str, torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        tensors = [tensors]
    if not isinstance(tensors, Mapping):
        tensors = {f"tensors[{i}]": tensor for i, tensor in enumerate(tensors)}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensors= takes torch tensors, but {name} is {type(tensor).__name__}")
    return tensors
