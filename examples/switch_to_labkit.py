"""Run a model that was written for the causal-conv1d package on labkit's kernels, on any device.

In a model of your own, change one import:

    from labkit.dropin import causal_conv1d_fn, causal_conv1d_update

A library makes that import itself, so give it labkit under the package's name, before it loads the
model's code. This example needs `pip install transformers`, and downloads nothing.
"""

import importlib
import sys

import torch

import labkit.dropin

sys.modules["causal_conv1d"] = labkit.dropin  # the switch
transformers = importlib.import_module("transformers")

device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.Mamba2Config(
    vocab_size=64, hidden_size=32, num_hidden_layers=2, num_heads=4, head_dim=16, n_groups=1
)
model = transformers.Mamba2ForCausalLM(config).to(device)
tokens = torch.randint(3, 64, (2, 8), device=device)

loss = model(tokens, labels=tokens, use_cache=False).loss  # calls causal_conv1d_fn
loss.backward()
print(f"loss {loss.item():.2f}")
print(model.eval().generate(tokens, max_new_tokens=4))  # and this, causal_conv1d_update
