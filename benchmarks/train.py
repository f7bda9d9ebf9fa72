"""Trains three dense networks on Fashion-MNIST, each with another activation and input scaling, as cases.

apt-get install dataset-fashion-mnist
python benchmarks/train.py
"""

import gzip
from pathlib import Path

import numpy as np
import torch
from common import CACHE
from torch import nn

FASHION = Path("/usr/share/datasets/fashion-mnist")
NETWORKS = {  # activation, then the mean and deviation that pixels in 0..1 are scaled by
    "relu_0_to_1": (nn.ReLU, 0.0, 1.0),
    "tanh_-1_to_1": (nn.Tanh, 0.5, 0.5),
    "sigmoid_standardised": (nn.Sigmoid, 0.286, 0.353),
}
EPOCHS = 4


def fashion(part: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 784) / np.float32(255), labels.astype(np.int64)


def train(net: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> None:
    optimiser = torch.optim.Adam(net.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, EPOCHS * (len(x) // 128 + 1))
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(128):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(x[batch]), labels[batch]).backward()
            optimiser.step()
            schedule.step()


def main() -> None:
    (x, labels), (x_test, test_labels) = fashion("train"), fashion("t10k")
    for seed, (name, (activation, mean, deviation)) in enumerate(NETWORKS.items()):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Linear(784, 400), activation(), nn.Linear(400, 200), activation(), nn.Linear(200, 10))
        inputs = (x - mean) / deviation
        train(net, torch.from_numpy(inputs), torch.from_numpy(labels))
        (folder := CACHE / "cases" / name).mkdir(parents=True, exist_ok=True)
        example, axes = (torch.zeros(1, 784),), {"x": {0: "n"}}
        torch.onnx.export(
            net.eval(), example, folder / "model.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False
        )
        np.savez(folder / "calibration.npz", x=inputs[:10_000])
        np.savez(folder / "test.npz", x=(x_test - mean) / deviation, labels=test_labels)


if __name__ == "__main__":
    main()
