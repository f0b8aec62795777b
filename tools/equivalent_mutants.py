"""The mutants of model answers that are still right, and why."""

EQUIVALENT = {
    "add_up": {
        "weaken: tl.atomic_add(total_ptr)": "the atomic hands nothing over, so it needs no order",
    },
    "ring_launcher": {
        "shift the bound: n < N": "the extra lane reads the next row's start, and is never stored",
        "shift the bound: past >= 0": "it is right up to 32 taps; the kernel's own task refuses it",
    },
    "take_rows": {
        "drop the cast: tl.program_id(0).to(tl.int64)": "the task's result is under 2³¹ elements",
    },
    "bins_with_barriers": {
        "drop other: tl.load(index_ptr + i)": "the add's predicate switches those lanes off",
    },
    "bias_gradient": {
        "drop other: tl.load(grad_ptr + (z * N + m) * N + n)": "the atomic masks those lanes again",
    },
    "positives": {
        "drop the cast: (x > 0).to(tl.int32)": "tl.sum and tl.cumsum widen a mask themselves",
    },
    **{
        name: {
            "drop other: tl.load(q_ptr + i * D + d)": "those queries' results are never stored",
            "drop other: tl.load(k_ptr + j[:, None] * D + d)": "tl.where hides those keys' scores",
        }
        for name in ("attend", "windowed")
    },
    "champion": {
        "drop: tl.debug_barrier()": "one thread makes both stores, steered by its own load",
        "shift the bound: value > tl.load(best_ptr)": "of two equal values, either index is right",
    },
}
