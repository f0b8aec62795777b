import re
import time

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError
from triton.tools.tensor_descriptor import TensorDescriptor

import labkit
import labkit.language as ll
from labkit import ui
from labkit.sim import run_on
from tools.cells import edited


def ints(*values, device="cpu", dtype=torch.int32):
    return torch.tensor(values, dtype=torch.int64).to(dtype).to(device)


def zeros(n, device="cpu"):
    return torch.zeros(n, dtype=torch.int32, device=device)


def launch(kernel, programs, *args, **meta):
    with run_on(args[0]):
        kernel[(programs,)](*args, **meta)


@triton.jit
def hand_over(
    payload_ptr, flags_ptr, stale_ptr, rounds, BLOCK: tl.constexpr,
    RELEASE: tl.constexpr = True, ACQUIRE: tl.constexpr = True, SWAP: tl.constexpr = False,
):  # fmt: skip
    """Pairs of programs take turns to write a payload. The reader checks it back to front."""
    pair, me = tl.program_id(0) // 2, tl.program_id(0) % 2
    cells, i = payload_ptr + pair * BLOCK, tl.arange(0, BLOCK)
    mine, theirs = flags_ptr + 2 * pair + me, flags_ptr + 2 * pair + 1 - me
    stale = tl.zeros([BLOCK], tl.int32)
    for turn in range(1, rounds + 1):
        if turn % 2 == me:
            tl.debug_barrier()
            tl.store(cells + i, turn + i)
            if SWAP:
                ll.signal(theirs, 1, wait_for=0, release=RELEASE)
            else:
                ll.signal(theirs, turn, release=RELEASE)
        else:
            if SWAP:
                ll.wait(mine, 1, update=0, acquire=ACQUIRE)
            else:
                ll.wait(mine, turn, acquire=ACQUIRE)
            stale += tl.load(cells + (BLOCK - 1 - i)) != turn + BLOCK - 1 - i
    tl.atomic_add(stale_ptr, tl.sum(stale))


@pytest.mark.parametrize("swap", [False, True])
def test_a_payload_goes_back_and_forth(device, swap):
    payload, flags, stale = zeros(2 * 64, device), zeros(4, device), zeros(1, device)
    launch(hand_over, 4, payload, flags, stale, 9, 64, SWAP=swap)
    assert (stale.item(), payload[0].item()) == (0, 9)
    assert flags.tolist() == ([0, 0] if swap else [9, 8]) * 2


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(("option", "words"), [("RELEASE", "release"), ("ACQUIRE", "acquire")])
def test_a_relaxed_side_is_a_race_in_the_simulator(swap, option, words):
    with pytest.raises(labkit.RaceError, match=words):
        launch(hand_over, 2, zeros(8), zeros(2), zeros(1), 1, 8, SWAP=swap, **{option: False})


@triton.jit
def one_call(
    flags_ptr, old_ptr, n, value, other, HOW: tl.constexpr, BLOCK: tl.constexpr, status=None
):
    """One signal or wait, on one flag if BLOCK is 0. Masked lanes point far outside."""
    if BLOCK:
        i = tl.arange(0, BLOCK)
        flags, mask = flags_ptr + tl.where(i < n, i, -(2**30)), i < n
    else:
        i, flags, mask = 0, flags_ptr, None
    if HOW == "set":
        old = ll.signal(flags, value, mask=mask)
    elif HOW == "add":
        old = ll.signal(flags, value, mask=mask, add=True)
    elif HOW == "wait_for":
        old = ll.signal(flags, value, wait_for=other, mask=mask, timeout=0.02, status=status)
    elif HOW == "update":
        old = ll.wait(flags, value, update=other, mask=mask, timeout=0.02, status=status)
    else:
        old = ll.wait(
            flags, value, mask=mask, at_least=HOW == "at least", timeout=0.02, status=status
        )
    tl.store(old_ptr + i, old, mask)


SHAPES = [(1, 0, 4), (1, 1, 4), (3, 4, 8), (33, 64, 1), (1000, 1024, 4), (0, 8, 2)]


@pytest.mark.parametrize(("n", "block", "warps"), SHAPES)
@pytest.mark.parametrize(
    ("how", "value", "other", "after", "returned"),
    [
        ("set", 7, 0, 7, 5),
        ("add", 7, 0, 12, 5),
        ("wait_for", 7, 5, 7, 5),
        ("equal", 5, 0, 5, 1),
        ("at least", -3, 0, 5, 1),
        ("update", 5, 9, 9, 1),
    ],
)
def test_each_flag_is_acted_on_once(device, how, value, other, after, returned, n, block, warps):
    flags, old = zeros(n + 1, device) + 5, zeros(n + 1, device)
    launch(one_call, 1, flags, old, n, value, other, how, block, num_warps=warps)
    assert flags.tolist() == [after] * n + [5]
    assert old.tolist() == [returned] * n + [0]


@pytest.mark.parametrize("block", [0, 4])
@pytest.mark.parametrize(
    ("dtype", "held", "how", "value", "arrives"),
    [
        (torch.int32, 5, "equal", 4, False),
        (torch.int32, 5, "at least", 5, True),
        (torch.int32, 5, "at least", 6, False),
        (torch.int32, -1, "at least", 0, False),
        (torch.int32, 2**31 - 1, "at least", -(2**31), True),
        (torch.uint32, 2**32 - 1, "at least", 2, True),
        (torch.uint32, 2, "at least", 2**31 + 2, False),
        (torch.uint32, 2**31 + 2, "update", 2**31 + 2, True),
        (torch.int32, 5, "update", 4, False),
    ],
)
def test_comparisons_and_the_status_cell(device, block, dtype, held, how, value, arrives):
    flags, out, status = ints(held, device=device, dtype=dtype), zeros(1, device), zeros(1, device)
    launch(one_call, 1, flags, out, 1, value, 0, how, block, status)
    assert (out.item(), status.item()) == (arrives, not arrives)


def test_a_signal_that_times_out_returns_what_it_found(device):
    flags, old, status = ints(0, 3, 0, device=device), zeros(3, device), zeros(1, device)
    launch(one_call, 1, flags, old, 3, 7, 0, "wait_for", 4, status)
    assert (flags.tolist(), old.tolist(), status.item()) == ([7, 3, 7], [0, 3, 0], 1)


@pytest.mark.parametrize("block", [0, 4])
@pytest.mark.parametrize("how", ["equal", "at least", "update", "wait_for"])
def test_a_stuck_wait_is_a_deadlock_at_the_callers_line(how, block):
    with pytest.raises(labkit.DeadlockError) as error:
        launch(one_call, 1, zeros(2), zeros(2), 2, 3, 3, how, block)
    assert error.value.argument == "flags_ptr"
    assert "old = ll." in error.value.site.text


@triton.jit
def gather_then_release(flags_ptr, data_ptr, total_ptr, BLOCK: tl.constexpr):
    """Program 0 takes each worker's flag as it comes. Each worker waits for the one after it."""
    me, workers = tl.program_id(0), tl.num_programs(0) - 1
    i = tl.arange(0, BLOCK)
    if me == 0:
        ll.wait(flags_ptr + i, 1, update=2, mask=i < workers)
        tl.store(total_ptr, tl.sum(tl.load(data_ptr + i, mask=i < workers, other=0)))
    else:
        ll.wait(flags_ptr + me, 2, mask=me < workers)
        tl.store(data_ptr + me - 1, me)
        ll.signal(flags_ptr + me - 1)


def test_flags_of_a_block_are_swapped_as_they_come(device):
    flags, total = zeros(40, device), zeros(1, device)
    launch(gather_then_release, 41, flags, zeros(40, device), total, 64, num_warps=1)
    assert (total.item(), flags.tolist()) == (820, [2] * 40)


@triton.jit
def under_a_lock(cells_ptr, lock_ptr, BLOCK: tl.constexpr):
    i = (tl.arange(0, BLOCK) + 37 * tl.program_id(0)) % BLOCK
    ll.wait(lock_ptr, 0, update=1)
    tl.store(cells_ptr + i, tl.load(cells_ptr + i) + 1)
    ll.signal(lock_ptr, 0)


def test_one_warp_does_not_signal_for_all(device):
    cells, lock = zeros(4096, device), zeros(1, device)
    launch(under_a_lock, 64, cells, lock, 4096, num_warps=8)
    assert (cells.unique().tolist(), lock.item()) == ([64], 0)


@triton.jit
def all_to_all(table, out_ptr, RANKS: tl.constexpr):
    me, peers = tl.program_id(0), tl.arange(0, 4)
    theirs = ll.peer_pointers(table, peers, mask=peers < RANKS) + me
    mine = ll.peer_pointers(table, me) + peers
    tl.store(out_ptr + me, me + 1)
    ll.signal(theirs, wait_for=0, scope="sys", mask=peers < RANKS)
    ll.wait(mine, update=0, scope="sys", mask=peers < RANKS)
    tl.store(out_ptr + RANKS + me, tl.sum(tl.load(out_ptr + peers, peers < RANKS, other=0)))


@pytest.mark.parametrize("as_address", [False, True])
def test_flags_through_a_table_of_pointers(device, as_address):
    pads = [zeros(3, device).view(torch.uint32) for _ in range(3)]
    table = torch.tensor([pad.data_ptr() for pad in pads], device=device)
    for _ in range(2):
        out = zeros(6, device)
        with run_on(out) if out.is_cuda else labkit.simulate(tensors=[table, *pads]):
            all_to_all[(3,)](table.data_ptr() if as_address else table, out, 3)
        assert out.tolist() == [1, 2, 3, 6, 6, 6]


@pytest.mark.parametrize(
    ("call", "dtype", "words"),
    [
        ("ll.wait(lock_ptr)", torch.int64, "point to int32 or uint32, not to int64"),
        ("ll.signal(lock_ptr)", torch.float32, "point to int32 or uint32, not to fp32"),
        ("ll.grid_barrier(lock_ptr)", torch.int16, "point to int32 or uint32, not to int16"),
        ("ll.wait(tl.load(lock_ptr))", torch.int32, "must be a pointer"),
        ("ll.wait(lock_ptr, scope='cta')", torch.int32, "scope='cta' must be 'gpu' or 'sys'"),
        ("ll.signal(lock_ptr, scope='all')", torch.int32, "scope='all' must be 'gpu' or 'sys'"),
        ("ll.signal(lock_ptr, 0.5)", torch.int32, "must be an integer"),
        ("ll.wait(lock_ptr, update=0, at_least=True)", torch.int32, "not both"),
        ("ll.signal(lock_ptr, wait_for=0, add=True)", torch.int32, "not both"),
        ("ll.wait(cells_ptr, status=lock_ptr)", torch.bool, "status must point to int32"),
        ("ll.wait(lock_ptr, timeout=None)", torch.int32, "timeout is in seconds"),
        ("ll.wait(lock_ptr, i)", torch.int32, "more values than flags"),
        ("ll.wait(lock_ptr + i, mask=i)", torch.int32, "must be a comparison's result"),
        ("ll.signal(lock_ptr, mask=i < 1)", torch.int32, "more lanes than there are flags"),
        ("ll.peer_pointers(lock_ptr, 0)", torch.int32, "int64 or uint64 addresses"),
    ],
)
def test_refusals_when_compiled_and_when_simulated(call, dtype, words):
    kernel = edited(under_a_lock, "ll.wait(lock_ptr, 0, update=1)", call)
    arguments = zeros(4), zeros(1).to(dtype), 4
    with pytest.raises(CompilationError) as error:
        labkit.compile(kernel, *arguments)
    assert words in ui.text.describe(error.value)
    with pytest.raises(labkit.KernelError, match=words):
        launch(kernel, 1, *arguments)


@triton.jit
def between(x_ptr, flag_ptr, SCOPE: tl.constexpr, ORDERED: tl.constexpr):
    i = tl.arange(0, 128)
    ll.wait(flag_ptr, scope=SCOPE, acquire=ORDERED)
    tl.store(x_ptr + i, i)
    ll.signal(flag_ptr + 1, scope=SCOPE, release=ORDERED)


@pytest.mark.parametrize("scope", ["gpu", "sys"])
def test_the_barriers_are_on_the_right_sides(arch, scope):
    def events(ordered):
        ptx = labkit.compile(between, zeros(128), zeros(2), scope, ordered, arch=arch).ptx
        found = re.findall(r"\s(ld\.\w+\.(?:gpu|sys)|bar|st\.global|atom\.\S+|trap)\b", ptx)
        return re.sub(r"( bar)+", " bar", " ".join(found))

    # The compiler may write the first trip of the loop out separately.
    ordered = rf"(ld.acquire.{scope} bar )+st.global bar atom.global.{scope}.release.exch.b32"
    relaxed = rf"(ld.relaxed.{scope} )+st.global atom.global.{scope}.relaxed.exch.b32"
    assert re.fullmatch(ordered, events(True).replace(" trap", ""))
    assert re.fullmatch(relaxed, events(False).replace(" trap", ""))
    assert "trap" in events(True) and "trap" in events(False)


@triton.jit
def pass_tiles(tiles, flags_ptr, stale_ptr, rounds, HOW: tl.constexpr):
    """Pairs of programs take turns to write a tile, and to read it, through a descriptor."""
    row, me = tl.program_id(0) // 2 * 64, tl.program_id(0) % 2
    stale = tl.zeros([64, 64], tl.int32)
    for turn in range(1, rounds + 1):
        if turn % 2 == me:
            tiles.store([row, 0], tl.zeros([64, 64], tl.int32) + turn)
        if HOW == "barrier":
            ll.grid_barrier(flags_ptr)
        elif turn % 2 == me:
            ll.signal(flags_ptr + (tl.program_id(0) ^ 1), turn)
        else:
            ll.wait(flags_ptr + tl.program_id(0), turn)
        if turn % 2 != me:
            stale += (tiles.load([row, 0]) != turn).to(tl.int32)
    tl.atomic_add(stale_ptr, tl.sum(stale))


@pytest.mark.parametrize("how", ["flags", "barrier"])
def test_accesses_through_a_descriptor_are_ordered_too(device, how):
    tiles = TensorDescriptor.from_tensor(zeros(4 * 64 * 64, device).view(-1, 64), [64, 64])
    flags, stale = zeros(8, device), zeros(1, device)
    with run_on(flags):
        pass_tiles[(8,)](tiles, flags, stale, 50_000 if flags.is_cuda else 2, how)
    assert stale.item() == 0
    ptx = labkit.compile(pass_tiles, tiles, flags, stale, 2, how).ptx
    assert re.search(r"(?s)cp.async.bulk.wait_group 0;.*\sbar.*\satom\S*release", ptx)
    assert re.search(r"(?s)ld.acquire.*\sbar.*fence.proxy.async.global;.*cp.async.bulk.tensor", ptx)


def test_a_release_is_refused_in_a_cluster():
    @triton.jit
    def kernel(flag_ptr):
        ll.signal(flag_ptr)

    with pytest.raises(CompilationError) as error:
        labkit.compile(kernel, zeros(1), num_ctas=2)
    assert "num_ctas=1" in ui.text.describe(error.value)


@pytest.mark.parametrize("block", [0, 64])
@pytest.mark.parametrize("how", ["add", "wait_for", "update", "at least"])
def test_every_form_compiles(arch, how, block):
    flags = zeros(4).view(torch.uint32)
    assert not labkit.compile(one_call, flags, flags, 3, 1, 0, how, block, flags, arch=arch).spills


@triton.jit
def as_they_arrive(out_ptr, tiles_ptr, flags_ptr, count):
    cell, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), tl.zeros([64, 64], tl.float32)
    for k in range(count):
        if k % 4 == 0:
            ll.wait(flags_ptr + k // 4, timeout=float("inf"))
        tile = tl.load(tiles_ptr + k * 4096 + cell)
        total = tl.dot(tile, tile, total)
    tl.store(out_ptr + cell, total)
    ll.signal(flags_ptr, mask=count > 0)


def test_no_load_is_started_ahead_of_a_wait_and_no_timeout_overflows(arch):
    def ptx(kernel, count):
        tiles = torch.zeros(1, dtype=torch.half)
        return labkit.compile(kernel, tiles.float(), tiles, zeros(1), count, arch=arch).ptx

    assert "cp.async.c" in ptx(edited(as_they_arrive, "ll.wait(", "pass  # "), 8)
    assert "cp.async.c" not in ptx(as_they_arrive, 8)
    assert str(int(torch.tensor(1e9) * 1e9)) in ptx(as_they_arrive, 1)


@triton.jit
def echo(inbox_ptr, outbox_ptr, table_ptr, status_ptr, rounds, TABLE: tl.constexpr):
    """Each box is a flag and 255 values. With a table, the flags are reached through it."""
    i = tl.arange(0, 256)
    asked, answered = inbox_ptr, outbox_ptr
    if TABLE:
        asked = ll.peer_pointers(table_ptr, tl.arange(0, 1), tl.int32)
        answered = ll.peer_pointers(table_ptr, tl.arange(1, 2), tl.int32)
    for turn in range(1, rounds + 1):
        ll.wait(asked, turn, scope="sys", timeout=10.0, status=status_ptr)
        tl.store(outbox_ptr + i, 2 * tl.load(inbox_ptr + i, i > 0), i > 0)
        ll.signal(answered, turn, scope="sys")


def test_the_echo_compiles():
    table = torch.zeros(2, dtype=torch.int64)
    for through in (False, True):
        compiled = labkit.compile(echo, zeros(256), zeros(256), table, zeros(1), 9, through)
        assert "ld.acquire.sys" in compiled.ptx


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("warps", [1, 4, 8])
    def test_no_stale_value_in_a_million_rounds(self, warps):
        payload, flags, stale = zeros(8 * 4096, "cuda"), zeros(16, "cuda"), zeros(1, "cuda")
        launch(hand_over, 16, payload, flags, stale, 1_000_000, 4096, num_warps=warps)
        assert (stale.item(), payload[0].item()) == (0, 1_000_000)

    @pytest.mark.parametrize("through_a_table", [False, True])
    def test_a_handshake_with_the_host(self, through_a_table):
        boxes = zeros(256).pin_memory(), zeros(256).pin_memory()
        table, status = torch.tensor([box.data_ptr() for box in boxes]).cuda(), zeros(1, "cuda")
        inbox, outbox = (box.numpy() for box in boxes)
        echo[(1,)](*boxes, table, status, 200, through_a_table)
        deadline = time.monotonic() + 60
        for turn in range(1, 201):
            inbox[1:] = range(turn, turn + 255)
            inbox[0] = turn
            while outbox[0] != turn:
                assert time.monotonic() < deadline
            assert (outbox[1:] == 2 * inbox[1:]).all()
        assert status.item() == 0

    def test_a_wait_that_cannot_end_stops_the_kernel(self, in_child, tmp_path):
        script = tmp_path / "stuck.py"
        script.write_text(
            "import torch, triton, labkit.language as ll\n"
            "@triton.jit\n"
            "def stuck(flag_ptr):\n"
            "    ll.wait(flag_ptr)\n"
            "stuck[(2,)](torch.zeros(1, dtype=torch.int32, device='cuda'))\n"
            "print('launched', flush=True)\n"
            "torch.cuda.synchronize()\n"
        )
        result = in_child(f"import runpy; runpy.run_path({str(script)!r})")
        assert result.stdout.strip() == "launched"
        assert result.returncode and "unspecified launch failure" in result.stderr
