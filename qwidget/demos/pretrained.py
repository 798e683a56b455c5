"""Pretrained ResNet-18 and DistilBERT with a little real data. Needs the `notebooks` extra; downloads the weights."""

from typing import Any

import torch
from torch import Tensor, nn

RESNET18 = "timm/resnet18.a1_in1k"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if stride != 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


class ResNet(nn.Module):
    """ResNet-18, or with more `blocks` to a stage a deeper one."""

    def __init__(self, blocks: int = 2) -> None:
        super().__init__()

        def stage(inputs: int, width: int, stride: int) -> nn.Sequential:
            rest = (BasicBlock(width, width, 1) for _ in range(blocks - 1))
            return nn.Sequential(BasicBlock(inputs, width, stride), *rest)

        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = stage(64, 64, 1)
        self.layer2 = stage(64, 128, 2)
        self.layer3 = stage(128, 256, 2)
        self.layer4 = stage(256, 512, 2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


def resnet18() -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet()
    model.load_state_dict(load_file(hf_hub_download(RESNET18, "model.safetensors")))
    return model.eval()


def photo_batches(count: int, batch_size: int = 8, pixels: int = 112, seed: int = 0) -> list[Tensor]:
    """Random crops of the photos that scikit-learn and scikit-image bundle, normalised for ImageNet."""
    from skimage import data
    from sklearn.datasets import load_sample_images

    arrays = [*load_sample_images().images, data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    photos = [torch.tensor(array).permute(2, 0, 1) / 255 for array in arrays]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    generator = torch.Generator().manual_seed(seed)

    def crop(photo: Tensor) -> Tensor:
        share, down, across = torch.rand(3, generator=generator).tolist()
        _, height, width = photo.shape
        side = int(min(height, width) * (0.5 + share / 2))
        top, left = int(down * (height - side)), int(across * (width - side))
        square = photo[None, :, top : top + side, left : left + side]
        return (nn.functional.interpolate(square, pixels, mode="bilinear", antialias=True)[0] - mean) / deviation

    crops = [crop(photos[index % len(photos)]) for index in range(count * batch_size)]
    return list(torch.stack(crops).split(batch_size))


def distilbert() -> tuple[nn.Module, Any]:
    """The stock sentiment classifier and its tokenizer."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval(), AutoTokenizer.from_pretrained(
        DISTILBERT
    )


_SUBJECTS = (
    "the film",
    "this sequel",
    "the acting",
    "her new play",
    "the ending",
    "his first novel",
    "the score",
    "the plot",
)
_VERDICTS = (
    "is a warm and funny surprise from start to finish",
    "drags on and never finds anything to say",
    "moved me far more than I expected",
    "is a dull, clumsy mess",
    "works better than it has any right to",
    "wastes a fine cast on tired jokes",
    "stays with you for days",
    "is not nearly as clever as it thinks",
    "has real heart, despite a slow first hour",
    "left the whole room bored and restless",
    "is simply wonderful",
    "falls apart long before the end",
)


def review_batches(tokenizer: Any, count: int, batch_size: int = 8, tokens: int = 16, seed: int = 0) -> list[Any]:
    """The tokenizer's output for made-up one-line reviews. They repeat after 96."""
    reviews = [f"{subject} {verdict}." for subject in _SUBJECTS for verdict in _VERDICTS]
    order = torch.randperm(len(reviews), generator=torch.Generator().manual_seed(seed)).tolist()
    texts = [reviews[order[index % len(order)]] for index in range(count * batch_size)]
    options = {"padding": "max_length", "truncation": True, "max_length": tokens, "return_tensors": "pt"}
    return [tokenizer(texts[start : start + batch_size], **options) for start in range(0, len(texts), batch_size)]
