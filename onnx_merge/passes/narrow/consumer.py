"""What Optimal Brain Surgeon needs to know of a weight that reads a group: its input's moments, and its effect.

The variables of the regression are usually the weight's live input columns, at each tap of the kernel. Where those are
too many, the moments are taken as channels ⊗ sites and the variables are the live channels. A site is a tap of the
kernel, or a position before a Flatten.
"""

from dataclasses import dataclass

import numpy as np

from ...arrays import Array
from ...graph.layers.layer import Layer
from ...graph.layers.sharing import Weight
from ...graph.units.groups import Structure
from ...methods import obs, solve, windows
from ...methods.regress import Design
from ...recovery.pooling import Pool
from ...recovery.teacher import TeacherStats
from ...settings import SETTINGS

WIDEST_VIEW = 1.5  # outputs for each variable; past this, it pays to replace the weights by a square matrix
SITE_ROWS = 500  # are enough for the correlation between sites, since every channel adds a sample of it
SITE_RIDGE = 0.02  # on that correlation, so that no pattern of sites counts for nothing


@dataclass
class ConsumerStats:
    """The statistics of one weight's input, and the weight itself as the loss sees it."""

    live: Array  # [in]: which input columns are live
    means: Array  # [sets of uses, taps · live]: of a flattened input row
    inverse: Array  # [variables, variables]: of their second moments
    weights: Array  # [variables, outputs], weighted by their effect on the loss
    sites: Array | None  # as `channel_sites` gives them; None if the variables are columns

    @classmethod
    def of(cls, stats: TeacherStats, pool: Pool, alive: Array) -> ConsumerStats:
        """Compute them from sampled rows of the live inputs, which are taken out of the `pool` and overwritten."""
        weight = pool.weight
        layer = weight.lead
        rows = pool.tables.pop()
        live_outputs, live = stats.structure.masks(layer, alive)
        sites = channel_sites(stats.structure, layer, live)
        intercept = layer.bias_slot(stats.net) is not None
        spatial = bool(layer.kernel.window.size)
        set_means = np.zeros((1, 1), np.float32) if weight.uniform else pool.centre(rows)

        table = weight.read(stats.net)[0][:, live] * live_outputs[:, None, None]
        table = windows.flat(stats.fisher_of(weight).weigh(table))

        if sites is None:
            design = Design(rows, pool.weights, intercept, spatial, SETTINGS.ridge)
            inverse = _inverse_moments(design, weight, np.tile(np.flatnonzero(live), layer.kernel.window.taps))
            return cls(live, design.mean + set_means, inverse, table.T, None)

        channels = len(sites)
        mean = rows.mean(0) if intercept else np.zeros(rows.shape[1], rows.dtype)
        by_site = (rows - mean)[:, sites.T]  # [rows, sites, channels]
        design = Design(by_site.reshape(-1, channels), None, intercept=False, spatial=spatial, floor=SETTINGS.ridge)
        inverse = _inverse_moments(design, weight, np.flatnonzero(live)[sites[:, 0]])
        weights = (table[:, sites] @ _site_root(by_site[:SITE_ROWS], inverse)).transpose(1, 0, 2)
        return cls(live, mean + set_means, inverse, weights.reshape(channels, -1), sites)

    def variables(self, columns: Array, taps: int) -> Array:
        """Return the variables of some units, unit by unit, given their input `columns` `[units, columns each]`."""
        positions = _positions_among(self.live)[columns]
        if self.sites is None:
            tap_starts = self.live.sum() * np.arange(taps)
            return (positions[:, :, None] + tap_starts).ravel()
        channel_at = np.empty(self.sites.size, int)
        channel_at[self.sites] = np.arange(len(self.sites))[:, None]
        if taps > 1:
            return channel_at[positions].ravel()
        return channel_at[positions[:, 0]]  # after a Flatten, all of a unit's columns are sites of one channel

    def view(self, variables: Array) -> obs.View:
        """Return the part of the statistics that ranks one group, given its `variables`."""
        weights = self.weights[variables]
        if weights.shape[1] > WIDEST_VIEW * len(weights):
            weights = solve.cholesky(weights @ weights.T)  # the same W Wᵀ in fewer columns
        return obs.View(weights, self.inverse[np.ix_(variables, variables)])

    def change(self, table: Array, removed: Array) -> tuple[Array, Array]:
        """Return what removing some variables and refitting the rest takes from the weight's `table` `[out, in, taps]`.

        The results are the change of the flat weights `[out, taps · in]`, and of the mean output `[sets of uses, out]`.
        """
        flat = windows.flat(table[:, self.live])
        # Each row gives the part of a removed variable that the kept ones do not explain.
        residuals = solve.solve(self.inverse[np.ix_(removed, removed)], self.inverse[removed]).astype(np.float32)
        if self.sites is None:
            change = flat[:, removed] @ residuals
        else:
            change = np.empty_like(flat)
            change[:, self.sites.T] = flat[:, self.sites[removed].T] @ residuals

        outputs, inputs, taps = table.shape
        all_columns = np.zeros((outputs, taps, inputs), np.float32)
        all_columns[:, :, self.live] = change.reshape(outputs, taps, -1)
        return all_columns.reshape(outputs, -1), np.array([change @ mean for mean in self.means])


def channel_sites(structure: Structure, layer: Layer, live: Array) -> Array | None:
    """Return `[channels, sites]`: where each channel lies in a flattened input row that holds the `live` columns.

    The result is None where each channel has only one site, or where the rows are short enough to be taken whole.
    """
    taps = layer.kernel.window.taps
    count = int(live.sum())
    if taps * count <= SETTINGS.ranked_columns:
        return None
    if taps > 1:
        return np.arange(taps * count).reshape(taps, count).T

    # A dense layer has sites if all its input is channels that were flattened, with equally many positions each.
    by_group = [group.columns[layer] for group in structure.groups if group.kind != "heads" and layer in group.columns]
    site_counts = {columns.shape[1] for columns in by_group}
    covered = sum(columns.size for columns in by_group)
    if len(site_counts) != 1 or site_counts == {1} or covered != layer.inputs:
        return None
    columns = np.concatenate(by_group)
    live_channels = live[columns[:, 0]]
    return _positions_among(live)[columns[live_channels]]


def _positions_among(live: Array) -> Array:
    """Return each live column's index once the others are left out."""
    return np.cumsum(live) - 1


def _inverse_moments(design: Design, weight: Weight, columns: Array) -> Array:
    """Invert a design's moments, less those between variables that a refit cannot trade for each other.

    `columns` gives each variable's input column.
    """
    layer = weight.lead
    if weight.two_way:  # it is not refitted, so no unit makes up for another
        design.moments *= columns[:, None] == columns
    if layer.kernel.parts > 1:  # a part of a grouped Conv cannot make up for another
        parts = columns // (layer.inputs // layer.kernel.parts)
        design.moments *= parts[:, None] == parts
    return solve.inverse(design.moments)


def _site_root(by_site: Array, inverse: Array) -> Array:
    """Return a square root of the correlation between sites, of what the other channels do not explain of each one.

    `by_site` is `[rows, sites, channels]`, and `inverse` is that of the channels' second moments.
    """
    sites = by_site.shape[1]
    residuals = by_site @ (inverse / np.sqrt(inverse.diagonal())).astype(np.float32)
    residuals = residuals.transpose(0, 2, 1).reshape(-1, sites)
    moments = solve.product(residuals, residuals)
    correlation = moments * sites / (moments.trace() or 1)
    return solve.cholesky(correlation + SITE_RIDGE * np.eye(sites))
