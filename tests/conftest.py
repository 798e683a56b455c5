import functools
import gc

import pytest
import torch
from torch import nn

import qwidget


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("browser") or item.get_closest_marker("pretrained")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    """Garbage collection would walk through all that has been imported, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_configure():
    """torch has onnxscript parse all its ops for each export, which takes over a second."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    onnxscript_apis.get_torchlib_ops = functools.cache(lambda: onnxscript_apis.__getattr__("get_torchlib_ops")())


class Small(nn.Module):
    """Two outputs, a folded batch norm and a tied weight. Its numbers need no random generator."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.conv, self.norm = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        for number, parameter in enumerate(self.parameters()):
            parameter.data = self.pattern(number, *parameter.shape)

    @staticmethod
    def pattern(seed, *shape):
        steps = torch.arange(torch.Size(shape).numel()) + 13 * seed
        return ((steps * steps * 7 + steps * 29) % 101 - 50).view(shape) / 64

    def forward(self, x):
        features = self.norm(self.conv(x)).relu().mean(2) * self.gain
        return {"logits": self.second(self.first(features)), "gate": features.sigmoid()}


@pytest.fixture(scope="session")
def small():
    """The model's class, and its data."""
    return Small, [Small.pattern(seed, 4, 2, 8) for seed in range(3)]


@pytest.fixture(scope="session")
def analyze_small(small):
    model, data = small

    def analyze(**options):
        options = {"calibration": Small.pattern(9, 16, 2, 8) * 0.75, **options}
        return qwidget.analyze(model(), data, **options)

    return analyze
