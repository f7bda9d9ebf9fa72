"""Starts a run: reads the data, runs the model once, and finds its groups."""

import numpy as np

from ..arrays import Feed
from ..data import images, shapes
from ..data.inputs import Input, describe
from ..data.read import read
from ..data.samples import Samples
from ..errors import DataError, ModelError
from ..graph import cost, growth
from ..graph.groups import Structure
from ..graph.net import Net
from ..graph.observed import Observed
from ..graph.taps import find_taps
from ..options import Options, Progress
from ..runtime.engine import Engine, RunError
from ..runtime.probe import batching_engine, observe
from .job import Job

DEFAULT_SAMPLES = 10_000
MILD_SHARE = 0.9  # of its width, which a target that sets none may leave a group


def set_up(net: Net, engine: Engine, options: Options, progress: Progress) -> tuple[Job, Samples | None]:
    """The job, and the user's samples if there are any."""
    inputs, rng = describe(net.inputs, options.input_shape, options.input_range), np.random.default_rng(options.seed)
    real = None
    if options.data is not None:
        progress("Reading the data", 0, 1)
        scaling = images.Scaling(options.image_mean, options.image_std)
        real = read(options.data, inputs, options.samples or DEFAULT_SAMPLES, rng, scaling)
        real.digest  # noqa: B018 (reads every sample once, so that a bad one is found before the work starts)
    progress("Analysing the graph", 0, 1)
    feed, seen, other = _observe(engine, net, inputs, real, rng)
    structure = Structure(net, seen)
    if options.shrinks or options.searches:
        _leave_shared(structure, options)
    taps = find_taps(structure)
    stacking = None
    if taps and all(spec.batched and feed[spec.name].shape[0] == 1 for spec in inputs):
        varied = {name: np.flip(x, -1).copy() if x.dtype.kind == "f" and x.ndim > 1 else x for name, x in feed.items()}
        stacking = batching_engine(engine, structure, taps, [feed, varied])
    feeds = [feed] if other is None else [feed, other]
    return Job(options, progress, stacking or engine, structure, inputs, taps, feeds, stacking is not None), real


def _leave_shared(structure: Structure, options: Options) -> None:
    """Freezes the groups whose copies of a shared weight would outweigh what they lose. `--params` counts copies."""
    if not (shared := growth.sharing(structure)):
        return
    size = cost.params(structure, 0)
    share = 0 if options.params else options.retention or max(options.layer.values(), default=MILD_SHARE)
    free = [group for group in structure.groups if not group.frozen]
    for group in (group for group in free if group in shared):
        cut = [other in shared[group] and other in free for other in structure.groups]
        if size(np.where(cut, np.maximum(1, share * size.full), size.full)) > size(size.full):
            group.frozen = growth.COPIED


def _observe(
    engine: Engine, net: Net, inputs: list[Input], real: Samples | None, rng: np.random.Generator
) -> tuple[Feed, Observed, Feed | None]:
    failures = []
    for feed in [real[:1].feed()] if real else shapes.candidate_feeds(inputs, rng):
        try:
            return feed, *observe(engine, net, inputs, feed)
        except RunError as error:
            failures.append((feed, error))
    feed, cause = failures[0]
    if real:
        sizes = ", ".join(f"'{name}' {list(x.shape)}" for name, x in feed.items())
        raise DataError(f"the model does not run on the data ({sizes}): {cause}") from cause
    unknown = [spec for spec in inputs if None in spec.dims[1:]]
    hint = " ".join(f"--input-shape {spec.name}:{','.join(map(str, feed[spec.name].shape))}" for spec in unknown)
    remedy = f"pass --data, or the real sizes in the form {hint}" if unknown else "if it needs real inputs, pass --data"
    raise ModelError(f"the model does not run on synthetic inputs; {remedy}. {cause}") from cause
