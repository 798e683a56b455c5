"""Language models: the KL ranking's time, and peak memory. Run: python -m tests.benchmarks.language [case ...]

Memory is read from /proc, so those cases need Linux.
"""

import ctypes
import gc
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from scipy.stats import spearmanr

import qwidget
from tests.benchmarks.timing import forward_time, in_passes, timed

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT_MB = 200
SAMPLED_LAYERS = (1, 8, 15, 21, 28)  # the exact sweep of all 30 takes over 100 F


def smollm():
    """Two rows of 128 tokens of Python's language reference."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).eval()
    text = " ".join(topics["execmodel"].split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids
    return model, {"input_ids": ids[0, :256].view(2, 128), "use_cache": False}


def analyze(model, batch, **options):
    backend = qwidget.Backend.preset("w4a16", group_size=32)
    return qwidget.analyze(model, batch, backend=backend, objective="KL", **options)


def ranking():
    model, batch = smollm()
    before = forward_time(model, batch, 1)
    analyzing, analysis = timed(lambda: analyze(model, batch))
    estimating, estimate = timed(lambda: analysis.sensitivity(variants=[], method="estimate"))
    unit = (before + forward_time(model, batch, 1)) / 2
    print(f"SmolLM2-135M, int4 in groups of 32, {len(estimate)} sites: F = {unit * 1000:.0f} ms")
    print(f"  analyze {analyzing / unit:.1f} F + estimate {estimating / unit:.1f} F", flush=True)
    exact = analysis.sensitivity([f"model.layers.{layer}." for layer in SAMPLED_LAYERS], variants=[])
    both = exact.merge(estimate, on=["op_name", "fake_stub_type"])
    misses = 10 * np.log10(both.current_KL_y / both.current_KL_x)
    correlation = spearmanr(both.current_KL_x, both.current_KL_y).statistic
    print(
        f"  on {len(both)} weights: rank correlation {correlation:.3f}, rms miss {np.sqrt((misses**2).mean()):.1f} dB"
    )


def cell():
    """Scoring outweighs everything else in a cell of a small model with a large vocabulary."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64000, **sizes)).eval()
    batch = {"input_ids": torch.randint(64000, (1, 512))}
    analysis = analyze(model, batch)
    analysis.error()
    print("A 2-layer Llama of width 256, with a vocabulary of 64,000, on 512 tokens")
    for layer in ("model.layers.0.", "model.layers.1."):
        in_passes(model, batch, f"a cell in {layer}", lambda at=layer: analysis.sensitivity(at, variants=[]), 7)


def resident_mb(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def settle():
    """Hand freed memory back, and start the peak anew."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_mb()


def peaks(model, batch, prefix, *, with_step=True):
    """Each is above what the process holds with the model loaded."""
    for weight in model.parameters():
        weight.data.max()  # weights that are mapped from a file become resident
    base = settle()
    size = sum(weight.nbytes for weight in model.parameters()) / 1e6
    print(f"  the model is {size:.0f} MB, in a process of {base:.0f} MB; memory_limit {LIMIT_MB} MB")

    def report(label, function):
        settle()
        seconds, result = timed(function)
        print(f"  {label:<34}{resident_mb('VmHWM') - base:7.0f} MB more {seconds:7.1f} s", flush=True)
        return result

    if with_step:
        report("training step, no optimizer", lambda: model(**batch, labels=batch["input_ids"]).loss.backward())
        model.zero_grad()
    analysis = report("analyze", lambda: analyze(model, batch, copy_weights=False, memory_limit=f"{LIMIT_MB}MB"))
    report("estimate of every site", lambda: analysis.sensitivity(variants=[], method="estimate"))
    report("exact sweep of one layer", lambda: analysis.sensitivity(prefix, variants=["round", "qint8", "fp16"]))
    report("error()", analysis.error)
    return analysis, report


def memory():
    print("SmolLM2-135M, 2 x 128 tokens")
    analysis, report = peaks(*smollm(), "model.layers.29.mlp.down_proj")
    report("exact sweep of the tied head", lambda: analysis.sensitivity("lm_head", variants=["qint4", "qint8"]))


def billion(tokens=64):
    """The shape of Llama 3.2 1B, with random weights."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").eval().tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    torch.manual_seed(0)
    noise = (torch.randn(1 << 22) * 0.02).bfloat16()  # repeated, since drawing a billion numbers takes long
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise) - 1):
            part.copy_(noise[: len(part)] if weight.dim() > 1 else 1)
    print(f"{sum(weight.numel() for weight in model.parameters()) / 1e9:.2f} billion bfloat16 weights, {tokens} tokens")
    batch = {"input_ids": torch.randint(config.vocab_size, (1, tokens)), "use_cache": False}
    peaks(model, batch, "model.layers.15.mlp.down_proj", with_step=False)


CASES = {"ranking": ranking, "cell": cell, "memory": memory, "billion": billion}

if __name__ == "__main__":
    torch.set_num_threads(1)
    qwidget.demo().sensitivity(variants=[], method="estimate")  # lazy imports are no part of the work
    for name in sys.argv[1:] or CASES:
        CASES[name]()
