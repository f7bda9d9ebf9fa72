"""A recurrent op reads its own hidden units. This ranks and refits that reading as any other layer's is."""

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


def _states(stats: TeacherStats, loop: Feedback) -> Array:
    """The original's, as `[directions, rows, width]`."""
    name, found = stats.net.nodes[loop.key].outputs[0], []
    for values in LayerwiseRunner(stats.fitting.runner.engine, stats.net, stats.batches, [name]).fetch([name]):
        found.append(values[name].swapaxes(0, 1).reshape(len(loop.states), -1, loop.states.shape[1]))
        if sum(x.shape[1] for x in found) > max(SETTINGS.least_rows, SETTINGS.rows_per_column * loop.states.shape[1]):
            break
    return solve.finite(np.concatenate(found, 1, dtype=np.float32))


def views(stats: TeacherStats, group: Group, alive: Array) -> list[obs.View]:
    """Of the group's live units, by each direction of each op that holds them."""
    found = []
    for loop in stats.structure.trace.feedback:
        units = stats.structure.unit[loop.states[0]]
        if not np.isin(group.units, units).all():
            continue
        live, recurrent = alive[units], stats.net.array(stats.net.nodes[loop.key].inputs[2])
        at = (units[live] == group.units[alive[group.units], None]).argmax(1)
        for direction, states in enumerate(_states(stats, loop)):
            table = np.zeros((*recurrent.shape[:2], len(at)), np.float32)
            table[direction] = recurrent[direction][:, live][:, at]
            inverse = solve.inverse(Design(states[:, live], None, False, True, SETTINGS.ridge).moments)
            found.append(
                obs.View(stats.fishers[loop.layer].weigh(table.reshape(-1, len(at))).T, inverse[np.ix_(at, at)])
            )
    return found


def refit(stats: TeacherStats, live: Array, student: Student, ridge: float) -> None:
    """The states that stay make up for the others. They are the original's, since the student's depend on the fit."""
    for loop in stats.structure.trace.feedback:
        units = stats.structure.unit[loop.states[0]]
        if (live[units] == (kept := student.alive[units])).all():
            continue
        old = stats.net.array(stats.net.nodes[loop.key].inputs[2])
        tables, new = old[:, np.resize(kept, old.shape[1])].astype(np.float32), []
        for table, states in zip(tables, _states(stats, loop)):
            solver = Ridge(Design(states[:, kept], None, False, True, ridge))
            new.append(solver.solve(states @ table.T, table[:, kept])[0])
        if np.isfinite(fitted := np.array(new, old.dtype)).all():
            student.net.put(loop.key, 2, fitted)
