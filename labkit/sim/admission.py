"""Whether a launch would start on a GPU: its grid, its compilation and its resources."""

import math
from typing import Any, NoReturn

from labkit.sim import sampling
from labkit.sim.cards import WARP, card_of
from labkit.sim.compiled import Compiled
from labkit.sim.findings import Finding, Stop
from labkit.sim.internals import refusals
from labkit.sim.internals.compiler import check_options
from labkit.sim.internals.interpreter.functions import first_line
from labkit.sim.options import Options
from labkit.sim.profile.occupancy import occupancy
from labkit.sim.record import LaunchRecord

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_MOST_THREADS = 1024
_TENSOR_MEMORY = 512  # columns
_SMALLER = "Use smaller blocks, or lower num_stages."


def grid_sizes(grid: Any) -> tuple[int, ...]:
    if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 3:
        raise TypeError(f"grid={grid!r} must be a tuple of one to three integers, such as (4,)")
    if not all(hasattr(size, "__index__") for size in grid):
        raise TypeError(f"grid={grid!r} must hold integers; triton.cdiv(n, BLOCK) gives one")
    return tuple(map(int, grid))


def check_grid(launch: LaunchRecord) -> None:
    for axis, (size, limit) in enumerate(zip(launch.grid, _GRID_LIMITS, strict=False)):
        if not 0 <= size <= limit:
            problem = (
                f"has {size:,} programs on grid axis {axis}, where a GPU allows 0 to {limit:,}"
            )
            _refuse(launch, "grid", problem, "Put a large count on axis 0.")


def check_syntax(launch: LaunchRecord, options: Options) -> None:
    """Ask the compiler about a kernel that has Python which it may not take, such as `break`."""
    if refusals.has_doubtful_syntax(launch.kernel):
        _compile(launch, options)


def admit(launch: LaunchRecord, options: Options) -> int:
    """Stop a launch that its card would refuse. Gives how many of its programs run at once."""
    card, programs = card_of(launch.arch), math.prod(launch.grid)

    def need(what: str, needed: int, limit: int, cure: str) -> None:
        if needed > limit:
            problem = (
                f"cannot launch on {launch.arch}, such as {card.name}: it needs {needed:,} {what}, "
                f"and the limit is {limit:,}"
            )
            _refuse(launch, "resources", problem, cure, skippable=True)

    if isinstance(warps := launch.arguments.get("num_warps", 4), int):
        need("threads in a program", WARP * warps, _MOST_THREADS, "Lower num_warps.")
    compiled = _compile(launch, options)
    metadata = compiled.kernel.metadata
    need("bytes of shared memory for a program", metadata.shared, card.shared_per_program, _SMALLER)
    need("columns of tensor memory", metadata.tmem_size or 0, _TENSOR_MEMORY, _SMALLER)
    if refusals.lacks_allocator(metadata):
        problem = (
            "makes a tensor descriptor, for which Triton needs memory, but no allocator was set"
        )
        _refuse(launch, "no-allocator", problem, "Call triton.set_allocator before the launch.")
    fit = card.sms
    if programs > fit and (metadata.launch_cooperative_grid or not options.resident):
        fit *= max(occupancy(compiled, metadata.num_warps).programs_per_sm, 1)
    if metadata.launch_cooperative_grid:
        cure = "A cooperative grid must be resident all at once. Launch fewer programs."
        need("resident programs", programs, fit, cure)
    return options.resident or fit


def _refuse(launch: LaunchRecord, kind: str, problem: str, cure: str, **facts: Any) -> NoReturn:
    site = first_line(launch.kernel)
    raise Stop(Finding(kind, f"{launch.name} {problem}.\n{site}\n{cure}", site, **facts))


def _compile(launch: LaunchRecord, options: Options) -> Compiled:
    check_options(launch.kernel, dict(launch.arguments))
    try:
        return launch.compile(launch.arch)
    except refusals.ERRORS as error:
        refusal = refusals.explain(launch.kernel, error)
    heading = f"the compiler refuses {launch.name} for {launch.arch}"
    # The interpreter knows the kernel's values, so it often has a plainer account of a mistake.
    if not refusal.skippable and (mistake := sampling.first_mistake(launch, options)):
        raise Stop(Finding("compile", f"{heading}: {mistake}", mistake.site))
    text = f"{heading}.\n{refusal.site}\n{refusal.reason}"
    raise Stop(Finding("compile", text, refusal.site, skippable=refusal.skippable))
