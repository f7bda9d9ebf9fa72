"""Ranks and refits the recurrent weights of an RNN, GRU or LSTM, by which it reads its own hidden units.

They are treated as any other consumer's weights are, with the hidden states as the input.
"""

import numpy as np

from ..arrays import Array
from ..graph.units.groups import Group
from ..graph.units.student import Student
from ..graph.units.tracer import Feedback
from ..methods import obs, solve
from ..methods.regress import Design, Ridge
from ..runtime.layerwise import LayerwiseRunner
from ..settings import SETTINGS
from .teacher import TeacherStats

RECURRENT_INPUT = 2  # the index of the recurrent weights `[directions, gates · width, width]` among the op's inputs


def views(stats: TeacherStats, group: Group, alive: Array) -> list[obs.View]:
    """Return a view of the group's `alive` units for each direction of each recurrent op that holds them."""
    found = []
    for loop in stats.structure.trace.feedback:
        units = stats.structure.unit[loop.states[0]]
        if not np.isin(group.units, units).all():
            continue
        live = alive[units]
        members = group.units[alive[group.units]]
        columns = (units[live] == members[:, None]).argmax(1)  # of each member, among the op's live units
        recurrent = _recurrent_weights(stats, loop)
        for direction, states in enumerate(_hidden_states(stats, loop)):
            # The Fisher matrix covers the gates of all directions, so those of the others are given as zeros.
            table = np.zeros((*recurrent.shape[:2], len(columns)), np.float32)
            table[direction] = recurrent[direction][:, live][:, columns]
            weights = stats.fishers[loop.layer].weigh(table.reshape(-1, len(columns))).T
            inverse = solve.inverse(_design(states[:, live], SETTINGS.ridge).moments)
            found.append(obs.View(weights, inverse[np.ix_(columns, columns)]))
    return found


def refit(stats: TeacherStats, live: Array, student: Student, ridge: float) -> None:
    """Refit the student's recurrent weights, so that the hidden units that stay make up for the other `live` ones.

    The states that they are fitted on are the original's, since the student's depend on the fit.
    """
    for loop in stats.structure.trace.feedback:
        units = stats.structure.unit[loop.states[0]]
        kept = student.alive[units]
        if (live[units] == kept).all():
            continue
        recurrent = _recurrent_weights(stats, loop)
        kept_rows = np.resize(kept, recurrent.shape[1])  # the same units in each gate
        tables = recurrent[:, kept_rows].astype(np.float32)
        directions = []
        for table, states in zip(tables, _hidden_states(stats, loop)):
            solver = Ridge(_design(states[:, kept], ridge))
            weights, _ = solver.solve(states @ table.T, prior=table[:, kept])
            directions.append(weights)
        fitted = np.array(directions, recurrent.dtype)
        if np.isfinite(fitted).all():
            student.net.put(loop.key, RECURRENT_INPUT, fitted)


def _recurrent_weights(stats: TeacherStats, loop: Feedback) -> Array:
    return stats.net.array(stats.net.nodes[loop.key].inputs[RECURRENT_INPUT])


def _design(states: Array, ridge: float) -> Design:
    """The steps of one sequence are no separate samples, just as the positions of one image are not."""
    return Design(states, weights=None, intercept=False, spatial=True, floor=ridge)


def _hidden_states(stats: TeacherStats, loop: Feedback) -> Array:
    """Return enough of the original's hidden states for a regression, as `[directions, rows, width]`."""
    directions, width = loop.states.shape
    wanted = max(SETTINGS.least_rows, SETTINGS.rows_per_column * width)
    name = stats.net.nodes[loop.key].outputs[0]
    parts = []
    for values in LayerwiseRunner(stats.fitting.runner.engine, stats.net, stats.batches, [name]).fetch([name]):
        parts.append(values[name].swapaxes(0, 1).reshape(directions, -1, width))
        if sum(part.shape[1] for part in parts) > wanted:
            break
    return solve.finite(np.concatenate(parts, 1, dtype=np.float32))
