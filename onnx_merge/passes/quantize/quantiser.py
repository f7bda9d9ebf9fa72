"""The steps of int8, in order: prepare, equalise, calibrate, round the weights, measure, choose and write."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from ...costs.cpus import CPUS, typical_time
from ...costs.describe import describe_net
from ...graph.core.export import commit_edits
from ...graph.core.net import Net
from ...graph.units.student import Action
from ...progress import announce
from ...recovery.loss import Fitting
from ...recovery.teacher import TeacherStats
from ...runtime.runner import Runner
from ...runtime.samples import Batch
from ...settings import SETTINGS
from ...subgraphs import ModelView
from .bounds import normalised_values
from .calibrate import calibrate
from .choose import Choice, Chooser
from .eligibility import has_finite_constants, kept_nodes
from .equalise import equalise
from .prepare import PreparedNet, prepare
from .rewrite import rewrite
from .round_weights import round_weights
from .rounding import STORED_LEVELS, Grid
from .sensitivity import Losses, measure
from .sites import Scheme, Site, find_sites
from .summary import Reason, describe_choice, layer_names
from .weights import saved_bytes


class Quantiser:
    """Knows what int8 would cost and save in each layer of one net, and writes any choice of them.

    Attributes:
        chooser: Makes the choices.
        default_price: The loss that a nanosecond is worth, unless the planner has paid more.
    """

    def __init__(
        self, stats: TeacherStats, net: Net, keep: Sequence[str], view: ModelView, is_sketch: bool = False
    ) -> None:
        """Fit `net`, a float and finished copy of the view's working net, to 8 bits.

        A node stays float if a pattern in `keep` matches it or the group that it writes. A sketch is only to be timed,
        so it takes its ranges from one sample, and fits and measures nothing.
        """
        self._float = view.for_quantising(net)
        self._judged = set(stats.fitting.loss.value_names)
        self._is_real = stats.fitting.real > 0

        net = commit_edits(self._float)
        kept = kept_nodes(stats.structure, net, keep)
        spared = {layer.key for layer in view.spared_layers}
        self._names = layer_names(net)
        self._kept = {node.key: Reason.SPARED if node.key in spared else Reason.KEPT for node in kept}
        self._prepared = prepare(net, stats.fitting.runner, self._judged, kept)

        fitting = _without_lost_terms(stats.fitting, self._prepared.net)
        equalising, calibrating, measuring = _batches(fitting)
        if is_sketch:
            calibrating = fitting.runner.batches(fitting.samples[:1])
        elif "equalise" not in view.spared_moves:
            self._equalise(fitting.runner, equalising)

        net = self._prepared.net
        seen = self._prepared.seen
        sites, self._reasons = self._fastest_sites()
        rng = fitting.rng("moments")
        self._grids, moments = calibrate(fitting.runner.engine, net, sites, self._bounded(), calibrating, rng)
        # A value that was zero on every sample has no grid, so the static sites around it stay float.
        with_grid = self._grids.extremes.keys()
        sites = [site for site in sites if site.scheme is not Scheme.STATIC or with_grid >= set(site.rounds)]
        self._weights = round_weights(net, sites, self._grids, {} if is_sketch else moments)

        losses = Losses()
        if is_sketch:
            self._grids.static = {name: Grid.spanning(*extremes) for name, extremes in self._grids.extremes.items()}
        elif sites:
            losses = measure(fitting, self._prepared, sites, self._grids, self._weights, measuring)
            # A table that no judged value depends on may hold exact values, such as the ids of the answers.
            sites = [site for site in sites if site.scheme is not Scheme.TABLE or site.weights in losses.weights]

        time = max(float(typical_time(each.operation for each in describe_net(net, seen))), 1.0)
        byte_worth = SETTINGS.byte_weight * time / max(sum(net.lazy(form.name).nbytes for form in self._weights), 1)
        self.chooser = Chooser(net, seen, sites, self._grids.calibrated, losses, byte_worth=byte_worth)
        self.default_price = SETTINGS.int8_price / time

    def write(self, choice: Choice) -> tuple[Net, list[Action]]:
        """Return the net for a choice of the `chooser`, and the lines for the report.

        It is the float net itself if no layer is int8.
        """
        announce("Quantising")
        actions = describe_choice(self._prepared.net, choice, self._names, self._reasons)
        if not choice.sites:
            return self._float, actions
        prepared = self._prepared
        return rewrite(prepared.net, prepared.seen, choice, self._grids, self._weights, self._judged), actions

    def _equalise(self, runner: Runner, batches: Sequence[Batch]) -> None:
        sites, reasons = self._fastest_sites()
        if not any(site.rounds for site in sites):
            return
        untouched = {key for key, reason in reasons.items() if reason not in (Reason.SPEED, Reason.SMALL)}
        fixed = {*self._judged, *self._prepared.net.outputs}
        equalised = equalise(runner.engine, self._prepared, sites, batches, fixed, untouched, self._is_real)
        self._prepared = PreparedNet.of(equalised, runner)

    def _bounded(self) -> set[str]:
        """Return the values that may take a calibrated grid as the input of a MatMul.

        Synthetic inputs say too little of the range of real ones. One row is scaled at little cost.
        """
        seen = self._prepared.seen
        bounded = normalised_values(self._prepared.net, seen) if self._is_real else set()
        return {name for name in bounded if prod(seen.shape.get(name, ())[:-1]) > 1}

    def _fastest_sites(self) -> tuple[list[Site], dict[int, Reason]]:
        """Return the sites that make the net fastest, and why each other layer computes in float, by its key.

        Those that int8 would slow down may still have their weights stored in 8 bits.
        """
        net = self._prepared.net
        seen = self._prepared.seen
        reasons = dict(self._kept)
        allowed = []
        for site in find_sites(net, seen, self._judged):
            if any(node.key in self._kept for node in site.nodes):
                reasons.setdefault(site.node.key, Reason.KEPT)
            elif has_finite_constants(net, site.node):
                allowed.append(site)
            else:
                reasons[site.node.key] = Reason.ACCURACY

        bounded = self._bounded()
        fastest = Chooser(net, seen, [site for site in allowed if site.rounds], bounded, Losses()).best().sites
        # That is the fastest on average. A CPU on which it would be slower than float takes its own pick from it.
        in_float = [described.operation for described in describe_net(net, seen)]
        for cpu in CPUS.values():
            on_cpu = Chooser(net, seen, fastest, bounded, Losses(), cpu.time)
            if -on_cpu.total_saving > cpu.unnoticed_slowdown(in_float):
                fastest = on_cpu.best().sites

        fastest = [site for site in fastest if site.rounds]
        multiplied = {site.weights for site in fastest}
        stored = []
        for site in allowed:
            if not site.weights or site in fastest:
                continue
            if site.rounds:
                reasons[site.node.key] = Reason.SPEED
            if site.weights in multiplied:
                stored.append(site.stored())
            elif any(saved_bytes(net, form) for form in site.weights):
                stored.append(site.stored(STORED_LEVELS) if site.rounds else site)
            else:
                reasons.setdefault(site.node.key, Reason.SMALL)
        return fastest + stored, reasons


def _without_lost_terms(fitting: Fitting, net: Net) -> Fitting:
    """An inner value that stood in for a missing gradient may have gone with its block."""
    terms = {name: term for name, term in fitting.loss.terms.items() if name in net.producer}
    return replace(fitting, loss=replace(fitting.loss, terms=terms))


def _batches(fitting: Fitting) -> list[list[Batch]]:
    """Return the batches to equalise on, to calibrate on and to measure on. They differ if the samples are enough."""
    runner = fitting.runner
    samples = fitting.samples
    count = fitting.effort.calibration(runner.cost)
    counts = [min(each, len(samples)) for each in (count, count, count // 2)]  # a backward pass takes longer
    starts = np.cumsum([0, *counts[:-1]])
    parts = [samples[np.arange(start, start + count) % len(samples)] for start, count in zip(starts, counts)]
    return [runner.batches(part, max(1, runner.backward_size // 2), trim=True) for part in parts]
