"""Run a model that was written for the causal-conv1d package on labkit's kernels.

The switch is one line, `labkit.dropin.install()`, before the model's code is imported. This example
needs `pip install transformers`, and downloads nothing.
"""

from typing import Any, ClassVar

import torch
import transformers  # it imports a model's code only when that model is first used

import labkit

labkit.dropin.install()  # the switch

device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.AutoConfig.for_model(
    "lfm2",
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    layer_types=["conv", "full_attention"],
    num_attention_heads=4,
    num_key_value_heads=4,
    eos_token_id=None,
)
model = transformers.AutoModelForCausalLM.from_config(config).to(device)
tokens = torch.randint(3, 64, (2, 8), device=device)


class Watch(torch.overrides.TorchFunctionMode):
    """Notes which of labkit's operators run. It is here only to show that the switch worked."""

    called: ClassVar[set[str]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(func).startswith("labkit."):
            self.called.add(str(func).split(".")[1])
        return func(*args, **(kwargs or {}))


with Watch():
    loss = model(tokens, labels=tokens, use_cache=False).loss
    generated = model.eval().generate(tokens, max_new_tokens=4)
loss.backward()
print(f"loss {loss.item():.2f}, and then the tokens {generated[:, 8:].tolist()}")

name = f"transformers {transformers.__version__}"
if Watch.called:
    print(f"{name} called labkit's {' and '.join(sorted(Watch.called))}.")
else:
    print(
        f"{name} did not call labkit for these {device} tensors. The real package runs only on a "
        "GPU, so some versions (4.57 and 5.27, but not 5.17) keep CPU tensors in plain PyTorch."
    )
