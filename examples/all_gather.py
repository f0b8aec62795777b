"""An all-gather between GPUs, with `ll.signal` and `ll.wait` on PyTorch's symmetric memory.

torchrun --standalone --nproc-per-node=gpu examples/all_gather.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import triton
import triton.language as tl

import labkit.language as ll


@triton.jit
def meet(pads: tl.tensor, rank: tl.tensor, RANKS: tl.constexpr) -> None:
    """A barrier between GPUs. Flag `r` of each pad is for rank `r`, and is left at 0."""
    peers = tl.arange(0, triton.next_power_of_2(RANKS))
    theirs = ll.peer_pointers(pads, peers, mask=peers < RANKS) + rank
    ll.signal(theirs, 1, wait_for=0, scope="sys", mask=peers < RANKS)
    ll.wait(ll.peer_pointers(pads, rank) + peers, 1, update=0, scope="sys", mask=peers < RANKS)


@triton.jit(do_not_specialize=["rank"])
def all_gather(
    out_ptr: tl.tensor, buffers: tl.tensor, pads: tl.tensor, rank: tl.tensor,
    RANKS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, SIZE)
    meet(pads, rank, RANKS)  # every buffer is written
    for peer in range(RANKS):
        tl.store(
            out_ptr + peer * SIZE + i, tl.load(ll.peer_pointers(buffers, peer, tl.float32) + i)
        )
    meet(pads, rank, RANKS)  # and read, so that its owner may write it again


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, ranks, size = dist.get_rank(), dist.get_world_size(), 1024
    mine = symmetric.empty(size, device=device)
    group = symmetric.rendezvous(mine, dist.distributed_c10d._get_default_group())
    out = mine.new_empty(ranks, size)
    for turn in range(100):
        mine.fill_(turn + rank)
        all_gather[(1,)](out, group.buffer_ptrs_dev, group.signal_pad_ptrs_dev, rank, ranks, size)
        assert (turn + torch.arange(ranks, device=device) == out.T).all()
    print(f"rank {rank} of {ranks}: every gather was right")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
