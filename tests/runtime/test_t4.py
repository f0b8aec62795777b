"""Colab's free card is a T4."""

import pytest
import torch

import labkit


@pytest.mark.sweep
def test_an_operation_and_its_backward_compile_for_a_t4_and_fit(call):
    tensors = [
        tensor.cpu().requires_grad_(name in call.differentiable)
        for name, tensor in zip(call.tensors, call.fresh(), strict=True)
    ]
    with labkit.simulate() as trace:
        result = call(*tensors)
        if call.differentiable:
            result.sum().backward()
    assert trace.launches
    for launch in trace.launches:
        assert launch.compile("sm_75").shared <= 64 * 1024


def ones(*shape, dtype=torch.half):
    return torch.ones(shape, dtype=dtype)


def conv_backward(x):
    labkit.causal_conv1d(
        x.requires_grad_(), ones(x.shape[-1], 4), activation="silu"
    ).sum().backward()


def bincount(bins, **options):
    labkit.bincount(torch.arange(4096) % bins, ones(4096, dtype=torch.float), bins=bins, **options)


OTHER_KERNELS = {
    "whole tiles": lambda: labkit.transpose(ones(256, 256)),
    "block pointers": lambda: labkit.transpose(ones(128, 128), addressing="block_ptr"),
    "time contiguous": lambda: conv_backward(ones(1, 16, 512).mT),
    "shared bins": lambda: bincount(8192, method="shared"),
    "replicated bins": lambda: bincount(2**15, method="replicated"),
    "deterministic": lambda: bincount(128, deterministic=True),
    "a long scan": lambda: labkit.cumsum(ones(2**15, dtype=torch.float)),
}


@pytest.mark.broad
@pytest.mark.parametrize("name", OTHER_KERNELS)
def test_other_kernels_and_full_blocks_do_too(name):
    with labkit.simulate() as trace:
        OTHER_KERNELS[name]()
    assert max(launch.compile("sm_75").shared for launch in trace.launches) <= 64 * 1024


@pytest.mark.broad
def test_with_no_tma_descriptors_become_loads_and_stores():
    with labkit.simulate() as trace:
        labkit.transpose(ones(128, 128), addressing="descriptor")
    opcodes = trace.launches[0].compile("sm_75").opcodes()
    assert opcodes["LDG"] and opcodes["STG"] and not any("TMA" in name for name in opcodes)
