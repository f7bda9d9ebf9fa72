"""Low-rank factors of a layer, by the SVD of `G^½ W A^½`: K-FAC's two factors weigh what is lost."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..settings import SETTINGS
from . import solve


@dataclass(frozen=True)
class Factors:
    loss: Array  # at each rank, from 0
    first: Array  # [rank, in], whose outputs have unit variance
    second: Array  # [out, rank]


def factorise(weights: Array, weighed: Array, rows: Array, rank: int) -> Factors:
    """`weights` `[out, in]` read centred `rows` `[n, in]`. `weighed` is `G^½ · weights`."""
    size = float(np.abs(weighed).max()) or 1.0
    weighed, count = (weighed / size).astype(np.float32), len(rows)
    # Directions that the rows hardly show keep some weight, the more so the fewer rows there are.
    floor = np.einsum("ij,ij->j", rows, rows, dtype=float) / count
    floor = (SETTINGS.factor_floor + 0.1 * min(rows.shape[1], len(weights)) / count) * (
        floor + floor.mean()
    ) / 2 + 1e-30
    if len(weights) <= rows.shape[1]:
        outputs = rows @ weighed.T
        values, left = solve.spectrum(
            solve.product(outputs, outputs) / count
            + solve.product(weighed.T * floor[:, None].astype(np.float32), weighed.T)
        )
    else:  # the other side is the smaller
        whitened = weighed @ solve.cholesky(solve.product(rows, rows) / count + np.diag(floor)).astype(np.float32)
        values, right = solve.spectrum(solve.product(whitened, whitened))
        left = whitened @ (right[:, :rank] / np.sqrt(values[:rank] + 1e-12 * values[0] + 1e-300))
    first = left[:, :rank].T.astype(np.float32) @ weighed
    first[values[:rank] < 1e-6 * values[0]] = 0  # rounding noise, past the weight's own rank
    variance = np.square(rows @ first.T, dtype=float).mean(0) + np.square(first) @ floor
    first = solve.finite(first / np.sqrt(variance + 1e-300)[:, None]).astype(np.float32)
    second = weights @ (solve.product(rows, rows @ first.T) / count + floor[:, None] * first.T)
    return Factors(np.append(np.cumsum(values[::-1])[::-1], 0) * size**2, first, second.astype(np.float32))
