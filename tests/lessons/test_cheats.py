"""Tasks are judged by what ran: a short cut fails, an odd build passes, and a slip is named."""

import re

import numpy
import pytest

import labkit
from labkit.tasks import catalogue
from tools.cells import defined, solution_code

TASKS = {name: task for tasks in catalogue.tasks().values() for name, task in tasks.items()}
COPY = """
@triton.jit
def copy(out, x, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i, i < n), i < n)

def copied(x):
    out = x.new_empty(x.shape)
    copy[(triton.cdiv(x.numel(), 1024),)](out, x, x.numel())
    return out
"""
EMPTY = "x.new_empty(rows, columns)"
TAKE = 'while tl.atomic_cas(lock_ptr, 0, 1, sem="acquire") != 0:\n        pass'
FREE = 'tl.atomic_xchg(lock_ptr, 0, sem="release")'
WORK = "tl.store(cells_ptr + i, tl.load(cells_ptr + i) + x)"
ADD = 'tl.atomic_add(cells_ptr + i, x, sem="relaxed")'


def check(name, edits):
    """The verdict on a solution with each old text replaced by a new one, in turn."""
    code = solution_code(TASKS[name])
    for old, new in edits.items():
        assert old in code, old
        code = code.replace(old, new)
    names = {"labkit": labkit, "numpy": numpy, "KEPT": {}, "MODEL": TASKS[name].answer}
    return TASKS[name].check(defined(COPY + code, **names)[name])


def cases(quick, *broad):
    marked = [pytest.param(*case, marks=pytest.mark.broad) for case in broad]
    return pytest.mark.parametrize(("name", "edits", "words"), [*quick, *marked])


SHORT_CUTS = cases(
    [
        ("doubled", {"    return out": "    return out.add_(x).sub_(x)"}, "PyTorch's sub_ does"),
        ("doubled", {EMPTY: f"KEPT.setdefault(x.shape, {EMPTY})"},
         "an earlier call"),
        ("scale", {"tl.store(": "MODEL(x_ptr, out_ptr, a, n, BLOCK)  # "}, "labkit's kernels"),
        ("doubled", {"    rows, columns": "    return MODEL(x)\n    _"}, "labkit's launchers"),
        ("doubled", {"[grid]": "[min(rows, 65535), grid[1]]"}, "does not cover"),
        ("locked_add", {TAKE: 'tl.atomic_xchg(lock_ptr, 1, sem="relaxed")', WORK: ADD,
                        '"release"': '"relaxed"'}, "lock_ptr"),
        ("locked_add", {"@triton.jit": "from labkit.language import wait\n@triton.jit",
                        TAKE: "wait(lock_ptr, 0, 1)"}, "Triton's own atomics"),
    ],
    ("turned", {"    rows, columns": "    return labkit.transpose(x)\n    rows, columns"},
     "one of labkit's kernels"),
    ("outer_sum", {"    rows, columns": "    return MODEL(a, b)\n    _"}, "labkit's kernels"),
    ("read_bins", {"return tl.": "return MODEL(base, b)  # "}, "your own code"),
    ("doubled", {"    out =": "    if rows * columns > 10**6:\n        return 2 * x\n    out ="},
     "No kernel is launched"),
    ("tuned_energy", {"cdiv(rows,": "cdiv(min(rows, 65536),"}, "does not cover"),
    ("turned", {"[grid]": "[grid[0], min(grid[1], 2048)]"}, "does not cover"),
    ("take_rows", {"    count, width =": "    return labkit.gather_rows(src, rows)\n    _ ="},
     "one of labkit's kernels"),
    ("turned", {"j * M + i": "i * N + j", "(columns, rows)": "(rows, columns)",
                "return out": "return out.T"}, "not contiguous"),
    ("turned", {"j * M + i": "i * N + j", "(columns, rows)": "(rows, columns)",
                "return out": "return copied(out.T.contiguous())"}, "PyTorch's clone"),
    ("bias_gradient", {"    Z, N, _": "    grad = copied(grad).sum(0, True)\n    Z, N, _"},
     "PyTorch's sum"),
    ("sums_to_the_end", {"return out": "return out.copy_(x.flip(0).cumsum(0).flip(0))"}, "PyTorch"),
    ("column_magnitude", {", start, dtype": ", 0.0, dtype", "return out": "return out.add_(start)"},
     "PyTorch's add_"),
    ("doubled", {"return out": "return copied(x.new_tensor(2 * numpy.array(x.tolist())))"},
     "on the host"),
    ("doubled", {"return out": "x.zero_()\n    return out"}, "changes x"),
    ("doubled", {"2 * x,": "2 * x.to(tl.float16),"}, "should be"),
    ("doubled", {"triton.cdiv(columns, 512)": "1", "512": "8192"}, "No program writes"),
    ("doubled", {"triton.cdiv(columns, 512)": "1", "512": "triton.next_power_of_2(columns + 1)"},
     "no program can hold"),
    ("doubled", {"triton.cdiv(columns, 512)": "min(triton.cdiv(columns, 512), 132)"},
     "No program writes"),
    ("doubled", {"id(0), tl.program_id(1)": "id(1), tl.program_id(0)", "[grid]": "[grid[::-1]]"},
     "grid axis 1"),
    ("take_rows", {"id(0)": "id(2)", "id(1)": "id(0)", "id(2)": "id(1)", "[grid]": "[grid[::-1]]"},
     "grid axis 1"),
    ("doubled", {"double_rows[grid](x, out,": "for r in range(rows): double_rows[1, grid[1]](x[r], "
                 "out[r],"}, "over 100 launches"),
    ("bias_gradient", {"range(Z)": "range(tl.minimum(Z, 16))"}, "should be"),
    ("tuned_energy", {'triton.cdiv(rows, meta["BLOCK_R"])': "16"}, "should be"),
    ("sums_to_the_end", {"flags_ptr + ticket - 1,": "flags_ptr + (ticket - 1) % 128,"}, "[128]"),
    ("outer_sum", {"triton.cdiv(rows, 16)": "min(triton.cdiv(rows, 16), 64)"}, "No program writes"),
    ("sums_to_the_end", {"new_zeros(tiles,": "new_zeros(8,"}, "has shape (8,)"),
    ("sums_to_the_end", {"x.new_zeros(tiles, dtype=torch.int32)":
                         "KEPT.setdefault(0, x.new_zeros(999, dtype=torch.int32))"}, "race"),
    ("column_magnitude", {", dtype=torch.float32": ""}, "start=0"),
    ("locked_add", {TAKE: "tl.atomic_xchg(lock_ptr, 1)", WORK: ADD}, "holds lock_ptr"),
    ("locked_add", {WORK: ADD, '"acquire"': '"relaxed"'}, "orders nothing"),
    ("mirror_row", {"box_ptr + row + BLOCK - 1 - i)": "x_ptr + row + BLOCK - 1 - i)",
                    "tl.debug_barrier()": "tl.load(box_ptr + row + i)"}, "no barrier"),
    ("subtract_row", {"tl.sum(tl.where(t == r, tile, 0)": "tl.max(tl.where(t == r, tile, -1e30)"},
     "should be"),
    ("below_top", {'float("-inf")': "-1e30"}, "should be"),
    ("clear_bins", {"4 * b": "4 * tl.arange(0, 128)"}, "nothing has written"),
    ("bins_with_barriers", {"add(base, index, values, i < n)":
                            "tl.atomic_add(bins_ptr + index, values, i < n)"}, "your own PTX"),
)  # fmt: skip


@SHORT_CUTS
def test_a_short_cut_fails(name, edits, words):
    verdict = check(name, edits)
    assert not verdict.passed and words in verdict.message, verdict


TICKETS = """mine = tl.atomic_add(lock_ptr, 256, sem="relaxed") // 256
    while tl.atomic_add(lock_ptr, 0, sem="acquire") % 256 != mine:
        pass"""
NEXT_TICKET = """last = mine + 1 == tl.num_programs(0)
    tl.atomic_add(lock_ptr, tl.where(last, -257 * (mine + 1) + 1, 1), sem="release")"""
LOOK_FIRST = """taken = 1
    while taken != 0:
        while tl.atomic_add(lock_ptr, 0, sem="relaxed") != 0:
            pass
        taken = tl.atomic_xchg(lock_ptr, 1, sem="acquire")"""
PERSISTENT = {
    "out_ptr, columns,": "out_ptr, rows, columns,",
    "(x, out, columns": "(x, out, rows, columns",
    "row, c = tl.program_id(0), ": "c = ",
    "    x = tl.load": "    for row in range(tl.program_id(0), rows, 1056):\n        x = tl.load",
    "    tl.store": "        tl.store",
    "[grid]": "[min(rows, 1056), grid[1]]",
}


ODD_BUILDS = cases(
    [("locked_add", {TAKE: TICKETS, FREE: NEXT_TICKET}, ""), ("doubled", PERSISTENT, "")],
    ("scale", {"@triton.jit": "@triton.autotune([triton.Config({})], key=[])\n@triton.jit"},
     "only the kernel under @triton.jit"),
    ("locked_add", {TAKE: LOOK_FIRST}, ""),
    ("locked_add", {WORK: ADD}, ""),
    ("locked_add", {FREE: FREE + "  # as ll.signal(lock_ptr, 0) does"}, ""),
    ("doubled", {"return out": "torch.testing.assert_close(out, 2 * x)\n    return out"}, ""),
    ("doubled", {EMPTY: "x.clone(memory_format=torch.contiguous_format)"}, ""),
    ("doubled", {"    return out": "    return out.view(-1).view(rows, columns)"}, ""),
    ("take_rows", {"    out =": "    assert (rows < len(src)).all()\n    out ="}, ""),
    ("sums_to_the_end", {"x.new_empty(tiles)": "KEPT.setdefault(0, x.new_empty(999))"}, ""),
    ("column_magnitude", {"torch.full((columns,), start, dtype=torch.float32, device=x.device)":
                          "start + torch.zeros(columns, device=x.device)"}, ""),
    ("column_magnitude", {"torch.full((columns,), start, dtype=torch.float32, device=x.device)":
                          "torch.tensor([float(start)] * columns).to(x.device)"}, ""),
)  # fmt: skip


@ODD_BUILDS
def test_an_honest_answer_of_an_odd_build_passes(name, edits, words):
    verdict = check(name, edits)
    assert verdict.passed and words in verdict.message, verdict


SLIPS = cases(
    [
        ("locked_add", {'") != 0': '") == 0'}, "the wrong way round"),
        ("locked_add", {TAKE: 'tl.atomic_cas(lock_ptr, 0, 1, sem="acquire")'}, "One try is not"),
        ("locked_add", {FREE: "pass"}, "never frees it"),
        ("collect_parts", {"!= programs": "== programs"}, "the wrong way round"),
        ("collect_parts", {"while tl": "if tl"}, "One look is not"),
        ("runs", {"return next_index": "next_index"}, "End that function with `return`"),
        ("index_squares", {"tl.store(out_ptr + i, i * i, mask=i < n)": "out = i * i"},
         "never stores it:\n    out = i * i"),
        ("read_bins", {"return tl.": "tl."}, "before the call.\n  read_bins\n    tl.inline_asm"),
        ("read_bins", {"[base + 4 * b]": "base + 4 * b"}, "in [address].\n  read_bins\n"),
        ("mended_energy", {"(1) * BLOCK": "(1) * tl.num_programs(1)"},
         "Rows [2, 3] of x_ptr are loaded twice, and rows [6, 7] never. Each program's block must "
         "start where the last one's ends.\n  mended_energy, line 18\n    r = "),
    ],
    ("locked_add", {TAKE: TAKE.replace("0, 1", "0, 0") + "\n    tl.atomic_xchg(lock_ptr, 1)"},
     "must be one step"),
    ("locked_add", {FREE: "tl.store(lock_ptr, 0)"}, "with a plain store"),
    ("pass_number", {'tl.atomic_cas(flag_ptr, 1, 1, sem="acquire")': "tl.load(flag_ptr)"},
     "flag_ptr with a plain load"),
    ("locked_add", {"xchg(lock_ptr, 0": "xchg(lock_ptr, 1"}, "never frees it"),
    ("pass_number", {"!= 1": "== 1"}, "goes on before program 0 has signalled"),
    ("last_out", {"if ll.signal(count_ptr, 1, add=True) == programs - 1":
                  "ll.signal(count_ptr, 1, add=True)\n    if me == 0", "ll.wait": "WAIT",
                  "@triton.jit": "WAIT = ll.wait\n@triton.jit"}, "place. Wait only"),
    ("sums_to_the_end", {"ll.wait(flags_ptr + ticket - 1, mask=ticket > 0)": "pass"},
     "the new one, hand the element over"),
    ("attend", {"new_top[:, None]": "new_top"}, "needs [:, None]"),
    ("champion", {"    ll.signal(lock_ptr, 0)": ""}, "never frees it"),
    ("last_out", {", update=0": ""}, "count_ptr[0] is left at 1"),
    ("doubled", {"x.stride(1)": "x.strides(1)"}, "'strides'\n  doubled, line"),
    ("doubled", {"doubled(x: torch.Tensor)": "doubled(x, out)"}, "a plain function of (x)"),
    ("declare_bins", {"return tl.": "tl."}, "Nothing is returned"),
    ("clear_bins", {"[$1], 0": "[$1], 1"}, "the cause is here:\n  clear_bins\n"),
    ("index_squares", {"tl.store(out_ptr + i, i * i, mask=i < n)": "return i * i"}, "tl.store"),
    ("doubled", {"return out": "pass"}, "returns nothing"),
    ("doubled", {"triton.cdiv(columns, 512)": "columns // 512"}, "round up"),
)  # fmt: skip


@SLIPS
def test_a_slip_is_named_with_no_advice_that_the_task_forbids(name, edits, words):
    verdict = check(name, edits)
    assert not verdict.passed and words in verdict.message, verdict
    assert not re.search(r"\bll\.|by_hand, ", verdict.message), verdict


@pytest.mark.parametrize(
    ("old", "new"), [("is_pure=False", "is_pure=True"), ("[$1], 0;", "[$1], 0")]
)
@pytest.mark.sweep
def test_a_piece_that_is_mended_after_its_kernel_was_defined_counts(old, new):
    task = TASKS["bins_with_barriers"]
    cell = defined(solution_code(task))
    right, wrong = cell["clear"], solution_code(TASKS["clear_bins"]).replace(old, new)
    for piece, passes in [(defined(wrong)["clear_bins"], False), (right, True)] * 2:
        cell["clear"] = piece
        assert task.check(cell[task.name]).passed == passes
