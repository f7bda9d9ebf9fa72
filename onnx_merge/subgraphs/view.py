"""The view through which a run sees its model. The classes here are the identity, which serves a plain model."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np

from ..arrays import Array, Feed
from ..data.calibration import Calibration
from ..errors import ModelError, TargetError
from ..graph.core.inputs import Input
from ..graph.core.net import Net
from ..graph.layers.layer import Layer
from ..graph.units.groups import Group, Structure
from ..graph.units.student import Student
from ..runtime.engine import Engine
from ..runtime.probe import safe_feeds
from ..runtime.resizing import unlike_sizes
from ..runtime.runner import Runner
from ..runtime.samples import Samples


class SampleMapping:
    """Turns the model's samples into the working net's, and back. One mapping serves one `Calibration`."""

    def adapt(self, data: Calibration) -> None:
        """Replace the user's samples in `data`, which have just been split, by those that the working net takes."""

    def model_samples(self, data: Calibration) -> Calibration:
        """Return the model's samples for the adapted `data`, with those that were made up for it since."""
        return data

    def borrowed(self, data: Calibration) -> list[Samples]:
        """For each part of the model that no held-out sample reaches, return those samples changed to reach it."""
        return []


class ModelView:
    """Shows a model as one net without branches or loops, and turns an edited copy of that net back into a model.

    The *working net* is what the moves edit and what training runs. The *model* is what is judged, timed and written.
    In this class the two are the same. `make_view` returns another view where subgraphs hide layers.

    Attributes:
        model: The structure of the model's top-level graph.
        model_inputs: The inputs of the model.
        model_example: The feed of the model that is timed, and whose size counts as the data's.
        structure: The structure of the working net.
        inputs: The inputs of the working net.
        drawn_inputs: Those of them that synthetic samples vary. The others repeat their values in `feeds[0]`.
        feeds: The feed that the working net was observed on, and then any of another size that it accepted.
        real: The user's samples, which are feeds of the model.
        remarks: Why the view leaves subgraphs whole, if it has to.
        spared_layers: The layers that get lossless edits only.
        spared_groups: The groups of those layers, each with the reason.
        spared_moves: The names of the moves that cannot be made.
        judged_outputs: The outputs at which the model is judged. None means that it can be judged at any value of
            the working net, such as the logits ahead of a Softmax.
        sometimes_empty: The outputs of the working net that must be judged there, as the model leaves them empty on
            some samples.
        one_run_is_typical: Whether every run of the model runs the same nodes, so that a profile of one shows all.
    """

    def __init__(
        self,
        model: Structure,
        engine: Engine,
        inputs: list[Input],
        feeds: list[Feed],
        real: Samples | None,
        remarks: Sequence[str] = (),
    ) -> None:
        self.engine = engine
        self.model = model
        self.model_inputs = inputs
        self.model_example = feeds[0]
        self.structure = model
        self.inputs = inputs
        self.drawn_inputs = inputs
        self.feeds = feeds
        self.real = real
        self.remarks = remarks
        self.spared_layers: Sequence[Layer] = ()
        self.spared_groups: Mapping[Group, str] = {}
        self.spared_moves: Set[str] = frozenset()
        self.judged_outputs: list[str] | None = None
        self.sometimes_empty: Set[str] = frozenset()
        self.one_run_is_typical = True

    # From the working net to the model

    def fold(self, net: Net) -> Net:
        """Return the model for an edited copy of the working net."""
        return net

    def fold_student(self, student: Student) -> Student:
        """Return a finished student with its nets folded, having checked that the model can hold all its edits."""
        return student

    def for_quantising(self, net: Net) -> Net:
        """Return an edited working net in a form that keeps all that `fold` needs, when unused nodes are dropped."""
        return net

    def working_name(self, name: str) -> str:
        """Return the working net's name for a value of the model's top-level graph, or "" if it has none."""
        return name

    def runs(self, node_keys: Sequence[int]) -> Array:
        """Return `[nodes]`: for some nodes of the working net, how many runs each stands for in an average sample."""
        return np.ones(len(node_keys))

    # Samples

    def sample_mapping(self) -> SampleMapping:
        """Return a new mapping between the model's samples and the working net's."""
        return SampleMapping()

    def model_runner(self, runner: Runner) -> Runner:
        """Adapt a runner of the model's top-level graph, so that each sample reaches the layers that it would alone."""
        return runner

    @cached_property
    def check_feeds(self) -> list[Feed]:
        """The feeds of the model for the final check: `model_example` first, and then others of unlike sizes."""
        return [*self.feeds, *self._at_unlike_sizes(self.model_example)]

    def _at_unlike_sizes(self, feed: Feed) -> list[Feed]:
        return safe_feeds(self.engine, self.model.net, unlike_sizes(self.model_inputs, feed))

    # Failures that `make_view` cannot foresee

    def run_with_fallback[T](self, job: Callable[[ModelView], T]) -> T:
        """Return `job(view)` for this view or, should a step under `may_fall_back` fail, for the plain one.

        The plain view has nothing to fall back to. Its remarks join the message of a failure, which they may explain.
        """
        try:
            return job(self)
        except (ModelError, TargetError) as error:
            message = str(error)
            further = [remark for remark in self.remarks if message not in remark]
            error.args = ("; ".join([message, *further]),)
            raise

    def may_fall_back(self) -> AbstractContextManager[None]:
        """Mark a step that this view may fail at, where the plain one would not. See `run_with_fallback`."""
        return nullcontext()
