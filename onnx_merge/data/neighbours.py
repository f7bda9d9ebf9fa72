"""Makes new samples near given ones, from the real samples alone."""

import numpy as np

from ..arrays import Feed, Store
from ..runtime.samples import Samples
from ..settings import SETTINGS
from .synthetic.shapes import image_axis
from .variations import is_flag, stored, vary


def neighbours(anchors: Samples, others: Samples, rng: np.random.Generator) -> Samples:
    """One variation of each of the `anchors`, in their order. Each of their shapes must occur among the `others`."""
    pools = {_shapes(pool): pool for pool in others.alike()}
    positions: dict[object, list[int]] = {}
    for at in range(len(anchors)):
        positions.setdefault(_shapes(anchors[[at]]), []).append(at)
    made, store = Samples([]), Store()
    for shapes, own in positions.items():
        pool = pools[shapes]
        size = sum(x.nbytes for x in pool[:1].stacked().values())
        step = max(1, SETTINGS.memory // 64 // max(size, 1))
        for start in range(0, len(own), step):
            made += Samples.of([stored(_varied(anchors[own[start : start + step]], pool, rng), store)])
    return made[np.argsort(np.concatenate(list(positions.values())))]


def _shapes(samples: Samples) -> object:
    return tuple(samples.items[0][0].shapes.items())


def _varied(anchors: Samples, pool: Samples, rng: np.random.Generator) -> Feed:
    """Blends only ever lead towards other samples, so numbers also move by the difference of two of those."""
    count = len(anchors)
    partner, first, second = (pool[rng.integers(len(pool), size=count)].stacked() for _ in range(3))
    feed = vary(anchors.stacked(), partner, rng)
    reach = rng.uniform(0, SETTINGS.jitter, count).astype(np.float32)
    for name, x in feed.items():
        if x.dtype.kind == "f" and not is_flag(name, x) and image_axis(x.shape[1:]) is None:
            step = first[name].astype(np.float32) - second[name]
            feed[name] = (x + reach.reshape(-1, *[1] * (x.ndim - 1)) * step).astype(x.dtype)
    return feed
