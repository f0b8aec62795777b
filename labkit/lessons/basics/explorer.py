"""The opening chapter's explorer: one copy, at any length, block size and stride."""

import torch
import triton

import labkit
from labkit import ui
from labkit.lessons.basics.steps import strided_copy
from labkit.ui.explorer import choice, compiler_note, gpu_choice, slider, traffic_note
from labkit.ui.picture import Picture


def _draw(n: int, block: int, stride: int, warps: int, mask: bool, arch: str) -> Picture:
    x, out = torch.randn(n * stride), torch.empty(n)
    programs = triton.cdiv(n, block)
    with labkit.simulate() as trace:
        strided_copy[(programs,)](x, out, n, stride, BLOCK=block, MASK=mask, num_warps=warps)
    torch.testing.assert_close(out, x[::stride])
    (launch,) = trace.launches
    title = (
        f"out = x[::{stride}]: {programs} program{'s' * (programs > 1)} of {block} lanes "
        f"for {n} elements, so {programs * block - n} lanes are spare"
    )
    notes = [traffic_note(launch), compiler_note(launch.compile(arch))]
    return ui.touched(launch, title=title, notes=notes)


def explore_blocks() -> ui.Explorer:
    return ui.Explorer(
        _draw,
        n=slider("n", [24, 64, 100, 128, 200, 256], 100),
        block=slider("BLOCK", [8, 16, 32, 64, 128, 256], 32),
        stride=slider("stride", [1, 2, 4, 8], 1),
        warps=slider("num_warps", [1, 2, 4], 1),
        mask=choice("mask", [("i < n", True), ("none", False)]),
        arch=gpu_choice(),
    )
