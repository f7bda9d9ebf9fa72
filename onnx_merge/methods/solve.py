"""Every linear solve. Statistics may be singular, constant, badly scaled or not finite; none of that raises."""

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

from ..arrays import Array

JITTERS = 10.0 ** np.arange(-6, 2)  # shares of its diagonal that are added to a matrix in turn, until it factorises
MEAN_DIAGONAL_SHARE = 1e-6  # of the diagonal's mean joins each entry for that, so that zeros are raised too


def finite(x: Array) -> Array:
    """Return `x` with zeros for its NaNs and infinities. It is not copied if it has none."""
    if np.isfinite(x.sum()):
        return x
    return np.nan_to_num(x, posinf=0, neginf=0)


def product(a: Array, b: Array) -> Array:
    """Return `aᵀb` in float64. Of float32 matrices it is computed in float32, twice as fast, unless that overflows."""
    result = a.T @ b
    if np.isfinite(result.sum()):
        return result.astype(float)
    return finite(a.T.astype(float) @ b.astype(float))


def cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor of a symmetric matrix, after the least rise of its diagonal that allows one.

    If no rise does, the result is the factor of the diagonal alone.
    """
    matrix = finite(matrix)
    potrf = lapack.get_lapack_funcs("potrf", [matrix])
    factor, failed = potrf(matrix.T, lower=True)  # the transpose is in LAPACK's order
    if not failed:
        return factor

    diagonal = np.maximum(matrix.diagonal(), 0)
    diagonal = diagonal + MEAN_DIAGONAL_SHARE * diagonal.mean() + np.finfo(matrix.dtype).tiny ** 0.5
    for jitter in JITTERS:
        factor, failed = potrf(matrix + np.diag(jitter * diagonal).astype(matrix.dtype), lower=True)
        if not failed:
            return factor
    return np.diag(np.sqrt(diagonal))


def by_factor(factor: Array, rhs: Array) -> Array:
    """Return `matrix⁻¹ · rhs`, given the matrix's `factor` from `cholesky`."""
    return finite(linalg.cho_solve((factor, True), rhs, check_finite=False))


def solve(matrix: Array, rhs: Array) -> Array:
    """Return `matrix⁻¹ · rhs` for a symmetric matrix."""
    return by_factor(cholesky(matrix), rhs)


def whitened(factor: Array, rhs: Array) -> Array:
    """Return `factor⁻¹ · rhs` for a `factor` from `cholesky`."""
    trsm = blas.get_blas_funcs("trsm", [factor, rhs])
    return finite(trsm(1.0, factor, rhs, lower=True))


def inverse(matrix: Array) -> Array:
    """Return the inverse of a symmetric matrix."""
    potri = lapack.get_lapack_funcs("potri", [matrix])
    lower, _ = potri(cholesky(matrix), lower=True, overwrite_c=True)
    result = lower + lower.T
    np.fill_diagonal(result, lower.diagonal())
    return finite(result)


def block_traces(blocks: Array, energies: Array) -> Array:
    """Return `tr(B⁻¹E)` for each pair from two stacks `[n, b, b]` of small symmetric matrices."""
    try:
        return np.einsum("uii->u", np.linalg.solve(blocks, energies))
    except np.linalg.LinAlgError:
        return np.array([solve(block, energy).trace() for block, energy in zip(blocks, energies)])


def spectrum(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of a symmetric matrix, falling and not below zero, and its eigenvectors as columns."""
    matrix = finite(matrix)
    scale = float(np.abs(matrix).max()) or 1.0
    values, vectors = np.linalg.eigh(matrix / scale)
    return np.maximum(values[::-1], 0) * scale, vectors[:, ::-1]
