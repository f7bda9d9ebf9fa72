"""Lossless reduction of a VGG with BatchNormalization and padding, after zeroing 90% and 98% of its weights.

    python benchmarks/sparse_vgg.py

The network has VGG-19's sixteen convolutions at a quarter of its widths. It is trained briefly on Fashion-MNIST,
while its smallest weights are zeroed step by step.
"""

import numpy as np
import pixels
import torch
from common import CACHE, header, outputs, row
from torch import nn

from onnx_merge import compress

STAGES = [(16, 2), (32, 2), (64, 4), (128, 4), (128, 4)]
SCHEDULE = [(120, 0.0), (200, 0.9), (260, 0.9), (330, 0.98)]  # step, share of the weights zeroed
STOPS = (260, 420)


def network() -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 1
    for width, count in STAGES:
        for _ in range(count):
            layers += [nn.Conv2d(channels, channels := width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels, 10))


def pruned_by_magnitude(net: nn.Module, share: float) -> None:
    weights = [weight.data for weight in net.parameters() if weight.ndim > 1]
    threshold = np.quantile(torch.cat([weight.abs().ravel() for weight in weights]).numpy(), share)
    for weight in weights:
        weight[weight.abs() <= threshold] = 0


def report(net: nn.Module, share: float, x: np.ndarray, labels: np.ndarray) -> None:
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "do_constant_folding": False, "dynamo": False}
    torch.onnx.export(net, (torch.zeros(1, 1, 32, 32),), path := CACHE / "vgg.onnx", **options)
    result = compress(path)
    before, after = (np.concatenate(list(outputs(model, {"x": x}))) for model in (path, result.model))
    scores = [100 * float((y.argmax(1) == labels).mean()) for y in (before, after)]
    widths = " ".join(str(group.width_after) for group in result.report.groups[:-1])
    sizes = f"{result.report.before.params:,} → {result.report.after.params:,}"
    row(f"{share:.0%}", widths, sizes, *scores, f"{np.abs(before - after).max():.1e}")


def main() -> None:
    (x, labels), (x_test, test_labels) = pixels.fashion()
    x, x_test = (np.pad(a.reshape(-1, 1, 28, 28), [(0, 0), (0, 0), (2, 2), (2, 2)]) for a in (x, x_test[:1000]))
    torch.manual_seed(0)
    net = network()
    optimiser = torch.optim.Adam(net.parameters(), 1.5e-3, weight_decay=2e-3, fused=True)
    header("Zeroed", "Widths after deletion", "Parameters", "Top-1 before", "Top-1 after", "Largest change of a logit")
    for step, batch in enumerate(torch.arange(32 * (max(STOPS) + 1)).split(32)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(torch.from_numpy(x)[batch]), torch.from_numpy(labels)[batch]).backward()
        optimiser.step()
        if share := float(np.interp(step, *zip(*SCHEDULE))):
            pruned_by_magnitude(net, share)
        if step in STOPS:
            report(net, share, x_test, test_labels[:1000])


if __name__ == "__main__":
    main()
