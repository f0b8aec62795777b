import subprocess
import sys

import pytest
import torch

import labkit
from examples import all_gather


def ranks_on_one_device(ranks, device):
    """Buffers, pads, and the two tables of their addresses."""
    buffers = torch.zeros(ranks, 64, device=device)
    pads = torch.zeros(ranks, 8, dtype=torch.int32, device=device)
    tables = [torch.tensor([row.data_ptr() for row in t], device=device) for t in (buffers, pads)]
    return buffers, pads, tables


def test_one_rank_in_the_simulator_and_three_compiled(arch):
    buffers, pads, tables = ranks_on_one_device(1, "cpu")
    out = torch.zeros(1, 64)
    with labkit.simulate(tensors=[buffers.normal_(), pads]):
        all_gather.all_gather[(1,)](out, *tables, 0, 1, 64)
    assert torch.equal(out, buffers) and not pads.any()
    compiled = labkit.compile(all_gather.all_gather, out, 2**40, 2**41, 0, 3, 64, arch=arch)
    assert "atom.global.acquire.sys.cas" in compiled.ptx


@pytest.mark.gpu
def test_three_ranks_as_streams_of_one_gpu():
    buffers, pads, tables = ranks_on_one_device(3, "cuda")
    outs, streams = torch.zeros(9, 3, 3, 64, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
    # Loading a kernel waits for those that are running, so load both before any rank waits.
    buffers[0].fill_(0)
    all_gather.all_gather.warmup(outs[0, 0], *tables, 0, 3, 64, grid=(1,))._init_handles()
    torch.cuda.synchronize()
    for turn in range(9):
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                buffers[rank].fill_(10 * turn + rank)
                all_gather.all_gather[(1,)](outs[turn, rank], *tables, rank, 3, 64)
    torch.cuda.synchronize()
    expected = 10 * torch.arange(9)[:, None, None, None] + torch.arange(3)[:, None]
    assert (outs.cpu() == expected).all() and not pads.any()


@pytest.mark.gpu
def test_torchrun_on_every_gpu():
    run = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*run, "--nproc-per-node=gpu", all_gather.__file__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.stdout.count("every gather was right") == torch.cuda.device_count(), result.stderr
