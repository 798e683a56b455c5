"""From the two files of the PP-OCRv4 text detector to the exact ten worst sites, against one ONNX file for each site.

python -m tests.benchmarks.onnx_blame
"""

import logging
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import torch

import qwidget
from tests.benchmarks.deployment import arrays, detector_files, text_crops
from tests.benchmarks.timing import timed
from tests.model.onnx.graphs import session


def by_qwidget(source, theirs, batches):
    analysis = qwidget.analyze(source, batches, quantized=theirs)
    return analysis.sensitivity(variants=[], metrics="SQNR", method="auto")


def by_files(source, theirs, batches):
    """The SQNR of the float graph with one of their quantizers, by its op's name and its stub."""

    def outputs(model):
        runtime = session(model)
        return np.stack([runtime.run(None, batch)[0] for batch in batches]).astype(float)

    model, quantized = onnx.load(source), onnx.load(theirs).graph
    held = {each.name: each for each in quantized.initializer}
    dequantizers = {node.input[0]: node for node in quantized.node if node.op_type == "DequantizeLinear"}
    expected, found = outputs(model), {}

    def copy_with(names):
        alone = onnx.ModelProto()
        alone.CopyFrom(model)
        alone.graph.initializer.extend(held[name] for name in names)
        return alone

    def sqnr(alone):
        return 10 * np.log10((expected**2).sum() / ((outputs(alone) - expected) ** 2).sum())

    for at, node in enumerate(model.graph.node):
        if node.op_type.startswith("Conv") and (weight := dequantizers.get(f"{node.input[1]}_quantized")):
            alone = copy_with(weight.input)
            alone.graph.node[at].input[1] = weight.output[0]
            alone.graph.node.insert(at, weight)
            found[node.name, "weight"] = sqnr(alone)
        tensor, names = node.output[0], [f"{node.output[0]}_scale", f"{node.output[0]}_zero_point"]
        if names[0] in held:
            alone = copy_with(names)
            alone.graph.node[at].output[0] = "unrounded"
            alone.graph.node.insert(at + 1, onnx.helper.make_node("QuantizeLinear", ["unrounded", *names], ["codes"]))
            alone.graph.node.insert(at + 2, onnx.helper.make_node("DequantizeLinear", ["codes", *names], [tensor]))
            found[node.name, "output"] = sqnr(alone)
    return found


def main():
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    batches = [arrays(batch) for batch in text_crops(2, 1)]
    with tempfile.TemporaryDirectory() as folder:
        files = detector_files(Path(folder))
        if not files:
            return
        ours, ranking = timed(lambda: by_qwidget(*files, batches))
        theirs, found = timed(lambda: by_files(*files, batches))
    print(f"qwidget: {ours:.1f} s for {len(ranking)} sites; files: {theirs:.1f} s for {len(found)}")
    print(f"{theirs / ours:.1f} times sooner; the top ten are {'all' if ranking.exact[:10].all() else 'not all'} exact")
    measured = ranking.query("exact").set_index(["op_name", "fake_stub_type"]).current_SQNR
    apart = max(abs(value - found[site]) for site, value in measured.items() if site in found)
    missed = {site: f"{found[site]:.2f} dB" for site in sorted(found, key=found.get)[:10] if site not in measured[:10]}
    print(f"the tenth site is at {measured.iloc[9]:.2f} dB")
    print(f"{len(measured)} measured sites are within {apart:.2f} dB of their files; missed: {missed or 'none'}")


if __name__ == "__main__":
    main()
