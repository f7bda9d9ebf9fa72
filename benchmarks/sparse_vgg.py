"""Lossless reduction of a VGG with BatchNormalization and padding, after zeroing 90% and 98% of its weights.

    python benchmarks/sparse_vgg.py

The network has VGG-19's sixteen convolutions at a quarter of its widths. It is trained briefly on Fashion-MNIST.
"""

import numpy as np
import onnx
import torch
import train
from common import CACHE, header, outputs, row
from onnx import numpy_helper
from torch import nn

from onnx_merge import compress

STAGES = [(16, 2), (32, 2), (64, 4), (128, 4), (128, 4)]
IMAGES = 6000


def network() -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 1
    for width, count in STAGES:
        for _ in range(count):
            layers += [nn.Conv2d(channels, channels := width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels, 10))


def zeroed(model: onnx.ModelProto, share: float) -> onnx.ModelProto:
    """Done here, and not by `--sparsity`, so that there is a model from before the deletion to compare with."""
    model = onnx.load_from_string(model.SerializeToString())
    weights = [(tensor, numpy_helper.to_array(tensor)) for tensor in model.graph.initializer if len(tensor.dims) > 1]
    threshold = np.quantile(np.abs(np.concatenate([w.ravel() for _, w in weights])), share)
    for tensor, w in weights:
        tensor.CopyFrom(numpy_helper.from_array(w * (np.abs(w) > threshold), tensor.name))
    return model


def main() -> None:
    x, labels = train.fashion("train")
    x = np.pad(x[: IMAGES + 500].reshape(-1, 1, 28, 28), [(0, 0), (0, 0), (2, 2), (2, 2)])
    torch.manual_seed(0)
    net, path = network(), CACHE / "vgg.onnx"
    optimiser = torch.optim.Adam(net.parameters(), 2e-3, weight_decay=1e-3, fused=True)
    for batch in torch.arange(IMAGES).split(32):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(torch.from_numpy(x)[batch]), torch.from_numpy(labels)[batch]).backward()
        optimiser.step()
    CACHE.mkdir(parents=True, exist_ok=True)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "do_constant_folding": False, "dynamo": False}
    torch.onnx.export(net.eval(), (torch.zeros(1, 1, 32, 32),), path, **options)
    header("Zeroed", "Widths after deletion", "Parameters", "Top-1 before", "Top-1 after", "Largest change of a logit")
    for share in (0.0, 0.9, 0.98):
        result = compress(model := zeroed(onnx.load(path), share))
        before, after = (np.concatenate(list(outputs(m, {"x": x[IMAGES:]}))) for m in (model, result.model))
        scores = [100 * float((y.argmax(1) == labels[IMAGES : len(x)]).mean()) for y in (before, after)]
        widths = " ".join(str(group.width_after) for group in result.report.groups[:-1])
        row(f"{share:.0%}", widths, f"{result.report.after.params:,}", *scores, f"{np.abs(before - after).max():.1e}")


if __name__ == "__main__":
    main()
