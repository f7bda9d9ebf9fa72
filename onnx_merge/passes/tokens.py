"""Token merging (Bolya et al., 2023) as a move. `graph/tokens/` finds the blocks and rewrites them."""

from collections.abc import Collection

import numpy as np

from ..arrays import Array
from ..costs.counts import overhead
from ..costs.pricing import Offer
from ..graph.layers.layer import Layer
from ..graph.ops.macs import node_macs
from ..graph.tokens.encoder import Encoder, find_encoder
from ..graph.units.groups import Structure
from ..graph.units.student import Action, Student
from ..progress import track
from ..recovery.teacher import TeacherStats
from ..settings import Effort
from .move import Move
from .scaling import Change

NODES = 30  # that one step of merging adds


class Tokens(Move):
    name, late = "tokens", True

    def __init__(self, structure: Structure, protected: Collection[Layer]) -> None:
        """Its sizes are the encoder's levels, from the strongest down to 0."""
        self.offers, self._structure, found = [], structure, find_encoder(structure)
        if isinstance(found, Encoder) and any(layer.key in found.shares(found.levels[-1]) for layer in protected):
            found = "--keep or --layer names a layer that reads them"
        if not isinstance(found, Encoder):
            self.notes = self.refusals = [f"tokens are not merged, since {found}"] if found else []
            return
        self._encoder, levels = found, np.array(found.levels[::-1])
        left = [found.shares(level) for level in levels.tolist()]
        shares = {key: np.array([[each.get(key, 1.0), 0, 0] for each in left]) for key in left[0]}
        added = np.array([found.added(level) for level in levels.tolist()])
        steps = np.array([(np.diff(found.counts(level)) < 0).sum() for level in levels.tolist()])
        spent = Effort.cost(added, 0, NODES * steps)
        saved = sum(node_macs(structure.seen, structure.net.nodes[key]) * (1 - x[:, 0]) for key, x in shares.items())
        if not (quicker := (saved > spent) | (levels == 0))[:-1].any():
            self.notes = self.refusals = [
                "tokens are not merged, since matching them would take more time than it saves"
            ]
            return
        shares = {name: x[quicker] for key, x in shares.items() for name in (key, overhead(key))}
        costs = {"macs": added[quicker], "time": spent[quicker]}
        self.offers = [Offer(levels[quicker], {"macs": shares, "time": shares}, costs)]
        self.notes = [f"its {found.counts(0)[0]} tokens can be merged"]

    def predict(self, stats: TeacherStats) -> list[Change]:
        """No refit follows, so the loss is measured: at four levels, with a power law between them."""
        for offer in self.offers:
            levels = np.unique(np.ceil(offer.sizes[0] * np.array([0.15, 0.4, 0.7, 1]))).astype(int).tolist()
            losses = [stats.loss(self._encoder.apply(stats.net, level)[0]) for level in track("Merging tokens", levels)]
            curve = np.log(np.maximum.accumulate(np.nan_to_num(losses, nan=1e9, posinf=1e9)) + 1e-30)
            steps = np.log(offer.sizes[:-1])
            offer.loss = np.append(
                np.exp(np.interp(steps, np.log(levels), curve) + np.minimum(steps - np.log(levels[0]), 0)), 0
            )
        return []

    def apply(self, student: Student, sizes: Array) -> None:
        for level in filter(None, sizes.tolist()):
            student.net, changed = self._encoder.apply(student.net, level)
            student.changed |= changed
            counts = ", ".join(map(str, self._encoder.counts(level)))
            student.actions.append(Action(self.name, "between blocks", f"{counts} tokens"))
