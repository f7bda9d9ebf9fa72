"""Picture rules: what an op does to the height and width of a picture, if it can take one of any size.

`graph/pictures/` uses them to find the part of a net that can run on a smaller picture.
"""

from dataclasses import dataclass
from fractions import Fraction

from ..core.net import Node
from ..layers.kernels import window_of
from ..shapes.observed import Observed
from .sizing import TO_THE_END, resize_crops, resize_keeps_aspect_ratio

type Pair = tuple[int, int]  # something of a picture's height and of its width

CHANNELS_FIRST = (2, 3)  # the axes of the height and the width, as a Conv has them
FINEST_SCALE = 64  # a Resize is followed if its scales are whole multiples of one part in so many


@dataclass(frozen=True)
class Stretch:
    """What an op does to the length `n` of one axis: it becomes `(n · times + plus) // over`."""

    times: int = 1
    plus: int = 0
    over: int = 1
    least: int = 1  # the shortest input that the op takes

    def __call__(self, length: int) -> int:
        """Return the length of the output, or 0 if the input is too short."""
        if length < self.least:
            return 0
        return max((length * self.times + self.plus) // self.over, 0)


@dataclass(frozen=True)
class Passage:
    """How a picture passes through one node."""

    # Where the outputs have their height and width. None if their shape does not depend on the picture's size.
    axes: Pair | None
    stretches: tuple[Stretch, Stretch] = (Stretch(), Stretch())


ENDS = Passage(None)


def any_layout(seen: Observed, node: Node, axes: Pair) -> Passage:
    """The op works on each element alone."""
    return Passage(axes)


def channels_first(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """The op works on `[batch, channels, height, width]`, and keeps that shape."""
    return Passage(axes) if axes == CHANNELS_FIRST else None


def along_axis(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """Concat and Split may work along any axis but the picture's."""
    axis = node.attrs.get("axis", 0) % seen.rank(node.inputs[0])
    return None if axis in axes else Passage(axes)


def on_last_axes(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """A MatMul or a LayerNormalization works on each pixel alone if the channels come after the picture's axes."""
    rank = seen.rank(node.inputs[0])
    if node.op == "MatMul" and seen.rank(node.inputs[1]) != 2:
        return None
    return Passage(axes) if node.attrs.get("axis", -1) % rank > max(axes) else None


def transposed(seen: Observed, node: Node, axes: Pair) -> Passage:
    """A Transpose moves the picture's axes."""
    order = list(node.attrs.get("perm", reversed(range(seen.rank(node.inputs[0])))))
    height, width = axes
    return Passage((order.index(height), order.index(width)))


def reduced(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """A mean, maximum or minimum pools the whole picture, or else must leave it and the number of axes alone."""
    rank = seen.rank(node.inputs[0])
    reduced_axes = {axis % rank for axis in seen.integers(node, "axes", 1) or ()}
    if reduced_axes.issuperset(axes):
        return ENDS
    if reduced_axes and reduced_axes.isdisjoint(axes) and node.attrs.get("keepdims", 1):
        return Passage(axes)
    return None


def globally_pooled(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """A global pool gives one value for each channel."""
    return ENDS if axes == CHANNELS_FIRST else None


def windowed(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """Follow the arithmetic of a Conv, a ConvTranspose or a pool, as the ONNX specification gives it."""
    if axes != CHANNELS_FIRST or "output_shape" in node.attrs or any(node.outputs[1:]):
        return None
    if is_whole_pool(seen, node):
        return ENDS
    size = tuple(node.attrs["kernel_shape"]) if node.op.endswith("Pool") else seen.shape[node.inputs[1]][2:]
    window = window_of(node, size)
    stretches = []
    for axis, (stride, reach) in enumerate(zip(window.strides, window.reach)):
        before, after = window.pads[axis::2]
        if window.auto_pad.startswith("SAME"):
            stretch = Stretch(times=stride) if window.transposed else Stretch(plus=stride - 1, over=stride)
        elif window.transposed:
            stretch = Stretch(times=stride, plus=reach - stride + window.output_padding[axis] - before - after)
        elif node.attrs.get("ceil_mode"):  # a last, partial window counts unless it would start in the padding
            plus = min(before + after - reach + stride, before) + stride - 1
            stretch = Stretch(plus=plus, over=stride, least=max(reach - before - after, 1))
        else:
            stretch = Stretch(plus=before + after - reach + stride, over=stride)
        stretches.append(stretch)
    return Passage(axes, (stretches[0], stretches[1]))


def is_whole_pool(seen: Observed, node: Node) -> bool:
    """Whether a pool's one window covers a picture of fixed size. Older exporters write a global pool in that way."""
    if node.op not in ("AveragePool", "MaxPool"):
        return False
    window = window_of(node, tuple(node.attrs["kernel_shape"]))
    return window.even and window.size == seen.sizes[node.inputs[0]][2:]


def padded(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """A Pad adds constant amounts. Unless it adds a constant value, the picture must be larger than those."""
    pads = seen.integers(node, "pads", 1)
    if not pads or node.input(3):
        return None
    stretches = []
    for axis in axes:
        before, after = pads[axis :: len(pads) // 2]
        least = 1 if node.attrs.get("mode", "constant") == "constant" else max(before, after, 0) + 1
        stretches.append(Stretch(plus=before + after, least=least))
    return Passage(axes, (stretches[0], stretches[1]))


def sliced(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """A Slice may trim the picture's edges or take every n-th pixel. It may not cut out a part of fixed size."""
    source = node.inputs[0]
    starts = seen.integers(node, "starts", 1)
    if starts is None:
        return None
    ends = seen.integers(node, "ends", 2)
    sliced_axes = seen.integers(node, "axes", 3, range(len(starts)))
    steps = seen.integers(node, "steps", 4, [1] * len(starts))
    if ends is None or sliced_axes is None or steps is None:
        return None
    stretches = dict.fromkeys(axes, Stretch())
    for axis, start, end, step in zip(sliced_axes, starts, ends, steps):
        if axis % seen.rank(source) not in axes:
            continue
        if start < 0 or step < 0 or 0 <= end < TO_THE_END:
            return None
        stretches[axis % seen.rank(source)] = Stretch(plus=min(end, 0) - start + step - 1, over=step)
    return Passage(axes, (stretches[axes[0]], stretches[axes[1]]))


def unfolded(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """DepthToSpace enlarges the picture by its block size."""
    stretch = Stretch(times=node.attrs["blocksize"])
    return Passage(axes, (stretch, stretch)) if axes == CHANNELS_FIRST else None


def resized(seen: Observed, node: Node, axes: Pair) -> Passage | None:
    """A Resize multiplies the sides by its scales. One that is given sizes gives those, whatever it reads.

    Where those sizes are fixed multiples of the input's, they stand for scales, and are rewritten as such.
    """
    if resize_crops(node) or resize_keeps_aspect_ratio(node) or "axes" in node.attrs:
        return None
    if node.input(3):
        multiples = whole_multiples(seen, node)
        if multiples is None:
            return ENDS
        scales = [Fraction(multiple) for multiple in multiples]
    else:
        scales = [Fraction(scale) for scale in seen.values(node.input(2)) or ()]
    if not scales or any(FINEST_SCALE % scales[axis].denominator for axis in axes):
        return None
    down, across = (Stretch(times=scales[axis].numerator, over=scales[axis].denominator) for axis in axes)
    return Passage(axes, (down, across))


def whole_multiples(seen: Observed, node: Node) -> list[int] | None:
    """Return how many times longer a node makes each axis, or None unless these are fixed, whole numbers."""
    multiples = []
    for old, new in zip(seen.sizes[node.inputs[0]], seen.sizes[node.outputs[0]]):
        if old == new:
            multiples.append(1)
        elif isinstance(old, int) and isinstance(new, int) and old and new % old == 0:
            multiples.append(new // old)
        else:
            return None
    return multiples
