"""Small MLPs whose last layer is fitted to a task in which one pooled figure would hide ruin."""

import numpy as np
from helpers import build, normal, run

WIDTH = 64
X, FRESH = normal(2000, 8), normal(20_000, 8, seed=1)


def curves(x, count):
    """Smooth functions of the inputs, each of mean 0 and deviation about 1."""
    y = np.sin(x @ normal(x.shape[1], 12, seed=2) / x.shape[1] ** 0.5) @ normal(12, count, seed=3)
    return y / y.std(0)


def fitted(targets, ending="Identity", x=FRESH, scale=1.0):
    """A random hidden layer, and the least-squares head for the `targets` at `x`."""
    first, bias = normal(x.shape[1], WIDTH, seed=4) * np.float32(0.6 / x.shape[1] ** 0.5), 0.5 * normal(WIDTH, seed=5)
    hidden = np.c_[np.tanh(x @ first + bias), np.ones(len(x))]
    head = np.float32(
        np.linalg.solve(hidden.T @ hidden + 1e-5 * len(x) * np.eye(WIDTH + 1), hidden.T @ targets) * scale
    )
    signature = f"(float[N,{x.shape[1]}] x) => (float[N,{targets.shape[1]}] y)"
    body = f"h = Gemm(x, w1, b1) a = Tanh(h) z = Gemm(a, w2, b2) y = {ending}(z)"
    return build(signature, body, w1=first, b1=bias, w2=head[:-1].copy(), b2=head[-1].copy())


def answers(model, x=FRESH):
    return run(model, {"x": x})[0]


def tagger(ending="Sigmoid", shares=(0.03, 0.05, 0.1, 0.1, 0.2, 0.3)):
    """Each tag is set in its share of the samples."""
    strength = curves(FRESH, len(shares))
    levels = [np.quantile(column, 1 - share) for column, share in zip(strength.T, shares)]
    return fitted(6 * (strength - levels), ending)


def with_rare_class(handicap=1.2):
    """Of four classes, the last is seldom the answer."""
    return fitted(6 * (curves(FRESH, 4) - [0, 0, 0, handicap]), "Softmax")


def f1(truth, said):
    return 2 * (truth & said).sum(0) / (truth.sum(0) + said.sum(0))


def lost_r2(truth, estimate):
    return np.square(truth - estimate).mean(0) / truth.var(0)
