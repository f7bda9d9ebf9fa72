"""The error of a narrowed net against the original, on held-out inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array, Shelf
from ..data.samples import Batch
from ..data.tokens import real_tokens
from ..graph.net import Net
from ..graph.taps import Tap
from .engine import Engine
from .stages import Stages


@dataclass(frozen=True)
class Distance:
    error: float  # of the worst output
    agreement: float | None  # top-1, where an output looks like class scores
    outputs: dict[str, float]
    variety: float | None  # the share of inputs that the original does not put in its commonest class


def tap_mask(tap: Tap, y: Array, feed: dict[str, Any]) -> Array | None:
    """Ones at real tokens and zeros at padding, broadcastable to the output `y`."""
    mask = real_tokens(feed)
    if mask is None or y.ndim < 2 or len(y) != len(mask) or tap.classes is not None:
        return None
    for axis in range(1, y.ndim):
        if y.shape[axis] == mask.shape[1] and (axis in tap.dynamic or (axis == 1 and y.ndim > 2 and not tap.dynamic)):
            return mask.reshape([len(y), *[-1 if at == axis else 1 for at in range(1, y.ndim)]])
    return None


def centred(tap: Tap, y: Array) -> Array:
    y = y.astype(np.promote_types(y.dtype, np.float32), copy=False)
    return y if tap.centred is None else y - y.mean(tap.centred, keepdims=True)


class Reference:
    """The original's outputs on some batches, and how much they vary."""

    def __init__(self, engine: Engine, net: Net, taps: Sequence[Tap], batches: Sequence[Batch]) -> None:
        self.engine, self.taps, self.batches = engine, taps, batches
        self.samples = sum(batch.size for batch in batches)
        shelf = Shelf(2**28)
        self._outputs = [{tap.name: shelf.keep(centred(tap, v[tap.name])) for tap in taps} for v in self._run(net)]
        self.variation: dict[str, float] = {}  # Σ (y − mean)²; zero where it is lost in rounding
        self.magnitude: dict[str, float] = {}  # Σ y²
        for tap in taps:
            self._measure_spread(tap)

    def _run(self, net: Net) -> Iterable[dict[str, Any]]:
        names = [tap.name for tap in self.taps]
        return Stages(self.engine, net, self.batches, names).fetch(names)

    def _measure_spread(self, tap: Tap) -> None:
        shapes = [outputs[tap.name].shape for outputs in self._outputs]
        pooled = {axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
        if shapes[0] and (self.batches[0].size > 1 or shapes[0][0] == 1):
            pooled.add(0)
        count: Any = 0.0
        total: Any = 0.0
        squares: Any = 0.0
        for batch, outputs in zip(self.batches, self._outputs):
            y = _finite(outputs[tap.name].read()).astype(float)
            mask = tap_mask(tap, y, batch.read())
            weight = np.broadcast_to(1.0 if mask is None else mask, y.shape)
            y = y if mask is None else y * mask
            count, total = count + weight.sum(tuple(pooled)), total + y.sum(tuple(pooled))
            squares += np.vdot(y, y)
        variation = float(squares - np.sum(total**2 / np.maximum(count, 1)))
        self.magnitude[tap.name] = float(squares)
        self.variation[tap.name] = variation if variation > 1e-10 * squares else 0.0

    def distance(self, net: Net, relative_to_size: bool = False) -> Distance:
        """Outputs that do not vary are left out. With `relative_to_size` they count, against their magnitude."""
        taps = self.taps
        squares = dict.fromkeys((tap.name for tap in taps), 0.0)
        tops: dict[str, list[Array]] = {}
        for expected, values in zip(self._outputs, self._run(net)):
            for tap in taps:
                y, estimate = expected[tap.name].read(), centred(tap, values[tap.name])
                if y.shape != estimate.shape:
                    squares[tap.name] = np.inf
                    continue
                mask = tap_mask(tap, y, values)
                with np.errstate(all="ignore"):
                    difference = np.where(np.isfinite(y), y - estimate, 0) * (1 if mask is None else mask)
                    squares[tap.name] += float(np.square(difference, dtype=float).sum())
                if (axis := -1 if tap.vocabulary else tap.classes) is not None:
                    pair = np.stack([x.argmax(axis, keepdims=True) for x in (y, estimate)])
                    real = np.broadcast_to(True if mask is None else mask > 0, pair.shape[1:])
                    tops.setdefault(tap.name, []).append(pair[:, real])
        scale = self.magnitude if relative_to_size else self.variation
        errors = {
            name: float(np.nan_to_num(np.sqrt(total / scale[name]), nan=np.inf, posinf=np.inf))
            for name, total in squares.items()
            if scale[name]
        }
        pairs = [np.concatenate(found, 1) for name, found in tops.items() if name in errors]
        agreement = min((float((old == new).mean()) for old, new in pairs), default=None)
        variety = min((float(1 - np.bincount(old).max() / len(old)) for old, _ in pairs), default=None)
        return Distance(max(errors.values(), default=0.0), agreement, errors, variety)


def _finite(y: Array) -> Array:
    return np.where(np.isfinite(y), y, 0)
