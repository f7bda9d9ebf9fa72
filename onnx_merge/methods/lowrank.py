"""Low-rank factors of a layer's weights `W`, by the SVD of `G^½ W A^½`.

`A` and `G` are the two factors of K-FAC: the second moments of the layer's input, and the Fisher matrix at its
output. With them, a squared singular value is the loss that comes of dropping its direction.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..settings import SETTINGS
from . import solve

FLOOR_PER_RANK = 0.1  # raises the variance floor by this times full rank / rows, since few rows miss more directions
NOISE_LEVEL = 1e-6  # of the largest eigenvalue; smaller ones are float32 rounding, past the weight's own rank


@dataclass(frozen=True)
class Factors:
    """Two matrices such that `second[:, :r] @ first[:r]` approximates the weights, at any rank `r` up to theirs."""

    loss: Array  # the predicted loss at each rank, from 0 to the full rank
    first: Array  # [rank, in], whose outputs have unit variance
    second: Array  # [out, rank]


def factorise(weights: Array, weighed: Array, rows: Array, rank: int) -> Factors:
    """Factorise `weights` `[out, in]` at `rank`.

    `weighed` is `G^½ · weights`, of the same shape, and `rows` `[n, in]` are centred samples of the layer's input.
    """
    scale = float(np.abs(weighed).max()) or 1.0
    weighed = (weighed / scale).astype(np.float32)
    floor = _variance_floor(rows, full_rank=min(rows.shape[1], len(weights)))
    energies, directions = _output_directions(weighed, rows, floor, rank)

    first = directions.T.astype(np.float32) @ weighed
    first[energies[:rank] < NOISE_LEVEL * energies[0]] = 0
    variance = np.square(rows @ first.T, dtype=float).mean(0) + np.square(first) @ floor
    first = solve.finite(first / np.sqrt(variance + 1e-300)[:, None]).astype(np.float32)

    # The first factor's outputs are uncorrelated and of unit variance, so least squares needs only covariances.
    covariance = solve.product(rows, rows @ first.T) / len(rows) + floor[:, None] * first.T
    second = (weights @ covariance).astype(np.float32)

    dropped_energy = np.append(np.cumsum(energies[::-1])[::-1], 0)
    return Factors(dropped_energy * scale**2, first, second)


def _variance_floor(rows: Array, full_rank: int) -> Array:
    """Return `[in]`, to be added to the diagonal of `A` so that directions which the rows hardly show still count."""
    variance = np.einsum("ij,ij->j", rows, rows, dtype=float) / len(rows)
    share = SETTINGS.factor_floor + FLOOR_PER_RANK * full_rank / len(rows)
    return share * (variance + variance.mean()) / 2 + 1e-30


def _output_directions(weighed: Array, rows: Array, floor: Array, rank: int) -> tuple[Array, Array]:
    """Return all squared singular values of `weighed · A^½`, and its first left singular vectors `[out, rank]`.

    They come from the eigenvectors on whichever side of the matrix is the smaller.
    """
    if len(weighed) <= rows.shape[1]:
        outputs = rows @ weighed.T
        sampled = solve.product(outputs, outputs) / len(rows)
        floored = solve.product(weighed.T * floor[:, None].astype(np.float32), weighed.T)
        energies, left = solve.spectrum(sampled + floored)
        return energies, left[:, :rank]

    input_root = solve.cholesky(solve.product(rows, rows) / len(rows) + np.diag(floor)).astype(np.float32)
    whitened = weighed @ input_root
    energies, right = solve.spectrum(solve.product(whitened, whitened))
    singular_values = np.sqrt(energies[:rank] + 1e-12 * energies[0] + 1e-300)
    return energies, whitened @ (right[:, :rank] / singular_values)
