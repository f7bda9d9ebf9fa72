"""The paper's experiment: top-1 and compression time against retention, over several sigmoid networks.

    python benchmarks/paper.py [--width 1024] [--epochs 20] [--networks 3] [--plot FILE.svg]

The defaults are the paper's network and training. Trained networks are kept for the next run.
"""

import argparse
from time import perf_counter

import matplotlib.pyplot as plt
import numpy as np
import pixels
import torch
import train
from common import CACHE, Case, header, row

from onnx_merge import compress

RETENTIONS = (0.5, 0.2, 0.1, 0.05)
METHODS = {  # the options, and whether real inputs are given
    "auto, with data": ({}, True),
    "auto, no data": ({}, False),
    "m-logit, with data": ({"method": "m-logit"}, True),
    "m-logit, no data": ({"method": "m-logit"}, False),
    "m-logit by activation, with data": ({"method": "m-logit", "cluster": "activation"}, True),
    "m-av": ({"method": "m-av"}, False),
    "m-av by activation, with data": ({"method": "m-av", "cluster": "activation"}, True),
    "l1": ({"method": "l1"}, False),
    "l2": ({"method": "l2"}, False),
    "random": ({"method": "random"}, False),
}
PLOTTED = {
    "auto, with data": "C0-",
    "auto, no data": "C0--",
    "m-logit, with data": "C1-",
    "m-av": "C2--",
    "l2": "C7--",
}


def network(name: str, data: list[pixels.Labelled], width: int, epochs: int, seed: int) -> Case:
    folder = CACHE / "paper" / f"{name}_{width}_{epochs}_{seed}"
    if not (folder / "test.npz").exists():
        torch.manual_seed(seed)
        mean, deviation = data[0][0].mean(), data[0][0].std()
        standardised = [((x - mean) / deviation, labels) for x, labels in data]
        train.write_case(folder, train.dense(torch.nn.Sigmoid, width, width, width), standardised, epochs, True)
    return Case(folder)


def measure(case: Case, retention: float, options: dict[str, str], real: bool) -> tuple[float, float]:
    start, data = perf_counter(), case.calibration if real else None
    result = compress(case.model, retention=retention, data=data, max_error=float("inf"), **options)
    seconds = perf_counter() - start
    return case.score(result.model), seconds


def experiment(name: str, cases: list[Case], axes: plt.Axes) -> None:
    original = np.array([case.score(case.model) for case in cases])
    header(f"{name}, {original.mean():.1f} ± {original.std(ddof=1):.1f}", *map(str, RETENTIONS), "Seconds")
    for label, run in METHODS.items():
        scores, seconds = np.array([[measure(case, share, *run) for share in RETENTIONS] for case in cases]).T
        means, deviations = scores.mean(1), scores.std(1, ddof=1)
        row(label, *(f"{m:.1f} ± {d:.1f}" for m, d in zip(means, deviations)), f"{seconds.mean():.1f}")
        if label in PLOTTED:
            axes.errorbar(RETENTIONS, means, deviations, fmt=PLOTTED[label], marker="o", markersize=3, label=label)
    print()
    axes.axhline(original.mean(), color="black", linewidth=0.7, linestyle=":", label="original")
    axes.set(title=name, xlabel="retention", xscale="log", ylim=(original.mean() - 35, original.mean() + 2))
    axes.set_xticks(RETENTIONS, map(str, RETENTIONS))
    axes.minorticks_off()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--width", 1024), ("--epochs", 20), ("--networks", 3)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--plot", default=CACHE / "retention.svg")
    arguments = parser.parse_args()
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for (name, data), axes in zip({"MNIST": pixels.mnist(), "Fashion-MNIST": pixels.fashion()}.items(), panels):
        cases = [network(name, data, arguments.width, arguments.epochs, seed) for seed in range(arguments.networks)]
        experiment(name, cases, axes)
    panels[0].set_ylabel("top-1, %")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False, fontsize=8
    )
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(arguments.plot, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
