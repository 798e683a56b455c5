"""The time of a token from `quantized_model().generate`, against the float model's.

python -m tests.benchmarks.generation [BACKEND...]
"""

import functools
import sys

import torch
import transformers

import qwidget
from tests.benchmarks.timing import timed

TOKENS = 16


def main(backends):
    """A Llama of SmolLM2-135M's shape, with random weights."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 49152, (1, 8))
    for backend in backends:
        quantized = qwidget.analyze(model, {"input_ids": ids}, backend=backend).quantized_model()
        runs = [
            functools.partial(m.generate, ids, min_new_tokens=TOKENS, max_new_tokens=TOKENS) for m in (model, quantized)
        ]
        plain, simulated = map(min, zip(*([timed(run)[0] / TOKENS for run in runs] for _ in range(3)), strict=True))
        print(f"{backend}: {simulated * 1e3:.0f} ms a token, {simulated / plain:.2f} times float's")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1:] or ["w4a16", "w8a8"])
