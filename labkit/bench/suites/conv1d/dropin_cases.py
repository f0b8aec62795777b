"""Benchmark cases for `labkit.dropin` inside Hugging Face models, with random weights.

The models have real widths, but few layers and a small vocabulary. Only the convolution differs
between the methods; the rest, Mamba-2's scan included, is whatever transformers chooses.
"""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

import labkit
from labkit.bench.cases import Call, Case, Clock, Method, Result, halving
from labkit.bench.suites.conv1d import peers

CHAPTER = "conv1d"

Tensor = torch.Tensor
_FUNCTIONS = ("causal_conv1d_fn", "causal_conv1d_update")
_ACTIVATIONS = 2**35  # bytes. What a step takes beyond its result is the model's, and not labkit's.


@dataclass(frozen=True)
class Family:
    """A kind of model in transformers, which is imported only when one is needed."""

    name: str  # as in transformers.models
    title: str
    channels: int  # of its convolution
    block: str  # the path to the first module that holds a convolution
    cache: str  # what it calls its cache
    masks: Mapping[str, None] | None  # says that a step needs no mask, if it would build one
    config: Mapping[str, Any]

    def source(self) -> ModuleType:
        return importlib.import_module(f"transformers.models.{self.name}.modeling_{self.name}")

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        """A model whose weights are the same each time."""
        transformers = importlib.import_module("transformers")
        config = transformers.AutoConfig.for_model(self.name, **self.config)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            return transformers.AutoModelForCausalLM.from_config(config).to(dtype)

    def pytorch_path(self) -> SimpleNamespace:
        """The model's own two functions, without the wrappers that prefer the CUDA package."""
        source = vars(self.source())
        return SimpleNamespace(**{name: inspect.unwrap(source[name]) for name in _FUNCTIONS})

    def using(self, package: Any) -> Any:
        """A context, or a decorator, in which the model calls `package`'s two functions."""
        return peers.replaced(vars(self.source()), **{f: getattr(package, f) for f in _FUNCTIONS})


MAMBA2 = Family(
    "mamba2",
    "Mamba-2 of width 768",
    channels=1792,
    block="backbone.layers.0.mixer",
    cache="cache_params",
    masks=None,
    config={
        "vocab_size": 4096,
        "hidden_size": 768,
        "num_hidden_layers": 2,
        "num_heads": 24,
        "head_dim": 64,
        "state_size": 128,
        "n_groups": 1,
        "chunk_size": 64,  # the PyTorch scan takes memory in proportion to this
        "initializer_range": 0.02,
    },
)
LFM2 = Family(
    "lfm2",
    "LFM2 of width 1024",
    channels=1024,
    block="model.layers.0.conv",
    cache="past_key_values",
    masks={"full_attention": None, "conv": None},
    config={
        "vocab_size": 4096,
        "hidden_size": 1024,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "conv", "full_attention"],
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
)


def _case(
    family: Family,
    name: str,
    title: str,
    shape: tuple[int, int],
    moved: int,
    clock: Clock,
    start: Callable[[Any, Tensor], Call],
) -> Case:
    """`start(model, tokens)` gives the call to time. `moved` counts one convolution's rows."""

    def prepare(package: Callable[[], Any], tokens: Tensor) -> Call:
        using = partial(family.using, package())
        with using():
            call = start(family.build(tokens.device, torch.bfloat16), tokens)
        return using()(call)  # type: ignore[no-any-return]

    def method(label: str, package: Callable[[], Any], needs: str = "transformers") -> Method:
        role: Any = "labkit" if label == "labkit" else "peer"
        return Method(label, role, partial(prepare, package), package=needs, scratch=_ACTIVATIONS)

    def expected(tokens: Tensor) -> Result:
        try:
            return prepare(family.pytorch_path, tokens)()
        except ImportError:  # then each method is recorded as missing
            return ()

    return Case(
        CHAPTER,
        f"{family.name}-{name}",
        f"bfloat16 {family.title}, {title}",
        bytes=2 * family.channels * moved,
        inputs=lambda device: (torch.randint(family.config["vocab_size"], shape, device=device),),
        expected=expected,
        methods=[
            method("labkit", lambda: labkit.dropin),
            method("PyTorch path", family.pytorch_path),
            method("causal-conv1d", peers.cuda_package, "causal-conv1d"),
        ],
        tolerance=2**-4,
        needs_bfloat16=True,
        clock=clock,
        memory_bound=False,
    )


@halving("batch")
def training(family: Family, batch: int, steps: int) -> Case:
    """The loss and every gradient, with no optimiser. The convolutions' gradients are checked."""

    def start(model: Any, tokens: Tensor) -> Call:
        weights = list(model.train().parameters())

        def call() -> Result:
            loss = model(tokens, labels=tokens, use_cache=False).loss
            gradients = torch.autograd.grad(loss, weights)
            return loss.detach(), *(gradient for gradient in gradients if gradient.ndim == 3)

        return call

    title = f"a training step on {batch} × {steps} tokens"
    return _case(family, "train", title, (batch, steps), 5 * batch * steps, "held", start)


def _after_prompt(family: Family, model: Any, tokens: Tensor) -> dict[str, Any]:
    """The cache, as a keyword argument. With no weight that needs a gradient, none is tracked."""
    output = model.eval().requires_grad_(False)(tokens, use_cache=True)
    return {family.cache: output[family.cache]}


def decoding(family: Family, batch: int, prompt: int) -> Case:
    """The whole model's next logits."""

    def start(model: Any, tokens: Tensor) -> Call:
        cache, token = _after_prompt(family, model, tokens), tokens[:, :1].clone()
        return lambda: model(token, attention_mask=family.masks, use_cache=True, **cache).logits

    title = f"a decoding step of {batch} sequences, per call in a CUDA graph"
    return _case(family, "decode-graph", title, (batch, prompt), 8 * batch, "graph", start)


def layer_decoding(family: Family, batch: int, prompt: int) -> Case:
    """An eager step is bound by Python, so this takes only the module that holds the conv."""

    def start(model: Any, tokens: Tensor) -> Call:
        cache, hidden = _after_prompt(family, model, tokens), model.get_input_embeddings()(tokens)
        return partial(model.get_submodule(family.block), hidden[:, :1].clone(), **cache)

    title = f"one mixer's decoding step of {batch} sequences, wall time per eager call"
    return _case(family, "decode-wall", title, (batch, prompt), 8 * batch, "wall", start)


CASES = [
    training(MAMBA2, 2, 1024),
    training(LFM2, 8, 2048),
    *(make(family, 8, 64) for make in (decoding, layer_decoding) for family in (MAMBA2, LFM2)),
]
