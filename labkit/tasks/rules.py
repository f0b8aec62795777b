"""Rules on technique. Each says how an attempt with the right values breaks it, or gives None."""

from collections import defaultdict
from collections.abc import Callable

from labkit.tasks.trials import Attempt

Rule = Callable[[Attempt], str | None]


def shared_out(position: int) -> Rule:
    """No program reads nearly all of an input. The scored trial has several programs."""

    def rule(attempt: Attempt) -> str | None:
        name, accesses = attempt.accesses_to(position)
        read: dict[int, set[int]] = defaultdict(set)
        for access in accesses if attempt.trial.scored else ():
            read[access.program].update(access.offsets.tolist())
        for program, elements in read.items():
            if len(elements) > 0.75 * (size := attempt.trial.arguments[position].numel()):
                return (
                    f"program {attempt.launch.program_id(program)} reads {len(elements):,} of the "
                    f"{size:,} elements of {name}. Each program must do its own share."
                )
        return None

    return rule


def own_block(position: int) -> Rule:
    """Each program reads only its own block of an input. The last argument is the block size."""

    def rule(attempt: Attempt) -> str | None:
        name, accesses = attempt.accesses_to(position)
        for access in accesses:
            if (foreign := access.offsets // attempt.trial.arguments[-1] != access.program).any():
                return (
                    f"program {access.program} reads {name}[{access.offsets[foreign][0]}]. Each "
                    f"program may read only its own block.\n{access.site}"
                )
        return None

    return rule


def reached_through(position: int, *ways: str) -> Rule:
    """The `ways` to an argument: "plain pointer", "block pointer" or "tensor descriptor"."""

    def rule(attempt: Attempt) -> str | None:
        name, accesses = attempt.accesses_to(position)
        for access in accesses:
            if (way := attempt.launch.pointer_kinds[access.place]) not in ways:
                return f"{name} is reached through a {way}, and not a {ways[0]}.\n{access.site}"
        return None

    return rule
