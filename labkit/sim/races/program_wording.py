"""The findings about races between programs, each with its message and its likeliest cure."""

from labkit.sim.access import VERBS, Access
from labkit.sim.findings import Finding
from labkit.sim.memory import element
from labkit.sim.record import LaunchRecord

_MOST_FLAGS = 200  # accesses that are searched for advice


def conflict(
    launch: LaunchRecord, first: Access, second: Access, address: int, same: bool
) -> Finding:
    """Two programs' accesses to `address` that nothing orders."""
    index = second.buffer.index_of(address - second.buffer.address)
    target = element(second.argument, index)
    who = launch.name_programs([first.program, second.program])
    if same:
        lines = [f"{who} both store the same value to {target}. That is harmless, but wasted."]
    else:
        lines = [f"{who} race on {target}: nothing makes one of them go first."]
    for access in (first, second):
        alias = "" if access.argument == second.argument else f" through {access.argument}"
        verb = f"{VERBS[access.kind]} it{alias}"
        lines.append(f"Program {launch.program_id(access.program)} {verb}:\n{access.site}")
    if not same:
        lines.append(_race_advice(launch, first, second, address))
    return Finding(
        "same-value" if same else "race",
        "\n".join(lines),
        second.site,
        second.argument,
        index,
        (first.program, second.program),
        accesses=(first, second),
    )


def _race_advice(launch: LaunchRecord, first: Access, second: Access, address: int) -> str:
    # Atomics between the two accesses suggest a hand-over through a flag that fell short.
    atomics = [a for a in launch.accesses[: second.step + 1] if a.order and not a.buffer.on_chip]
    between = [a for a in atomics if a.step >= first.step]
    if any(a.order and not a.order.crosses_programs for a in between):
        return 'scope="cta" is atomic within one program only. Between programs use scope="gpu".'
    before = [a for a in atomics if a is not second]
    one, other = _loose_look(before, first), _loose_look(before, second)
    if one and other and one.site == other.site and _overlap(one, other):
        return (
            "Both got past the same wait. If that is a lock, the look and the set must be one "
            "step: tl.atomic_cas(lock, 0, 1), or ll.wait(lock, 0, update=1)."
        )
    # A flag is one that the first program sets after its access, and the second then reads.
    signals = [a for a in between if a.program == first.program and a.kind != "load"]
    looks = [a for a in between if a.program == second.program and a.kind != "store"]
    pairs = [
        (signal.order, look.order)
        for signal in signals[-_MOST_FLAGS:]
        for look in looks[-_MOST_FLAGS:]
        if signal is not first and look is not second and signal.step < look.step
        if signal.order and look.order and not signal.changed_nothing and _overlap(signal, look)
    ]
    if pairs and not any(sent.releases for sent, _ in pairs):
        return 'If a flag hands this over, the atomic that sets it needs sem="release".'
    if pairs and not any(seen.acquires for _, seen in pairs):
        return 'If a flag hands this over, the atomic that reads it needs sem="acquire".'
    if (first.order is None) != (second.order is None):
        return _plain_beside_atomic(second if first.order else first, atomics)
    if pairs:
        return (
            "A release and an acquire came between, but did not order these two. If the wait can "
            "see an old signal, clear the flag before each launch, and give each round its own "
            "value. If it is a lock, the look and the set must be one step."
        )
    writer, reader = (first, second) if second.kind == "load" else (second, first)
    earlier = launch.accesses[: writer.step]
    if (
        reader.kind == "load"
        and any(
            a.program == writer.program and a.order and a.order.releases and not a.changed_nothing
            for a in earlier
        )
        and any(a.program == writer.program and a.site == writer.site for a in earlier)
    ):
        return (
            f"Program {launch.program_id(writer.program)} writes here again without waiting to "
            f"hear that program {launch.program_id(reader.program)} has finished reading. Reusing "
            "memory takes a second hand-over, from the reader back to the writer."
        )
    if _waited_too_little(launch, reader, writer) or _waited_too_little(launch, writer, reader):
        return (
            "One got past its wait before the other had signalled. If the flag can hold an old "
            "signal, clear it before each launch. If not, check what the wait waits for."
        )
    return _without_flags(launch, first, second, address)


def _plain_beside_atomic(plain: Access, atomics: list[Access]) -> str:
    if plain.kind == "load":
        return (
            "If the load wants the finished result, move it to a later launch. If it looks at a "
            "flag, it must be atomic too, as ll.wait is."
        )
    own = (a for a in atomics if a.program == plain.program and a.step < plain.step)
    clears = plain.values is not None and not plain.values.any()
    if clears and not any(_overlap(a, plain) for a in own):
        return (
            "Programs start in any order, so a kernel cannot clear what they share. Drop the "
            "store, and clear the tensor before each launch, as with .zero_()."
        )
    return (
        "If the store gives a starting value, fill the tensor before each launch instead. If it is "
        "an update, a signal or an unlock, it must be atomic too, as ll.signal is."
    )


def _waited_too_little(launch: LaunchRecord, waiter: Access, other: Access) -> bool:
    """Whether a flag that `waiter` had looked at is one that `other` sets only afterwards."""
    before, after = launch.accesses[: waiter.step], launch.accesses[other.step + 1 :]
    looks = [a for a in before if a.program == waiter.program and a.order and _is_poll(a)]
    signals = [a for a in after if a.program == other.program and a.order and a.kind != "load"]
    return any(
        look.step < signal.step and look.site != signal.site and _overlap(look, signal)
        for look in looks[-_MOST_FLAGS:]
        for signal in signals[:_MOST_FLAGS]
    )


def _without_flags(launch: LaunchRecord, first: Access, second: Access, address: int) -> str:
    """The cure follows from which of the two programs store to the address."""
    writers = {
        a.program
        for a in launch.accesses
        if a.kind != "load" and a.program in (first.program, second.program)
        if address in a.addresses
    }
    if len(writers) == 2:
        return (
            "If both should contribute, combine them with an atomic, such as tl.atomic_add, or "
            "under a lock. If each should have its own element, mend the offsets: they need every "
            "program id, times its block size or stride, and no index that repeats."
        )
    return (
        "If the load wants the old value, store to another tensor. If it wants the new one, move "
        "it to a later launch, or hand the element over with a release and an acquire."
    )


def _loose_look(atomics: list[Access], access: Access) -> Access | None:
    """The poll that led to `access`, if its flag was set only on a later line, or by nobody."""
    own = [a for a in atomics if a.program == access.program and a.step < access.step]
    if not own:
        return None
    last = own.pop()
    if all(_is_poll(a) for a in atomics if _overlap(a, last)):
        return last
    if own and _is_poll(own[-1]) and own[-1].site != last.site and _overlap(own[-1], last):
        return own[-1]
    return None


def _is_poll(access: Access) -> bool:
    return access.changed_nothing or access.kind == "load"


def _overlap(a: Access, b: Access) -> bool:
    start, other = a.buffer.address, b.buffer.address
    return start + a.start < other + b.end and other + b.start < start + a.end


def lanes_collide(launch: LaunchRecord, access: Access, offset: int) -> Finding:
    index = access.buffer.index_of(offset)
    return Finding(
        "colliding-store",
        f"{launch.name_programs([access.program])} stores different values to "
        f"{element(access.argument, index)} from several lanes of one store, and any of them may "
        f"win.\n{access.site}\nIf all should contribute, combine them with an atomic. If each "
        "should have its own element, mend the offsets, or mask off the lanes that are spare.",
        access.site,
        access.argument,
        index,
        (access.program,),
        accesses=(access,),
    )
