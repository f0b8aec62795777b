"""Default calls at the sizes of real models, beside eager PyTorch: `labkit bench shapes`."""

from dataclasses import replace

from labkit.bench.cases import Clock
from labkit.bench.suites import calls
from labkit.bench.suites.calls import BF16, F32

_BOTH_WAYS: tuple[Clock, ...] = ("device", "held")
_GPT2, _LLAMA = (50257, 768), (128256, 4096)  # their embedding tables
_CONVS = [
    ((4, 2048, 5376), 4, BF16, "sliced"),  # Mamba-2 2.7B
    ((8, 2048, 1536), 4, F32, "transposed"),  # Mamba 130M
    ((8, 4096, 2048), 3, BF16, "transposed"),  # LFM2
    ((64, 1500, 512), 31, BF16, ""),  # a Conformer
    ((64, 1500, 512), 31, BF16, "transposed"),
]
_GATHERS = [
    (65536, _GPT2, BF16, "Zipf"),
    (2048, _GPT2, F32, "Zipf"),
    (16384, _LLAMA, BF16, "Zipf"),
    (2**20, (2**22, 64), F32, ""),  # a recommender's table
]
_CASES = [
    *(calls.conv(*model, clock) for model in _CONVS for clock in _BOTH_WAYS),
    calls.step(1, 5376, clock="wall"),
    *(calls.gather(*model, clock) for model in _GATHERS for clock in _BOTH_WAYS),
    calls.gather(64, _GPT2, clock="wall"),
    calls.copy(11, (100, 5120), F32, clock="wall"),
    calls.copy(4096, (2**13, 64)),
    calls.copy(2**15, (2**18, 1024)),  # a paged cache
    calls.bincount(2**26, 64, None),  # tokens for each expert
    calls.bincount(4096, 64, None, clock="wall"),
    calls.bincount(2**26, _LLAMA[0], None, "Zipf"),
    calls.diagonals((512, 12, 197, 197)),  # ViT
    calls.diagonals((4096, 4, 49, 49), F32),  # Swin
    calls.diagonals((32, 12, 512, 512)),  # T5
    *(calls.cumsum((1000, _GPT2[0]), clock=clock) for clock in _BOTH_WAYS),  # nucleus sampling
    calls.cumsum((256, _LLAMA[0])),
    calls.transpose((4096, 14336), BF16),  # Llama's MLP
    calls.transpose(_GPT2, F32),
]
CASES = [replace(c, methods=[m for m in c.methods if m.name != "torch.compile"]) for c in _CASES]
