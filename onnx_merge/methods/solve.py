"""Every linear solve. Statistics may be singular, constant, badly scaled or not finite; none of that raises."""

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

from ..arrays import Array


def finite(x: Array) -> Array:
    return x if np.isfinite(x.sum()) else np.nan_to_num(x, posinf=0, neginf=0)


def product(a: Array, b: Array) -> Array:
    """`aᵀb` in float64. It is computed in float32, which is twice as fast, unless that overflows."""
    result = a.T @ b
    return result.astype(float) if np.isfinite(result.sum()) else finite(a.T.astype(float) @ b.astype(float))


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor of a symmetric matrix, after the least rise of its diagonal that allows one."""
    matrix = finite(matrix)
    potrf = lapack.get_lapack_funcs("potrf", [matrix])
    factor, failed = potrf(matrix.T, lower=True)
    if not failed:
        return factor
    diagonal = np.maximum(matrix.diagonal(), 0)
    diagonal = diagonal + 1e-6 * diagonal.mean() + np.finfo(matrix.dtype).tiny ** 0.5
    for jitter in 10.0 ** np.arange(-6, 2):
        factor, failed = potrf(matrix + np.diag(jitter * diagonal).astype(matrix.dtype), lower=True)
        if not failed:
            return factor
    return np.diag(np.sqrt(diagonal))


def by_factor(factor: Array, rhs: Array) -> Array:
    """Solve with a factor from `cholesky`."""
    return finite(linalg.cho_solve((factor, True), rhs, check_finite=False))


def solve(matrix: Array, rhs: Array) -> Array:
    return by_factor(cholesky(matrix), rhs)


def whitened(factor: Array, rhs: Array) -> Array:
    """`factor⁻¹ · rhs`"""
    return finite(blas.get_blas_funcs("trsm", [factor, rhs])(1.0, factor, rhs, lower=True))


def inverse(matrix: Array) -> Array:
    lower = lapack.get_lapack_funcs("potri", [matrix])(cholesky(matrix), lower=True, overwrite_c=True)[0]
    result = lower + lower.T
    np.fill_diagonal(result, lower.diagonal())
    return finite(result)


def block_traces(blocks: Array, energies: Array) -> Array:
    """`tr(B⁻¹E)` for stacks of small matrices."""
    try:
        return np.einsum("uii->u", np.linalg.solve(blocks, energies))
    except np.linalg.LinAlgError:
        return np.array([solve(block, energy).trace() for block, energy in zip(blocks, energies)])


def spectrum(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a symmetric matrix, falling and not below zero, and its eigenvectors as columns."""
    size = float(np.abs(matrix := finite(matrix)).max()) or 1.0
    values, vectors = np.linalg.eigh(matrix / size)
    return np.maximum(values[::-1], 0) * size, vectors[:, ::-1]
