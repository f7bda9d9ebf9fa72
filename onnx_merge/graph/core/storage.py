"""Weights that are stored in 16 bits and cast to float32, and that should stay so through edits."""

import numpy as np

from ...arrays import Lazy
from .net import Net


def storage_type(net: Net, name: str) -> np.dtype:
    """Return the type that a constant is stored in: its own, or float16 or bfloat16 for one that a Cast widens."""
    if name in net.rounded:
        return net.rounded[name]
    name = net.origin.get(name, name)
    value = net.constant(name)
    if value is None:
        return np.dtype(float)
    sources = [net.lazy(source) for source in net.stored_behind(name) if net.constant(source)]
    largest = max(sources, key=lambda source: source.size, default=None)
    if largest and value.dtype == np.float32 and largest.dtype.name in ("float16", "bfloat16"):
        return largest.dtype
    return value.dtype


def in_16_bits(net: Net, name: str) -> Lazy | None:
    """Return an edited weight in the 16 bits that its original was stored in; None unless that changes no value."""
    weight = net.stored[name]
    if weight.dtype != np.float32:
        return None
    dtype = storage_type(net, name)
    if dtype.itemsize != 2:
        return None
    with np.errstate(over="ignore"):
        half = weight.read().astype(dtype)
    if not np.array_equal(half.astype(np.float32), weight.read()):
        return None
    return net.store.keep(half)
