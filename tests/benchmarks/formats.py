"""Formats and presets against their references. Run: python -m tests.benchmarks.formats [case ...]"""

import copy
import functools
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

import qwidget
from qwidget.numerics.blocks import Blocks
from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.scheme import Scheme
from tests import references
from tests.benchmarks import timing
from tests.benchmarks.speed import PARTS, VARIANTS
from tests.benchmarks.timing import in_passes, timed

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 5


def sqnr(exact, rough):
    return 20 * torch.log10(exact.double().norm() / (exact.double() - rough.double()).norm()).item()


@torch.no_grad()
def logits(model, batches):
    return torch.cat([model(**batch).logits for batch in batches])


@functools.cache
def smol():
    """In float32, with four rows of 64 tokens of Python's reference manual."""
    tokens = AutoTokenizer.from_pretrained(SMOL)(topics["execmodel"], return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, use_cache=False)
    return model.eval(), [{"input_ids": tokens[0, :256].view(4, 64)}]


def blocks():
    weight = torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0))
    for name, size in references.BLOCK_SIZES.items():

        def ours(name=name, size=size):
            peak = float(max(-weight.min(), weight.max())) if DTYPES[name].block.has_tensor_scale else 0.0
            return Blocks(Scheme(DTYPES[name], True, "group", size), (1,), tensor_peak=peak)(weight)

        theirs = functools.partial(references.whole_blocks, name, weight)
        is_same = torch.equal(ours(), theirs())
        pairs = [(timed(ours)[0], timed(theirs)[0]) for _ in range(REPEATS)]
        own, reference = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
        print(f"  {name:<8}{own:6.0f} ms, reference {reference:6.0f} ms, same bits: {is_same}", flush=True)


def against_torchao(workload):
    """One run of either is a draw, since rounding is chaotic. Nudging the embeddings by millionths gives more draws."""
    model, batches = workload()
    exact, factor = logits(model, batches), [1.0]
    hook = model.get_input_embeddings().register_forward_hook(lambda _, __, result: result * factor[0])
    theirs, head = copy.deepcopy(model), model.get_output_embeddings()
    linear = {path for path, module in model.named_modules() if isinstance(module, nn.Linear) and module is not head}
    quantize_(theirs, Int8DynamicActivationInt8WeightConfig(), lambda _, path: path in linear)
    ours = qwidget.analyze(model, batches[:1], backend="w8a8").quantized_model()
    for name, quantized in (("w8a8", ours), ("torchao", theirs)):
        draws = []
        for nudge in range(REPEATS):
            factor[0] = 1 + nudge * 1e-6
            draws.append(sqnr(exact, logits(quantized, batches)))
        spread = f"mean {statistics.mean(draws):.1f}, from {min(draws):.1f} to {max(draws):.1f}"
        print(f"  {name:<8} SQNR of the logits {draws[0]:.1f} dB; {spread}", flush=True)
    hook.remove()


def speed(backend):
    model, batches = timing.distilbert()
    report = functools.partial(in_passes, model, batches[2])
    analysis = qwidget.analyze(model, batches[2:], calibration=batches[:2], backend=backend)
    sites = analysis.sites().query("dtype != 'fp32'")
    names, start = list(sites.op_name.unique()), sites["dtype"].iloc[0]
    variants = [*VARIANTS, *([start] if start not in VARIANTS else [])]  # `current` is measured too
    parts = [functools.partial(analysis.sensitivity, names[first::PARTS], variants=variants) for first in range(PARTS)]
    report("exact sweep, per cell", parts[-1], len(variants) * len(sites), parts[:-1])

    def flip(chosen):
        for site in chosen.itertuples():
            analysis.set_dtype(site.op_name, "qint16", site.fake_stub_type)
            analysis.error()
            analysis.undo()

    analysis.error()
    parts = [functools.partial(flip, sites[first::4]) for first in range(4)]
    report("flip to a new error()", parts[-1], len(sites), parts[:-1])


def checkpoint():
    model, batches = smol()
    analysis = qwidget.analyze(model, batches, backend=qwidget.Backend.preset("w4a16", group_size=64))
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = timed(lambda: analysis.export_pretrained(folder))
        loaded = logits(AutoModelForCausalLM.from_pretrained(folder), batches)
        file = Path(folder, "model.safetensors")
        sizes = {name: tensor.nbytes for name, tensor in load_file(file).items()}
        print(f"  export and check: {seconds:.0f} s; the file has {file.stat().st_size:,} bytes")
    difference = (loaded - logits(analysis.quantized_model(), batches)).abs().max()
    print(f"  largest difference from the simulation's logits: {difference:g}")
    codes, scales, table = (
        sum(size for name, size in sizes.items() if name.endswith(end))
        for end in ("weight_packed", "weight_scale", "embed_tokens.weight")
    )
    print(f"  codes {codes:,}, float32 scales {scales:,}, embedding {table:,}")
    print(f"  with 16-bit scales {codes + scales // 2 + table:,}; cost() {analysis.cost()['weight_bytes']:,.0f}")


CASES = {
    "blocks": blocks,
    "distilbert-torchao": functools.partial(against_torchao, functools.partial(timing.distilbert, batches=12)),
    "smol-torchao": functools.partial(against_torchao, smol),
    "w8a8-speed": functools.partial(speed, "w8a8"),
    "w4a16-speed": functools.partial(speed, "w4a16"),
    "checkpoint": checkpoint,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    qwidget.demo().sensitivity(method="auto")  # lazy imports are no part of the work
    for case in sys.argv[1:] or CASES:
        print(case, flush=True)
        CASES[case]()
