"""Stock models from the hub, as they come. Run: python -m tests.benchmarks.architectures [name ...]"""

import sys
import time

import numpy as np
import torch
import transformers

import qwidget
from qwidget.demos.pretrained import photo_batches

SENTENCES = [
    "The bridge was closed for repairs all summer.",
    "Yes.",
    "She measured the voltage twice before she touched the wire, and then once more.",
    "Rain is expected tomorrow.",
    "Nobody knew where the key had gone.",
    "Mix the flour and the butter until the dough holds together.",
    "The train leaves at six.",
    "He plays the cello on Sundays, badly but happily.",
]


def vision(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, [{"pixel_values": batch} for batch in photo_batches(1, 2, 224)]


def text(name, model_class):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model_class.from_pretrained(name), [tokenizer(SENTENCES[:4], padding=True, return_tensors="pt")]


def speech(name):
    """A synthetic chirp stands in for speech."""
    seconds = np.arange(16000 * 5) / 16000
    sound = np.sin(2 * np.pi * (200 + 150 * seconds) * seconds) * np.sin(2 * np.pi * 3 * seconds) * 0.3
    batch = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    batch["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 50363]])
    return transformers.WhisperForConditionalGeneration.from_pretrained(name), [batch]


MODELS = {
    "microsoft/resnet-50": vision,
    "google/vit-base-patch16-224": vision,
    "distilbert/distilgpt2": lambda name: text(name, transformers.AutoModelForCausalLM),
    "openai/whisper-tiny": speech,
    "sentence-transformers/all-MiniLM-L6-v2": lambda name: text(name, transformers.AutoModel),
}

if __name__ == "__main__":
    for name, load in MODELS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            model, data = load(name)
            start = time.process_time()
            analysis = qwidget.analyze(model, data)
            analysis.sensitivity(output_names=analysis.error().index[0], variants=["clip", "round"], method="auto")
            print(f"\n=== {name} ({time.process_time() - start:.0f} s of CPU)\n{analysis}", flush=True)
