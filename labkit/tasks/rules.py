"""Rules on technique, tested on the trace. Each says how a launch breaks it, or gives None."""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from labkit.sim import Access, Launch
from labkit.tasks.trials import Trial

Rule = Callable[[Launch, Trial], str | None]


def every(*rules: Rule) -> Rule:
    return lambda launch, trial: next(filter(None, (rule(launch, trial) for rule in rules)), None)


def accesses_to(launch: Launch, position: int) -> tuple[str, list[Access]]:
    """The reader's name for an argument, and the accesses to it that have a lane switched on."""
    name = launch.kernel.arg_names[position]
    return name, [access for access in launch.select(name) if access.offsets.size]


def loaded_at_most(launch: Launch, position: int, elements: int, why: str) -> str | None:
    name, accesses = accesses_to(launch, position)
    loaded = sum(access.offsets.size for access in accesses if access.kind != "store")
    return f"the kernel makes {loaded} loads from {name}, and {why}." if loaded > elements else None


def shared_out(position: int) -> Rule:
    """No program reads nearly all of an input. The scored trial has several programs."""

    def rule(launch: Launch, trial: Trial) -> str | None:
        name, accesses = accesses_to(launch, position)
        read: dict[int, set[int]] = defaultdict(set)
        for access in accesses if trial.scored else ():
            read[access.program].update(access.offsets.tolist())
        for program, elements in read.items():
            if len(elements) > 0.75 * (size := trial.arguments[position].numel()):
                return (
                    f"program {launch.program_id(program)} reads {len(elements):,} of the "
                    f"{size:,} elements of {name}. Each program must do its own share."
                )
        return None

    return rule


def own_block(position: int) -> Rule:
    """Each program reads only its own block of an input. The last argument is the block size."""

    def rule(launch: Launch, trial: Trial) -> str | None:
        name, accesses = accesses_to(launch, position)
        for access in accesses:
            if (foreign := access.offsets // trial.arguments[-1] != access.program).any():
                return (
                    f"program {access.program} reads {name}[{access.offsets[foreign][0]}]. Each "
                    f"program may read only its own block.\n{access.site}"
                )
        return None

    return rule


def loaded_through(position: int, *ways: str) -> Rule:
    """`ways` are among "block pointer" and "tensor descriptor"."""

    def rule(launch: Launch, _: Trial) -> str | None:
        name, accesses = accesses_to(launch, position)
        for access in accesses:
            if (way := launch.pointer_kinds[access.place]) not in ways:
                return f"{name} is read through a {way}, and not a {ways[0]}.\n{access.site}"
        return None

    return rule


def atomics_by_program(launch: Launch) -> dict[int, Counter[int]]:
    """How many global atomics each program makes on each address."""
    made: dict[int, Counter[int]] = defaultdict(Counter)
    for access in launch.select(kind="atomic"):
        if not access.buffer.on_chip:
            made[access.program].update(np.add(access.byte_offsets, access.buffer.address).tolist())
    return made
