"""An interpreter for the PTX in `tl.inline_asm_elementwise`.

`parsing` turns the text into statements, and `execution` runs them for many threads at once, with
a NumPy array for each register. `arithmetic` has the tables of the instructions that only compute,
`formats` has their types and rounding, and `memory` has the loads, stores and atomics.
`constraints` says which registers a call's values go in.
"""
