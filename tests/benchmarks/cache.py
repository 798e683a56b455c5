"""The error of a quantized key-value cache on SmolLM2, and how it grows along the context.

`python -m tests.benchmarks.cache`
"""

from pydoc_data.topics import topics

import pandas as pd
import torch
import transformers

import qwidget
from tests.benchmarks.repairs import SMOL

TOKENS = 1024
SPANS = [0, 16, 64, 256, 512, TOKENS]
SCHEMES = {
    "fp8": {"dtype": "fp8"},
    "int8": {"dtype": "qint8"},
    "int4": {"dtype": "qint4"},
    "int4, affine groups of 32": {"dtype": "qint4", "group_size": 32, "symmetric": False},
}


def rows(count):
    """From all over Python's reference manual."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:120_000]
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids[0]
    every = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, TOKENS)
    return list(every[torch.randperm(len(every), generator=torch.Generator().manual_seed(0))[:count]].split(1))


def main():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, use_cache=False).eval()
    (calibration, data), backend = rows(2), qwidget.Backend.preset("w4a16", weights=None, kv_cache="fp8")
    analysis = qwidget.analyze(model, data, calibration=calibration, backend=backend)

    def report(name, op=None):
        errors = analysis.position_error(op=op)
        spans = errors.KL.groupby(pd.cut(errors.position, SPANS, right=False)).mean()
        figures = " | ".join(f"{each:.2g}" for each in (errors.KL.mean(), *spans))
        print(f"| {name} | {analysis.cost()['cache_bytes']:,.0f} | {figures} |", flush=True)

    print(f"cache bytes, KL, and KL between the positions {SPANS}")
    for name, choices in SCHEMES.items():
        analysis.reset()
        analysis.configure("*_cache", **choices)
        report(name)
    for part in ("k", "v"):
        report(f"the same, {part}_cache alone", f"*.{part}_cache")


if __name__ == "__main__":
    main()
