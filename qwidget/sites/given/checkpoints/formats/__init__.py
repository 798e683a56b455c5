"""A reader for each format. Each gives the quantized layers of a model in that format, and None for any other."""

from collections.abc import Callable

from qwidget.sites.given.checkpoints.contents import Contents
from qwidget.sites.given.checkpoints.formats import awq, bitsandbytes, compressed_tensors, fp8, gptq, torchao
from qwidget.sites.given.checkpoints.layers import Checkpoint

READERS: tuple[Callable[[Contents], Checkpoint | None], ...] = (
    compressed_tensors.read,
    gptq.read,
    awq.read,
    fp8.read,
    bitsandbytes.read,
    torchao.read,
)
