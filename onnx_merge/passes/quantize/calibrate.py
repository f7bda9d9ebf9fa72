"""Runs samples through a float net, to see the range of each rounded value and the moments of each layer's input."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from ...arrays import Array
from ...graph.core.net import Net
from ...graph.layers.kernels import window_of
from ...methods import solve, windows
from ...methods.windows import Window
from ...progress import track
from ...runtime.engine import Engine
from ...runtime.layerwise import LayerwiseRunner
from ...runtime.samples import Batch
from ...settings import SETTINGS
from .rounding import Grid
from .sites import Rounding, Scheme, Site
from .weights import WeightForm, has_kernel

LEAST_ZERO = 32  # levels on each side of zero, for rows that may have either sign
MOST_CHANNELS = 1024  # whose moments are taken together; a wider input is divided, for time and memory
MOMENT_ROWS = 4096  # of each input, if there are so many
TAP_CHANNELS = 16  # so many show how the taps of a window go together


@dataclass
class Grids:
    """How each value would be rounded, by its name."""

    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)  # of the values around Convs
    static: dict[str, Grid] = field(default_factory=dict)  # their grids, once `sensitivity.py` has chosen those
    calibrated: dict[str, Grid] = field(default_factory=dict)  # of the bounded inputs of MatMuls
    row_zeros: dict[str, int] = field(default_factory=dict)  # of all inputs of MatMuls, with a scale for each row


@dataclass
class _Extent:
    """The finite entries of a value, over all batches."""

    low: float = 0.0
    high: float = 0.0
    below: float = 0.0  # the sum over rows of the share of their span that lies below zero
    rows: int = 0  # those that were not all zero

    def widen(self, x: Array, by_rows: bool) -> None:
        """Take in one batch of the value. Unless `by_rows`, the whole batch counts as one row."""
        axis = -1 if by_rows else None
        lows = x.min(axis, initial=0)
        highs = x.max(axis, initial=0)
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            self.widen(np.where(np.isfinite(x), x, 0), by_rows)
            return
        self.low = float(np.min(lows, initial=self.low))
        self.high = float(np.max(highs, initial=self.high))
        varied = highs > lows
        self.below += float(np.sum(-lows[varied] / (highs - lows)[varied]))
        self.rows += int(varied.sum())

    def row_zero(self) -> int:
        """Return the zero point that suits the average row."""
        below = self.below / self.rows if self.rows else 0.5
        return int(np.clip(round(255 * below), LEAST_ZERO, 255 - LEAST_ZERO))


@dataclass(frozen=True)
class _Reading:
    """How a layer reads a value. Layers that read alike share their moments."""

    value: str
    axis: int
    groups: int
    window: Window


class InputMoments:
    """Sampled rows of the inputs of one weight, and the second moments between the taps of its window."""

    def __init__(self, groups: int, taps: int) -> None:
        self.groups = groups
        self.taps = np.zeros((taps, taps))
        self.rows = 0
        self.blocks: list[Array] = []  # each `[groups, c, c]`, for consecutive channels of a group

    def add(self, rows: Array) -> None:
        """Take in some rows `[n, channels]` of the input."""
        by_group = solve.finite(rows).reshape(len(rows), self.groups, -1).transpose(1, 2, 0)
        parts = np.array_split(by_group, ceil(by_group.shape[1] / MOST_CHANNELS), axis=1)
        if not self.blocks:
            self.blocks = [np.zeros((self.groups, part.shape[1], part.shape[1]), np.float32) for part in parts]
        for block, part in zip(self.blocks, parts):
            block += part @ part.mT
        self.rows += len(rows)

    def add_patches(self, patches: Array) -> None:
        """Take in some patches `[n, taps, channels]`. Each channel counts alike, about its own mean."""
        centred = solve.finite(patches - patches.mean((0, 1)))
        centred = centred / (centred.std((0, 1)) + np.finfo(np.float32).tiny ** 0.5)
        rows = centred.transpose(0, 2, 1).reshape(-1, len(self.taps))
        self.taps += solve.product(rows, rows)


def calibrate(
    engine: Engine,
    net: Net,
    sites: Sequence[Site],
    bounded: Collection[str],
    batches: Sequence[Batch],
    rng: np.random.Generator,
) -> tuple[Grids, dict[WeightForm, InputMoments]]:
    """Return the grids of the sites' values, and the moments of the inputs of each Conv and MatMul.

    The input of a MatMul gets a calibrated grid only if it is `bounded`. A value that was empty or zero on every
    sample gets none, since nothing is known of its size.
    """
    extents = {(site.scheme, name): _Extent() for site in sites for name in site.rounds}
    uses: dict[WeightForm, dict[_Reading, str]] = {}  # each with a value of the shape of the layer's output
    for site in sites:
        if site.scheme is not Scheme.TABLE and has_kernel(net, site.node):
            reading = _reading(net, site)
            readings = uses.setdefault(site.weights[0], {})
            if all(other.groups == reading.groups for other in readings):  # or their moments could not be added
                readings[reading] = site.nodes[-1].outputs[0]
    moments: dict[tuple[_Reading, ...], InputMoments] = {}
    outputs: dict[_Reading, str] = {}
    for readings in uses.values():
        first = next(iter(readings))
        moments[tuple(readings)] = InputMoments(first.groups, first.window.taps)
        outputs |= readings

    names = [name for _, name in extents] + [reading.value for reading in outputs]
    names += [output for reading, output in outputs.items() if reading.window.taps > 1]
    samples = sum(batch.size for batch in batches)
    found = LayerwiseRunner(engine, net, batches, names).fetch(names)
    for batch, values in zip(track("Calibrating int8", batches), found):
        for (scheme, name), extent in extents.items():
            extent.widen(values[name], by_rows=scheme is Scheme.PRODUCT)
        for key, own in moments.items():
            quota = ceil(MOMENT_ROWS * batch.size / samples / len(key))
            for reading in key:
                output_shape = values[outputs[reading]].shape if reading.window.taps > 1 else ()
                _sample(own, reading, values[reading.value], output_shape, quota, rng)
    return _find_grids(net, extents, bounded), {form: moments[tuple(readings)] for form, readings in uses.items()}


def _reading(net: Net, site: Site) -> _Reading:
    node = site.node
    window = window_of(node, net.lazy(site.weights[0].name).shape[2:])
    return _Reading(node.inputs[0], 1 if node.op == "Conv" else -1, node.attrs.get("group", 1), window)


def _sample(
    moments: InputMoments,
    reading: _Reading,
    x: Array,
    output_shape: tuple[int, ...],
    quota: int,
    rng: np.random.Generator,
) -> None:
    """Add about `quota` rows of one batch `x` to the moments. Only a window needs the layer's `output_shape`."""
    if not x.size or 0 in output_shape:
        return

    def some(count: int) -> Array | None:
        return None if count <= quota else np.sort(rng.choice(count, quota, replace=False))

    channels = x.shape[reading.axis]
    moments.add(windows.rows(x, reading.axis, some(x.size // channels)))
    if reading.window.taps > 1:
        few = x[:, rng.permutation(channels)[:TAP_CHANNELS]]
        positions = int(np.prod(output_shape)) // output_shape[1]
        moments.add_patches(windows.patches(few, 1, reading.window, output_shape, some(positions)))


def _find_grids(net: Net, extents: dict[Rounding, _Extent], bounded: Collection[str]) -> Grids:
    """Return the grids of the MatMuls' inputs, and the extremes of the static values."""
    grids = Grids()
    for (scheme, name), extent in extents.items():
        if scheme is Scheme.PRODUCT:
            source = net.source(name)
            grids.row_zeros[name] = 0 if source and source.op == "Relu" else extent.row_zero()
            if extent.rows and name in bounded:
                grids.calibrated[name] = Grid.spanning(SETTINGS.headroom * extent.low, SETTINGS.headroom * extent.high)
        elif extent.rows:
            grids.extremes[name] = extent.low, extent.high
    return grids
