"""Token merging (Bolya et al., 2023) as a move. `graph/tokens/` finds the blocks and rewrites them."""

from collections.abc import Collection

import numpy as np

from ..arrays import Array
from ..costs.latency import Latency
from ..costs.offers import Added, Offer
from ..costs.operations import Elementwise, MatrixProduct
from ..graph.layers.layer import Layer
from ..graph.tokens.encoder import Encoder, find_encoder
from ..graph.units.groups import Structure
from ..graph.units.student import Action, Student
from ..progress import track
from ..recovery.teacher import TeacherStats
from .move import Move
from .scaling import Change, measured_losses

# What one step of merging adds to the graph, beside its products.
SMALL_NODES = 75  # that work on indices and on the counts of tokens
COPIES = 5  # of all the tokens, by Gather and Concat nodes
MEASURED_SAVINGS = np.array([0.15, 0.4, 0.7, 1])  # as shares of the strongest level's


class Tokens(Move):
    """Has one offer if the model is an encoder: its levels of merging, from the strongest down to 0."""

    name = "tokens"
    needs_refit = False

    def __init__(
        self,
        structure: Structure,
        alive: Array,
        protected: Collection[Layer],
        latency: Latency,
        any_speed: bool = False,
    ) -> None:
        """`alive` marks the units that are not dead. Unless `any_speed`, only levels that save time are offered."""
        self.offers = []
        self._structure = structure
        encoder = find_encoder(structure)
        if not isinstance(encoder, Encoder):
            if encoder:
                self._refuse(encoder)
            return
        self._encoder = encoder
        shrinking = encoder.shares(encoder.all_levels[-1])
        if any(layer.key in shrinking for layer in protected):
            self._refuse("--keep or --layer names a layer that reads them")
            return
        levels = np.array((encoder.all_levels if any_speed else encoder.levels)[::-1])
        if not any_speed:
            levels = levels[np.append(latency.saves_time(self._offer(levels), alive), True)]
        self.offers = [self._offer(levels)]
        if len(levels) > 1:
            self.notes = [f"its {encoder.counts(0)[0]} tokens can be merged"]
        else:
            self._refuse("matching them would take more time than it saves")

    def _refuse(self, reason: str) -> None:
        self.refusals = [f"tokens are not merged, since {reason}"]
        self.notes = self.refusals

    def _offer(self, levels: Array) -> Offer:
        """Each level leaves a share of each block's work, and adds the nodes that match and merge the tokens."""
        encoder = self._encoder
        left = [encoder.shares(level) for level in levels.tolist()]
        counts = np.array([encoder.counts(level) for level in levels.tolist()])  # [levels, blocks + 1]
        merges = np.diff(counts) < 0
        steps = merges.sum(1)
        tokens = np.maximum((counts[:, :-1] * merges).sum(1), 1) / np.maximum(steps, 1)  # at an average step
        shrinking = encoder.shares(encoder.all_levels[-1])
        width = min((layer.inputs for layer in self._structure.layers.values() if layer.key in shrinking), default=1)
        macs = np.array([encoder.added(level) for level in levels.tolist()]) / np.maximum(steps, 1)
        added = [
            Added(MatrixProduct(outputs=width, inputs=macs / (width * tokens), positions=tokens, matrices=1), steps),
            Added(Elementwise(op="Gather", outputs=width, positions=tokens), COPIES * steps),
            Added(Elementwise(op="Gather", outputs=1, positions=tokens), SMALL_NODES * steps),
        ]
        work_left = {key: np.array([shares.get(key, 1.0) for shares in left]) for key in left[0]}
        return Offer(levels, work_left=work_left, added=added)

    def predict(self, stats: TeacherStats) -> list[Change]:
        """No refit follows, so the loss is measured: at four levels, with a power law between them."""
        for offer in self.offers:
            if not offer.is_open:
                continue
            mildest_first = offer.sizes[-2::-1]
            savings = np.array([max(self._encoder.saving(level), 1) for level in mildest_first.tolist()])
            places = np.unique(np.searchsorted(savings, savings[-1] * MEASURED_SAVINGS))
            levels = mildest_first[places].tolist()
            nets = (self._encoder.apply(stats.net, level)[0] for level in track("Merging tokens", levels))
            rising = measured_losses(stats, nets)
            log_savings = np.log(savings)
            log_losses = np.interp(log_savings, log_savings[places], np.log(rising + 1e-30))
            below_first = np.minimum(log_savings - log_savings[places[0]], 0)  # there the loss follows the saving
            offer.loss = np.append(np.exp(log_losses + below_first)[::-1], 0)
        return []

    def reshape(self, student: Student, sizes: Array) -> None:
        for level in sizes.tolist():
            if level:
                student.net, changed = self._encoder.apply(student.net, level)
                student.changed |= changed
                counts = ", ".join(map(str, self._encoder.counts(level)))
                student.actions.append(Action(self.name, "between blocks", f"{counts} tokens"))
