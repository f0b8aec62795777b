"""Asks the compiler which thread makes each memory access, and where the barriers stand.

`lowering` compiles, `ttgir` reads the result, `liveness` finds the threads that use a loaded
value, `assembly` reads the machine code, and `reader` puts it all together as an `outline`.
"""


class ThreadsUnknown(Exception):
    """The threads cannot be worked out. The message says why, and reads on from "because"."""
