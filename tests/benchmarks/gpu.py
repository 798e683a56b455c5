"""Speed and memory on one GPU, with random weights. Run: python -m tests.benchmarks.gpu [--tiny] [case ...]

`--tiny` shrinks every model and runs on the CPU where there is no GPU, which checks the benchmark itself.
"""

import argparse
import gc
import statistics
import time

import torch
import transformers

import qwidget

SAMPLED_SITES = 12  # exact cells and flips are timed on an even sample of the weights


def resnet(tiny):
    small = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]} if tiny else {}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **small))
    shape = (4, 3, 32, 32) if tiny else (32, 3, 224, 224)
    return model, lambda: {"pixel_values": torch.randn(shape)}, "onnxruntime"


def bert(tiny):
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(**(small if tiny else {}))
    shape = (4, 16) if tiny else (8, 128)
    model = transformers.BertForSequenceClassification(config)
    return model, lambda: {"input_ids": torch.randint(config.vocab_size, shape)}, "w8a8"


def llama(width, inner, layers, shape):
    def build(tiny):
        config = transformers.LlamaConfig(
            vocab_size=1024 if tiny else 128256,
            hidden_size=128 if tiny else width,
            intermediate_size=128 if tiny else inner,
            num_hidden_layers=2 if tiny else layers,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=shape[1],
            tie_word_embeddings=False,
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        size = (shape[0], 16) if tiny else shape
        return model, lambda: {"input_ids": torch.randint(config.vocab_size, size)}, "w4a16"

    return build


CASES = {
    "resnet50": resnet,
    "bert": bert,
    "llama-3gb": llama(2048, 8192, 16, (2, 1024)),
    "llama-16gb": llama(4096, 14336, 32, (1, 2048)),
}


class Meter:
    """Wall time with the device's queue drained, and the peak of torch's allocator there."""

    def __init__(self, device):
        self.is_cuda, self.unit = device.type == "cuda", None

    def seconds(self, function):
        self._drain()
        start = time.perf_counter()
        result = function()
        self._drain()
        return time.perf_counter() - start, result

    def report(self, label, function, count=1):
        """Running out of memory is a result too."""
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        try:
            seconds, result = self.seconds(function)
        except qwidget.QwidgetError as error:
            if "out of memory" not in str(error):
                raise
            print(f"  {label:<24}out of memory", flush=True)
            return None
        peak = f"{torch.cuda.max_memory_allocated() / 1e9:7.1f} GB" if self.is_cuda else ""
        print(f"  {label:<24}{seconds / count / self.unit:9.2f} F{seconds / count:9.3f} s{peak}", flush=True)
        return result

    def _drain(self):
        if self.is_cuda:
            torch.cuda.synchronize()


@torch.no_grad()
def plain_loop(model, batch, layers, expected):
    """The usual method: round one layer's output in a hook, run the whole model, and read one number."""
    for layer in layers:
        with layer.register_forward_hook(lambda _, __, y: (y * 16).round().clamp(-128, 127) / 16):
            float((model(**batch).logits - expected).abs().mean())


def evenly(items):
    step = max(len(items) // SAMPLED_SITES, 1)
    return items[step // 2 :: step]


def run(case, device, tiny):
    torch.manual_seed(0)
    with device:
        model, draw, backend = CASES[case](tiny)
        *calibration, batch = (draw() for _ in range(3))
    model.eval()
    meter, forward = Meter(device), torch.no_grad()(lambda: model(**batch).logits)
    meter.unit = statistics.median([meter.seconds(forward)[0] for _ in range(8)][3:])
    size = sum(weight.nbytes for weight in model.parameters())
    print(f"\n{case}, {backend}: {size / 1e9:.2f} GB, F = {meter.unit * 1000:.1f} ms")
    layers = evenly([each for each in model.modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv2d)])
    expected = forward()
    meter.report("plain loop, per cell", lambda: plain_loop(model, batch, layers, expected), len(layers))
    expected = None

    analysis = meter.report(
        "analyze", lambda: qwidget.analyze(model, [batch], calibration=calibration, backend=backend)
    )
    if analysis is None:
        return
    meter.report("error()", analysis.error)
    sites = analysis.sites()
    names = evenly(sites.query("fake_stub_type == 'weight' and dtype != 'fp32'").op_name.tolist())
    cells = int(sites.op_name.str.startswith(tuple(names)).sum())

    def flip_each():
        for name in names:
            analysis.set_dtype(name, "qint16", "weight")
            analysis.error()
            analysis.undo()

    meter.report("flip", flip_each, len(names))
    meter.report("estimate of every site", lambda: analysis.sensitivity(variants=[], method="estimate"))
    meter.report("exact cell", lambda: analysis.sensitivity(names, variants=[]), cells)
    meter.report("compare_per_layer", analysis.compare_per_layer)
    meter.report("repair()", analysis.repair)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.exit(message="There is no GPU. --tiny runs small models on the CPU.\n")
    chosen = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(torch.cuda.get_device_name() if chosen.type == "cuda" else "CPU", "with torch", torch.__version__)
    warm = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).to(chosen)  # for the lazy imports
    qwidget.analyze(warm, torch.randn(4, 8, device=chosen)).sensitivity(method="auto")
    for name in arguments.cases or CASES:
        run(name, chosen, arguments.tiny)
        gc.collect()
        torch.cuda.empty_cache()
