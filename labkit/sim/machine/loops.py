"""Tells a `while` loop that waits for another program from one that is making progress."""

from collections.abc import Callable
from typing import Any

# The nanoseconds by which a clock jumps, each time that one loop is stuck: from half a minute to
# decades. A loop that outlasts them all has no timeout.
_JUMPS = (2**35, 2**48, 2**60)


class Loop:
    """One run of a `while` loop, watched for trips that can only repeat themselves.

    If a trip changed no memory, left the loop's variables as they were, and would read the same
    values again, then so would the next. The program waits until someone else writes.
    """

    def __init__(self, machine: Any, same: Callable[[Any, Any], bool]) -> None:
        self._machine = machine
        self._same = same
        self._program = machine.scheduler.current
        if self._program.readings is None:
            self._program.readings = []
        self._readings = self._program.readings
        self._trips = self._mark = self._changes = self._time_checks = 0
        self._state: object = None
        self._jumps, self._started = list(_JUMPS), self._program.clock

    def trip(self, state: object, has_timeout: bool = False) -> bool:
        """Call before each test of the loop's condition. False when a timeout has run out."""
        machine, program = self._machine, self._program
        timed = program.time_checks > self._time_checks and bool(self._jumps)  # it read the clock
        stuck = False
        machine.count(0)
        if self._trips > (limit := machine.options.max_steps // 10):
            raise machine.fault(
                "endless-loop",
                f"has gone round this loop {limit:,} times, so it probably never ends. Check "
                "that each trip moves towards the end, and cannot step over it. If it is only "
                "long, raise the limit, a tenth of labkit.simulate(max_steps=...)",
            )
        if self._trips and program.changes == self._changes and self._same(state, self._state):
            readings = self._readings[self._mark :]
            stuck = not readings
            if stuck and not timed:
                problem = (
                    "is in an endless loop: nothing in it changes its condition. Check that each "
                    "trip takes a step, and that the step is not zero."
                )
                raise machine.fault("endless-loop", problem)
            if readings and not any(reading.outdated() for reading in readings):
                program.has_timeout, program.timed_out = has_timeout or timed, False
                machine.launch.waits.append((program.id, len(machine.launch.accesses)))
                machine.scheduler.park(readings)
                stuck = program.timed_out
            if stuck and timed:
                program.clock += self._jumps.pop(0)
                program.clock_on_time, program.is_late = self._started, bool(readings)
        self._trips += 1
        self._time_checks = program.time_checks
        self._state, self._mark, self._changes = state, len(self._readings), program.changes
        return not (has_timeout and stuck)
