"""The AWQ layout, which AutoAWQ and AutoRound write: 4-bit codes packed along the outputs, in a shuffled order."""

from torch import Tensor

from qwidget.sites.given.checkpoints.bits import unpack
from qwidget.sites.given.checkpoints.contents import Contents
from qwidget.sites.given.checkpoints.formats.gptq import unsigned_layer
from qwidget.sites.given.checkpoints.layers import Checkpoint, Layer, unsupported

_BITS = 4
_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its outputs lies


def read(contents: Contents) -> Checkpoint | None:
    settings = contents.settings
    if contents.method != "awq" and "auto_awq" not in str(settings.get("packing_format")):
        return None
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits", settings.get("w_bit", _BITS))
    if version != "gemm" or bits != _BITS:
        raise unsupported(f"AWQ's {version} layout with {bits} bits, only its gemm layout with {_BITS}")
    layers = contents.layers(contents.holding("qweight"), lambda path: _layer(contents, path))
    # Where no layer before it could take a factor, the activation function divides by it, as in Falcon and Bloom.
    for path in (each for each in contents.holding("scales") if each not in layers):
        factors, block = contents.tensor(path, "scales").float().flatten(), path.rpartition(".")[0]
        widths = {name: layer.weight.shape[1] for name, layer in layers.items() if layer.weight}
        readers = [name for name in widths if name.rpartition(".")[0] == block and widths[name] == len(factors)]
        if len(readers) != 1:
            raise unsupported(f"the factors in {path}, since it cannot tell which layer reads them")
        layers[readers[0]] = layers[readers[0]]._replace(input_factor=1 / factors)
    return Checkpoint("AWQ", layers)


def _layer(contents: Contents, path: str) -> Layer:
    settings, scales = contents.settings, contents.tensor(path, "scales")
    codes, zero_point = (_by_output(contents.tensor(path, leaf), scales.shape[1]) for leaf in ("qweight", "qzeros"))
    size, symmetric = settings.get("group_size", settings.get("q_group_size")), not settings.get("zero_point", True)
    return unsigned_layer(codes, scales.T, zero_point, _BITS, size, symmetric, None)


def _by_output(words: Tensor, outputs: int) -> Tensor:
    return unpack(words, _BITS, outputs).unflatten(1, (-1, len(_ORDER)))[..., _ORDER].flatten(1).T
