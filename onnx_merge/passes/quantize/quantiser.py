"""Measures a finished net once, and then gives its int8 form for any loss."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from math import prod

import numpy as np

from ...arrays import is_float
from ...costs.cpus import CPUS
from ...costs.describe import describe_net
from ...errors import ModelError
from ...graph.core.net import Net, Node
from ...graph.ops import is_quantised
from ...graph.units.groups import Structure
from ...graph.units.student import Action
from ...io.load import MAX_FILE_BYTES
from ...progress import announce
from ...recovery.teacher import TeacherStats
from .bounds import normalised_values
from .choose import Chooser
from .prepare import LEAST_OPSET, has_weight, prepare
from .rewrite import rewrite
from .sensitivity import Grids, Losses, measure
from .sites import Scheme, Site, find_sites

MOVE = "int8"
_KINDS = {
    Scheme.STATIC: "Conv",
    Scheme.PRODUCT: "MatMul",
    Scheme.TABLE: "embedding table",
    Scheme.STORED: "stored weight",
}


def check(structure: Structure) -> None:
    """Raise a ModelError, with the remedy, where int8 cannot apply to a model."""
    net = structure.net
    floats = {dtype.name for dtype in structure.seen.dtype.values() if is_float(dtype)}
    others = " and ".join(sorted(floats - {"float32"}))
    if any(map(is_quantised, net.nodes.values())):
        raise ModelError("the model is already quantised; pass its float original, or leave --quantize out")
    if not any(has_weight(net, node) for node in net.nodes.values()):
        remedy = (
            f"; this model computes in {others}, so export it in float32" if others else ", and this model has none"
        )
        raise ModelError(f"--quantize needs a Conv, Gemm or MatMul with a constant float32 weight{remedy}")
    if others and net.opset < LEAST_OPSET:
        raise ModelError(f"--quantize needs opset {LEAST_OPSET} or later in a model with {others}; export it again")
    if sum(weight.nbytes for weight in net.stored.values()) > MAX_FILE_BYTES:
        raise ModelError("--quantize takes models of up to 2 GiB; compress without it, and quantise the result")


class Quantiser:
    """Knows what int8 would cost and save in each layer of one net, and writes the best choice for a given loss."""

    def __init__(self, stats: TeacherStats, net: Net, keep: Sequence[str]) -> None:
        """Calibrate and measure `net`, which is float and finished.

        A layer stays float if a pattern in `keep` matches it or the group that it writes.
        """
        fitting = stats.fitting
        self._float = net
        self._judged = {*fitting.loss.terms, *(part.name for part in fitting.loss.task.parts)}
        prepared = prepare(net, fitting.runner, self._judged)
        self._net = prepared.net
        self._seen = prepared.seen
        sites = find_sites(self._net, self._seen, self._judged)
        self._layers = {site.node: prepared.names[site.node.key] for site in sites if site.weight}
        self._reasons: dict[Node, str] = {}  # why a layer computes in float at any loss
        sites = self._allowed(sites, stats.structure, keep)
        # Synthetic inputs say too little of the range of real ones. One row is scaled at little cost.
        bounded = normalised_values(self._net, self._seen) if fitting.real else set()
        bounded = {name for name in bounded if prod(self._seen.shape.get(name, ())[:-1]) > 1}
        sites = self._worthwhile(sites, bounded)

        # An inner value that stood in for a missing gradient may have gone with its block.
        terms = {name: term for name, term in fitting.loss.terms.items() if name in self._net.producer}
        fitting = replace(fitting, loss=replace(fitting.loss, terms=terms))
        self._grids = Grids()
        losses = Losses()
        if sites:
            self._grids, losses = measure(fitting, self._net, sites, bounded)
        # A value that was zero on every sample has no grid, so the static sites around it stay float.
        with_grid = self._grids.static.keys()
        sites = [site for site in sites if site.scheme is not Scheme.STATIC or with_grid >= set(site.rounds)]
        self._chooser = Chooser(self._net, self._seen, sites, self._grids.calibrated, losses)

    def predict(self, loss: float) -> float:
        """Return what `apply` would add to the loss. At infinity, that of quantising everything."""
        return self._chooser.within(loss).loss

    def apply(self, loss: float) -> tuple[Net, list[Action]]:
        """Return the fastest net that is predicted to add at most `loss`, and the lines for the report.

        That is the float net itself if no layer can be int8.
        """
        announce("Quantising")
        choice = self._chooser.within(loss)
        schemes = {site.node: site.scheme for site in choice.sites if site.weight}
        counts = Counter(schemes.values())
        kinds = ", ".join(f"{count} {_KINDS[scheme]}{'s' if count > 1 else ''}" for scheme, count in counts.items())
        actions = [Action(MOVE, f"{len(schemes)} of {len(self._layers)} layers", kinds or "all stay float")]
        if not schemes:
            return self._float, actions
        for node, name in self._layers.items():
            if node not in schemes:
                actions.append(Action(MOVE, name, f"kept in float {self._reasons.get(node, 'for accuracy')}"))
            elif schemes[node] is Scheme.STORED:
                actions.append(Action(MOVE, name, "kept in float for speed, with its weight stored in 8 bits"))
        return rewrite(self._net, self._seen, choice, self._grids, self._judged), actions

    def _allowed(self, sites: list[Site], structure: Structure, keep: Sequence[str]) -> list[Site]:
        """Leave out the layers that `keep` names, and those whose constants are not all finite."""
        named = {*keep}
        for group in structure.groups:
            if any(map(group.matches, keep)):
                named.update(layer.name for layer in group.rows)
        for node, name in self._layers.items():
            constants = [self._net.array(read) for read in node.reads if self._net.constant(read)]
            if name in named or any(fnmatchcase(name, pattern) for pattern in keep):
                self._reasons[node] = "by --keep"
            elif not all(np.isfinite(constant).all() for constant in constants):
                self._reasons[node] = "for accuracy"
        return [site for site in sites if site.node not in self._reasons]

    def _worthwhile(self, sites: list[Site], bounded: set[str]) -> list[Site]:
        """Return the sites that make the net fastest. Each other layer may still have its weight stored in 8 bits."""
        fastest = Chooser(self._net, self._seen, sites, bounded, Losses()).within(np.inf).sites
        # That is the fastest on average. A CPU on which it would be slower than float takes its own pick from it.
        in_float = [described.operation for described in describe_net(self._net, self._seen)]
        for cpu in CPUS.values():
            on_cpu = Chooser(self._net, self._seen, fastest, bounded, Losses(), cpu.time)
            if -on_cpu.total_saving > cpu.unnoticed_slowdown(in_float):
                fastest = on_cpu.within(np.inf).sites
        slower = [site for site in sites if site.weight and site not in fastest]
        self._reasons |= {site.node: "for speed" for site in slower}
        return fastest + [site.stored() for site in slower if site.scheme is not Scheme.TABLE]
