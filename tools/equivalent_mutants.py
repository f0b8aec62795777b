"""The mutants of model answers that are still right, and why."""

EQUIVALENT = {
    "add_up": {
        "weaken: tl.atomic_add(total_ptr)": "the atomic hands nothing over, so it needs no order",
    },
    "positives": {
        "drop the cast: (x > 0).to(tl.int32)": "tl.sum and tl.cumsum widen a mask themselves",
    },
    "champion": {
        "drop: tl.debug_barrier()": "one thread makes both stores, steered by its own load",
        "shift the bound: value > tl.load(best_ptr)": "of two equal values, either index is right",
    },
}
