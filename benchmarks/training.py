"""Samples a second of one training step (forward, loss, backward, Adam): our engine beside PyTorch eager.

    python benchmarks/training.py [NETWORK ...]

Both train the same random weights on squared error, on all cores, at the batch size that distillation would choose.
BatchNormalization is folded. Depthwise kernels, norm scales and embeddings are fixed on both sides.
"""

import io
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter

from common import header, row

# isort: split
import numpy as np
import onnx
import torch
import transformers
from joblib import cpu_count
from torch import Tensor, nn

from onnx_merge.io.load import load
from onnx_merge.methods.adam import Adam
from onnx_merge.options import Options
from onnx_merge.quality.task import Task
from onnx_merge.recovery.distil import plan_schedule
from onnx_merge.recovery.loss import Loss
from onnx_merge.recovery.loss_term import LossTerm
from onnx_merge.recovery.weights import Weights
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.gradient import Backward
from onnx_merge.settings import Effort
from onnx_merge.tracing import analyse

THREADS, RATE = cpu_count(), 1e-5
ROUNDS, SECONDS = 3, 1.0  # the two take turns, so that other load slows both alike
Step = Callable[[], None]


class Apply(nn.Module):
    """`function(x, *parts)`."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def conv(before: int, after: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    """Scaled so that gradients do not fade to subnormal floats, which are slow."""
    layer = nn.Conv2d(before, after, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return layer


def residual(skip: nn.Module, *branch: nn.Module) -> nn.Module:
    return Apply(lambda x, f, g: f(x) + g(x), nn.Sequential(*branch), skip)


def resnet56() -> nn.Module:
    layers, before = [conv(3, 16, 3), nn.ReLU()], 16
    for width in np.repeat([16, 32, 64], 9).tolist():
        stride = width // before
        skip = conv(before, width, 1, 2) if stride > 1 else nn.Identity()
        layers += [residual(skip, conv(before, width, 3, stride), nn.ReLU(), conv(width, width, 3)), nn.ReLU()]
        before = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def mobilenet_v3() -> nn.Module:
    hiddens = 16, 64, 72, 72, 120, 120, 240, 200, 184, 184, 480, 672, 672, 960, 960
    widths = 16, 24, 24, 40, 40, 40, 80, 80, 80, 80, 112, 112, 160, 160, 160
    layers, before = [conv(3, 16, 3, 2), nn.Hardswish()], 16
    for at, (hidden, width) in enumerate(zip(hiddens, widths)):
        activation, stride = nn.ReLU if at < 6 else nn.Hardswish, 1 + (at in (1, 3, 6, 12))
        block = [conv(before, hidden), activation()] if hidden > before else []
        block += [conv(hidden, hidden, 5 if 3 <= at <= 5 or at >= 12 else 3, stride, hidden), activation()]
        if 3 <= at <= 5 or at >= 10:  # squeeze and excitation
            inner = -(-hidden // 32) * 8
            gate = nn.AdaptiveAvgPool2d(1), conv(hidden, inner), nn.ReLU(), conv(inner, hidden), nn.Hardsigmoid()
            block.append(Apply(lambda x, f: x * f(x), nn.Sequential(*gate)))
        block.append(conv(hidden, width))
        layers += [residual(nn.Identity(), *block)] if width == before else block
        before = width
    layers += [conv(160, 960), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))


def vit_tiny() -> nn.Module:
    config = transformers.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768, num_labels=1000)
    return Apply(lambda x, net: net(x).logits, transformers.ViTForImageClassification(config))


def minilm() -> nn.Module:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return Apply(lambda x, net: net(x).last_hidden_state, transformers.BertModel(config, add_pooling_layer=False))


def mlp() -> nn.Module:
    hidden = [part for before in (784, 1024, 1024) for part in (nn.Linear(before, 1024), nn.Sigmoid())]
    return nn.Sequential(*hidden, nn.Linear(1024, 10))


NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {  # each with the shape of a sample
    "ResNet-56": (resnet56, (3, 32, 32)),
    "MobileNetV3-large": (mobilenet_v3, (3, 224, 224)),
    "ViT-tiny": (vit_tiny, (3, 224, 224)),
    "MiniLM": (minilm, (64,)),
    "MLP": (mlp, (784,)),
}


def trainable(net: nn.Module) -> list[Tensor]:
    """Frees the weights that our engine trains. All get noise, or the exporter would share the equal ones."""
    for weight in net.eval().requires_grad_(False).parameters():
        weight += 0.01 * torch.randn_like(weight)
    layers = [x for x in net.modules() if isinstance(x, nn.Linear | nn.Conv2d) and getattr(x, "groups", 1) == 1]
    return [weight.requires_grad_() for layer in layers for weight in layer.parameters()]


def exported(net: nn.Module, x: Tensor) -> onnx.ModelProto:
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (x,), file := io.BytesIO(), opset_version=17, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def ours(model: onnx.ModelProto, x: np.ndarray, pool: Executor) -> tuple[Step, int, int]:
    """A step as `recovery/distil.py` takes it, with a shard on each thread; its batch size; the weights it trains."""
    found = analyse(load(model).net, Engine(threads=THREADS), Options.of({"data": x[:4]}))
    runner, net, (part,) = found.runner, found.structure.net, found.parts
    layers = [layer for layer in found.structure.layers.values() if layer.affine]
    sizes = [net.array(layer.weight_name(net)).size for layer in layers]
    plan = plan_schedule(0, runner, 4 * runner.cost, Effort.update(sizes))
    weights, workers = Weights(runner.engine, net, layers, runner.batches(found.real)), min(THREADS, plan.shards)
    loss = Loss(Task("regression", [part]), {part.name: LossTerm(part, 1.0)})
    engine = replace(runner.engine, threads=THREADS // workers)
    backward = Backward(engine, weights.net, [part.name], list(weights.views), loss.seed)
    target = np.zeros((plan.size, *found.structure.seen.shape[part.name][1:]), np.float32)
    targets, batch = loss.targets({part.name: target}, net), plan.size * plan.shards
    shards = [{"x": rows} | targets for rows in np.split(x[np.arange(batch) % len(x)], plan.shards)]
    adam, apply = Adam(weights.vector, weights.sizes), pool.map if workers > 1 else map
    buffers = np.empty((workers, len(weights.vector)), np.float32)
    turns = [shards[at::workers] for at in range(workers)]

    def step() -> None:
        found = apply(partial(weights.gradient, backward), turns, buffers)
        adam.step(list(found), RATE, apply)

    return step, batch, len(weights.vector)


def theirs(net: nn.Module, weights: list[Tensor], x: Tensor) -> Step:
    adam, target = torch.optim.Adam(weights, RATE, fused=True), torch.zeros_like(net(x))

    def step() -> None:
        adam.zero_grad()
        nn.functional.mse_loss(net(x), target, reduction="sum").backward()
        adam.step()

    return step


def steps_a_second(step: Step, seconds: float) -> float:
    start, done = perf_counter(), 0
    while not done or perf_counter() - start < seconds:
        step()
        done += 1
    return done / (perf_counter() - start)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    header("Network", "Batch", "Trained weights", "Ours, samples/s", "PyTorch, samples/s", "Ratio")
    for name in sys.argv[1:] or NETWORKS:
        build, shape = NETWORKS[name]
        weights = trainable(net := build())
        x = torch.randint(30_000, (32, *shape)) if build is minilm else torch.randn(32, *shape)
        with ThreadPoolExecutor(THREADS) as pool:
            step, batch, count = ours(exported(net, x[:2]), x.numpy(), pool)
            assert count == sum(weight.numel() for weight in weights), "the two train different weights"
            steps = step, theirs(net, weights, x[torch.arange(batch) % len(x)])
            rounds = [[batch * steps_a_second(s, time) for s in steps] for time in (0, 0, *[SECONDS] * ROUNDS)]
        speeds = [median(side) for side in zip(*rounds[2:])]  # the first two compile and allocate
        row(name, batch, f"{count:,}", *(f"{speed:,.1f}" for speed in speeds), speeds[0] / speeds[1])


if __name__ == "__main__":
    main()
