"""Asks the compiler which thread makes each memory access, and where the barriers stand.

`lowering` compiles, `stored` keeps the result, and `ttgir` reads it. `liveness` finds the threads
that use a loaded value, `assembly` reads the machine code, and `reader` makes an `outline` of it.
"""


class ThreadsUnknown(Exception):
    """The threads cannot be worked out. The message says why, and reads on from "because"."""
