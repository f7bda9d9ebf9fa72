"""Makes new samples near given ones, from the real samples alone."""

import numpy as np

from ..arrays import Feed, Store
from ..runtime.samples import Block, Samples
from ..settings import SETTINGS
from .synthetic.shapes import image_axis
from .variations import is_flag, per_sample, stored, vary

CHUNKS_IN_MEMORY = 64  # a chunk takes this fraction of the memory cap, since varying it makes many copies


def neighbours(anchors: Samples, others: Samples, rng: np.random.Generator) -> Samples:
    """Return one variation of each of the `anchors`, in their order.

    The `others` supply what is blended in, so each shape of the anchors must occur among them.
    """
    pools = {}
    for pool in others.grouped_by_shape():
        block, _ = pool.items[0]
        pools[_shape_key(block)] = pool
    positions_by_shape: dict[object, list[int]] = {}
    for position, (block, _) in enumerate(anchors.items):
        positions_by_shape.setdefault(_shape_key(block), []).append(position)

    store = Store()
    blocks = []
    for shapes, positions in positions_by_shape.items():
        pool = pools[shapes]
        sample_bytes = sum(x.nbytes for x in pool[:1].stacked().values())
        chunk_size = max(1, SETTINGS.memory // CHUNKS_IN_MEMORY // max(sample_bytes, 1))
        for start in range(0, len(positions), chunk_size):
            chunk = anchors[positions[start : start + chunk_size]]
            blocks.append(stored(_varied(chunk, pool, rng), store))
    order = np.argsort(np.concatenate(list(positions_by_shape.values())))
    return Samples.of(blocks)[order]


def _shape_key(block: Block) -> object:
    return tuple(block.shapes.items())


def _varied(anchors: Samples, pool: Samples, rng: np.random.Generator) -> Feed:
    """Return variations `[samples, *shape]` of the `anchors`.

    A blend only ever leads towards another sample. So floats that are not images also move by a random part of the
    difference between two samples from the `pool`.
    """
    count = len(anchors)
    partners = pool[rng.integers(len(pool), size=count)].stacked()
    minuends = pool[rng.integers(len(pool), size=count)].stacked()
    subtrahends = pool[rng.integers(len(pool), size=count)].stacked()
    feed = vary(anchors.stacked(), partners, rng)
    step_sizes = rng.uniform(0, SETTINGS.jitter, count).astype(np.float32)
    for name, x in feed.items():
        if x.dtype.kind == "f" and not is_flag(name, x) and image_axis(x.shape[1:]) is None:
            difference = minuends[name].astype(np.float32) - subtrahends[name]
            feed[name] = (x + per_sample(step_sizes, x) * difference).astype(x.dtype)
    return feed
