"""Whether a launch would start on the chosen card, and whether it is small enough to simulate."""

import math

import triton

from labkit._triton.compiler import check_options
from labkit._triton.interpreter.functions import first_line
from labkit._triton.refusals import lacks_allocator, refusal
from labkit._triton.threads.outline import WARP
from labkit.sim import rehearsal
from labkit.sim.compiled import Compiled, arch_number
from labkit.sim.errors import TOO_LARGE, KernelError, Site
from labkit.sim.machine import Settings
from labkit.sim.profile.occupancy import CARDS, occupancy
from labkit.sim.reports import name_limit
from labkit.sim.trace import Launch

_MOST_THREADS = 1024
_TENSOR_MEMORY = 512  # columns
_SURELY_OVER = 1.2  # an estimate this many times the limit is not worth putting to the test


class Refused(KernelError):
    """On a GPU this raises too, so a program may expect it. The subclasses are Triton's as well."""

    passed_over = False  # whether the autotuner would go on to its next configuration

    def __init__(self, message: str, site: Site) -> None:
        Exception.__init__(self, message)
        self.argument, self.index, self.programs, self.site = None, None, (), site

    def __str__(self) -> str:
        return str(self.args[0])


class CompilerError(Refused, triton.CompilationError):
    pass


class ResourceError(Refused, triton.OutOfResources):
    passed_over = True


class TooLargeError(KernelError):
    _unchecked = TOO_LARGE


def check_card(launch: Launch) -> None:
    kernel, arch = launch.kernel, launch._arch
    card = CARDS[arch_number(arch)]

    def too_much(what: str, needed: int, limit: int, cure: str) -> ResourceError:
        site = first_line(kernel)
        return ResourceError(
            f"{kernel.__name__} cannot launch on {arch}, such as {card.name}: it needs "
            f"{needed:,} {what}, and the limit is {limit:,}.\n{site}\n{cure}",
            site,
        )

    warps = launch.arguments.get("num_warps", 4)
    if isinstance(warps, int) and WARP * warps > _MOST_THREADS:
        raise too_much("threads in a program", WARP * warps, _MOST_THREADS, "Lower num_warps.")
    check_options(kernel, dict(launch.arguments))
    compiled = _compile(launch)
    metadata = compiled._kernel.metadata
    smaller = "Use smaller blocks, or lower num_stages."
    if metadata.shared > (limit := 1024 * card.shared_kib - card.reserved_shared):
        raise too_much("bytes of shared memory for a program", metadata.shared, limit, smaller)
    if (columns := metadata.tmem_size or 0) > _TENSOR_MEMORY:
        raise too_much("columns of tensor memory", columns, _TENSOR_MEMORY, smaller)
    if metadata.launch_cooperative_grid:
        fit = card.sms * occupancy(compiled, metadata.num_warps).programs_per_sm
        if (programs := math.prod(launch.grid)) > fit:
            cure = "A cooperative grid must be resident all at once. Launch fewer programs."
            raise too_much("resident programs", programs, fit, cure)
    if lacks_allocator(metadata):
        site = first_line(kernel)
        raise Refused(
            f"{kernel.__name__} makes a tensor descriptor, for which Triton needs memory, but no "
            f"allocator was set.\n{site}\nCall triton.set_allocator before the launch.",
            site,
        )


def _compile(launch: Launch) -> Compiled:
    try:
        return launch.compile(launch._arch)
    except (triton.TritonError, RuntimeError) as error:
        reason, function, lines_down, passed_over = refusal(launch.kernel, error)
    site = first_line(function, lines_down)
    refused = CompilerError(
        f"the compiler refuses {launch.kernel.__name__} for {launch._arch}.\n{site}\n{reason}", site
    )
    refused.passed_over = passed_over
    raise refused


def check_size(launch: Launch, settings: Settings) -> None:
    programs = math.prod(launch.grid)
    steps, lanes = rehearsal.estimate(launch, settings)
    steps = max(steps, programs)
    if (times := max(steps / settings.max_steps, lanes / settings.max_lanes)) > _SURELY_OVER:
        option = "max_steps" if times == steps / settings.max_steps else "max_lanes"
        site = first_line(launch.kernel)
        raise TooLargeError(
            f"{launch.kernel.__name__} is too large to simulate, and was NOT checked. Its "
            f"{programs:,} program{'s' * (programs != 1)} would access about {lanes:,.0f} "
            f"elements in {steps:,.0f} steps, "
            f"{times:,.1f} times the limit ({option}={getattr(settings, option):,})."
            f"\n{site}\n"
            "Use a smaller input, with sizes as awkward as the real ones. Or raise the limit with "
            f"{name_limit(option)}.",
            site=site,
        )
