"""The built-in demo: a small model with two planted faults, for the real analyzer to find."""

import torch
from torch import Tensor, nn

from qwidget.analysis import Analysis
from qwidget.entry import analyze


class TinyDetector(nn.Module):
    """Class logits and a box for each image.

    `box_head.mul` clips: it multiplies two inputs that were never both large during calibration.
    `class_head.hidden` rounds badly: one of its channels is far larger than the rest.
    """

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU())
        self.block = Block(width)
        self.class_head = ClassHead(width * 4, 32, 5)
        self.box_head = BoxHead(width * 4)

    def forward(self, image: Tensor, zoom: Tensor) -> dict[str, Tensor]:
        features = nn.functional.adaptive_avg_pool2d(self.block(self.stem(image)), 2).flatten(1)
        return {"logits": self.class_head(features), "boxes": self.box_head(features, zoom)}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.conv2(torch.relu(self.conv1(x))))


class ClassHead(nn.Module):
    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(features, hidden)
        self.out = nn.Linear(hidden, classes)
        with torch.no_grad():  # an outlier channel that the next layer all but ignores
            self.hidden.bias[7] = 120.0
            self.out.weight[:, 7] = 0.0

    def forward(self, features: Tensor) -> Tensor:
        return self.out(torch.relu(self.hidden(features)))


class BoxHead(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.size = nn.Linear(features, 4)

    def forward(self, features: Tensor, zoom: Tensor) -> Tensor:
        return self.size(features) * zoom


def demo_model_and_data() -> tuple[nn.Module, list[tuple[Tensor, Tensor]], list[tuple[Tensor, Tensor]]]:
    """The model, its evaluation batches and its calibration batches; the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = TinyDetector().eval()
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

        contrast = torch.linspace(0.2, 1, 16).view(-1, 1)
        patterns = nn.functional.interpolate(torch.rand(64, 3, 4, 4) * 2 - 1, size=16, mode="bilinear")
    images = [4 * batch * contrast.view(-1, 1, 1, 1) for batch in patterns.split(16)]
    signs = torch.tensor([[-1.0], [1.0]]).repeat(8, 1)
    # The same images serve both, so that nothing else clips. Only their pairing with the zoom differs.
    calibration = [(batch, 2 * signs * contrast.flip(0)) for batch in images]
    return model, [(batch, 2 * signs * contrast) for batch in images], calibration


def demo() -> Analysis:
    """An analysis of a small two-output model in which one op clips and one rounds badly. It needs no download.

    >>> analysis = qwidget.demo()
    >>> analysis.sensitivity().groupby("output").head(1)
    """
    model, data, calibration = demo_model_and_data()
    return analyze(model, data, calibration=calibration)
