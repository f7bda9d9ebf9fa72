"""The baselines that the paper compares merging with: keep the units of largest incoming norm, or any at random."""

from collections.abc import Mapping

from ...arrays import generator
from ...graph.units.groups import Group, Structure
from ...graph.units.student import Student
from ...methods import merge, obs
from .unit_weights import incoming_weights


def prune_groups(
    structure: Structure, student: Student, widths: Mapping[Group, int], norm: int | None, seed: int
) -> None:
    """Leave so many units of each group marked in `student.alive`. No weight changes.

    They are ranked by the l1 or l2 `norm`, or at random without one. The groups are taken in order, and a norm leaves
    out the inputs that have been deleted already.
    """
    rng = generator(seed, "baseline")
    for group, width in widths.items():
        live = student.alive[group.units]
        order = merge.norm_order(incoming_weights(structure, student, group), norm, rng)
        kept = obs.first_of_each(order, width, group.parts[live])
        group.keep_only(student.alive, group.units[live][kept])
