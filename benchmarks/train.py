"""Trains five small networks on Fashion-MNIST, as the default cases. A case that exists already is kept.

    python benchmarks/train.py

Three are dense, each with another activation and input scaling; one is convolutional, and one is a transformer.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pixels
import torch
from common import CACHE
from torch import nn


def dense(activation: type[nn.Module], *widths: int) -> nn.Module:
    hidden = [part for pair in zip((784, *widths), widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 10))


def convolutional() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 128), nn.ReLU(), nn.Linear(128, 10))


class Transformer(nn.Module):
    """Two blocks on sixteen patches."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, 64, 7, 7), nn.Parameter(0.1 * torch.randn(16, 64))
        block = partial(nn.TransformerEncoderLayer, 64, 4, 256, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks, self.head = nn.Sequential(block(), block(), nn.LayerNorm(64)), nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).transpose(1, 2) + self.positions).mean(1))


FLAT, SQUARE = (784,), (1, 28, 28)
# The network, its input's shape, its epochs, and the mean and deviation that pixels in 0..1 are scaled by.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int, float, float]] = {
    "relu_0_to_1": (partial(dense, nn.ReLU, 400, 200), FLAT, 4, 0.0, 1.0),
    "tanh_-1_to_1": (partial(dense, nn.Tanh, 400, 200), FLAT, 4, 0.5, 0.5),
    "sigmoid_standardised": (partial(dense, nn.Sigmoid, 400, 200), FLAT, 4, 0.286, 0.353),
    "cnn": (convolutional, SQUARE, 1, 0.0, 1.0),
    "transformer": (Transformer, SQUARE, 1, 0.5, 0.5),
}


def write_case(folder: Path, net: nn.Module, data: list[pixels.Labelled], epochs: int, adadelta: bool = False) -> None:
    """Train with batches of 128: by Adadelta at rate 1, or else by Adam in one cycle."""
    (x, labels), (x_test, test_labels) = data
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(x)).split(128)]
    optimiser = torch.optim.Adadelta(net.parameters()) if adadelta else torch.optim.Adam(net.parameters(), fused=True)
    schedule = None if adadelta else torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, len(batches))
    for batch in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(torch.from_numpy(x)[batch]), torch.from_numpy(labels)[batch]).backward()
        optimiser.step()
        if schedule:
            schedule.step()
    folder.mkdir(parents=True, exist_ok=True)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "opset_version": 20, "dynamo": False}
    torch.onnx.export(net.eval(), (torch.from_numpy(x[:2]),), folder / "model.onnx", **options)
    np.savez(folder / "calibration.npz", x=x[:10_000])
    np.savez(folder / "test.npz", x=x_test, labels=test_labels)


if __name__ == "__main__":
    fashion = pixels.fashion()
    for seed, (name, (make, shape, epochs, mean, deviation)) in enumerate(NETWORKS.items()):
        if not (CACHE / "cases" / name / "test.npz").exists():
            torch.manual_seed(seed)
            scaled = [(((x - mean) / deviation).reshape(-1, *shape), labels) for x, labels in fashion]
            write_case(CACHE / "cases" / name, make(), scaled, epochs)
