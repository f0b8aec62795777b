"""Whether a launch would start on a GPU: its grid, its compilation and its resources."""

import math
from typing import Any, NoReturn

import torch

from labkit.sim import sampling
from labkit.sim.cards import WARP, card_of
from labkit.sim.compiled import STATIC_SHARED, Compiled
from labkit.sim.findings import Finding, Stop
from labkit.sim.internals import fake_gpu, refusals
from labkit.sim.internals.compiler import check_options
from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.internals.launches import LaunchError
from labkit.sim.internals.tensors import tensors_among
from labkit.sim.options import Options
from labkit.sim.profile.occupancy import occupancy
from labkit.sim.record import LaunchRecord

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_MOST_THREADS = 1024
_TENSOR_MEMORY = 512  # columns
_FEWER_BINS = "Make fewer copies of the bins, or give each program a part of them."
_SMALLER = "Lower num_stages, or use smaller blocks, with a grid and loops that cover the input."


def grid_sizes(grid: Any) -> tuple[int, ...]:
    if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 3:
        problem = "be a tuple of one to three integers, such as (4,) with its comma"
    elif not all(hasattr(size, "__index__") for size in grid):
        problem = "hold integers; triton.cdiv(n, BLOCK) gives one"
    else:
        return tuple(map(int, grid))
    raise LaunchError(f"grid={grid!r} must {problem}")


def check_grid(launch: LaunchRecord) -> None:
    for axis, (size, limit) in enumerate(zip(launch.grid, _GRID_LIMITS, strict=False)):
        if not 0 <= size <= limit:
            problem = (
                f"has {size:,} programs on grid axis {axis}, where a GPU allows 0 to {limit:,}"
            )
            cure = "Put a large count on axis 0, and read it with tl.program_id(0)."
            if size < 0 or axis == 0:
                cure = "Check the count: it is usually triton.cdiv(n, BLOCK)."
            _refuse(launch, "grid", problem, cure)


def check_syntax(launch: LaunchRecord, options: Options) -> None:
    """Ask the compiler about a kernel that has Python which it may not take, such as `break`."""
    if refusals.may_have_unsupported_syntax(launch.kernel):
        _compile(launch, options)


def admit(launch: LaunchRecord, options: Options) -> int:
    """Stop a launch that its card would refuse. Gives how many of its programs run at once."""
    check_grid(launch)
    card, programs = card_of(launch.arch), math.prod(launch.grid)

    def need(what: str, needed: int, limit: int, cure: str) -> None:
        if needed > limit:
            problem = (
                f"cannot launch on {card.name} (sm_{card.arch}): it needs {needed:,} {what}, "
                f"and the limit is {limit:,}"
            )
            _refuse(launch, "resources", problem, cure, skippable=True)

    if isinstance(warps := launch.arguments.get("num_warps", 4), int):
        need("threads in a program", WARP * warps, _MOST_THREADS, "Lower num_warps.")
    compiled = _compile(launch, options)
    metadata = compiled.kernel.metadata
    need("bytes of shared memory for a program", metadata.shared, card.shared_per_program, _SMALLER)
    if declared := compiled.shared - metadata.shared:
        # Triton asks the driver for more only if its own share is over the limit.
        limit = STATIC_SHARED if metadata.shared <= STATIC_SHARED else card.shared_per_program
        what = f"bytes of shared memory, with {declared:,} for shared bins or inline PTX"
        need(what, compiled.shared, limit, f"{_FEWER_BINS} Or {_SMALLER.lower()}")
    need("columns of tensor memory", metadata.tmem_size or 0, _TENSOR_MEMORY, _SMALLER)
    if refusals.lacks_allocator(metadata):
        problem = (
            "makes a tensor descriptor, for which Triton needs memory, but no allocator was set"
        )
        cure = (
            "Before the launch, call triton.set_allocator(lambda size, align, stream: "
            'torch.empty(size, dtype=torch.int8, device="cuda")).'
        )
        _refuse(launch, "no-allocator", problem, cure)
    _check_devices(launch, options)
    fit = card.sms
    if programs > fit and (metadata.launch_cooperative_grid or not options.resident):
        fit *= max(occupancy(compiled, metadata.num_warps).programs_per_sm, 1)
    if metadata.launch_cooperative_grid:
        cure = "All must be resident at once. Launch fewer, each looping over more of the work."
        need("resident programs", programs, fit, cure)
    return options.resident or fit


def _check_devices(launch: LaunchRecord, options: Options) -> None:
    """A kernel reaches the memory of the current GPU, and the host's if that is pinned."""
    tensors = tensors_among(launch.arguments)
    places = {
        name: fake_gpu.place_of(fake_gpu.storage_of(each)) for name, each in tensors if each.numel()
    }
    if options.allows_cpu and all(place is None for place in places.values()):
        return
    current = torch.cuda.current_device()
    for name, place in places.items():
        if place is None:
            problem = f"is given {name} on the CPU, where a GPU cannot reach it"
            cure = "Make it on the GPU, with device=x.device. An input can go by .to(x.device)."
            _refuse(launch, "device", problem, cure, argument=name)
        if place not in (current, fake_gpu.PINNED):
            problem = f"runs on the current device, cuda:{current}, but {name} is on cuda:{place}"
            cure = "Keep all on one device, and launch inside `with torch.cuda.device(x.device):`."
            _refuse(launch, "device", problem, cure, argument=name)


def _refuse(launch: LaunchRecord, kind: str, problem: str, cure: str, **facts: Any) -> NoReturn:
    site = first_line(launch.kernel)
    raise Stop(Finding(kind, f"{launch.name} {problem}.\n{site}\n{cure}", site, **facts))


def _compile(launch: LaunchRecord, options: Options) -> Compiled:
    check_options(launch.kernel, dict(launch.arguments))
    heading = f"the compiler refuses {launch.name} for {launch.arch}"

    def stop_at_mistake() -> None:
        """The interpreter knows the kernel's values, so it often has a plainer account."""
        if mistake := sampling.first_mistake(launch, options):
            raise Stop(Finding("compile", f"{heading}: {mistake}", mistake.site))

    if site := refusals.chained_assignment(launch.kernel):
        cure = "A kernel cannot chain assignments. Give each name a line of its own."
        raise Stop(Finding("compile", f"{heading}.\n{site}\n{cure}", site))
    if refusals.has_bare_while(launch.kernel):
        stop_at_mistake()
    try:
        return launch.compile(launch.arch)
    except refusals.ERRORS as error:
        refusal = refusals.explain(launch.kernel, error, heading)
    if not refusal.skippable:
        stop_at_mistake()
    raise Stop(refusal)
