"""Describes the nodes that int8 takes away and adds, and asks the latency model what that saves, in nanoseconds."""

from dataclasses import replace
from math import prod

from ...costs.cpus import Timing
from ...costs.describe import describe_node
from ...costs.operations import Elementwise
from ...graph.core.net import Net
from ...graph.shapes.observed import Observed
from .sites import MOVING, Scheme, Site

# The nodes that give each row of a MatMul's input a scale of its own; see `rewrite.py`.
_ROW_REDUCTIONS = ("ReduceMax", "ReduceMin")
_ON_EVERY_ELEMENT = ("Mul", "Mul")  # one divides the input by the scales, and one multiplies the result by them
_ON_THE_SCALES = ("Mul", "Max", "Reciprocal")


def time_saved(net: Net, seen: Observed, site: Site, time: Timing) -> float:
    """Return what a site's own kernel saves, without the conversions around it. It is negative where int8 is slower."""
    if not site.rounds or site.node.op in MOVING:
        return 0.0
    in_float = describe_node(net, seen, site.node)
    return float(time([in_float]) - time([replace(in_float, int8=True)]))


def conversion_time(seen: Observed, scheme: Scheme, name: str, time: Timing) -> float:
    """Return the time to bring a value to or from 8 bits. For a MatMul, that is with a scale for each row."""
    elements = _elements(seen, name)
    rounding = Elementwise(op="QuantizeLinear", outputs=elements)
    if scheme is Scheme.STATIC:  # the layout changes too: from packed blocks, and to channels last
        repacking = Elementwise(op="Repack", outputs=elements)
        return float(time([rounding, repacking, replace(repacking, int8=True)]))
    nan_check = Elementwise(op="ReduceSum", outputs=elements, rows=_rows(seen, name))
    return float(time([rounding, nan_check])) + calibration_saving(seen, name, time)


def calibration_saving(seen: Observed, name: str, time: Timing) -> float:
    """Return what a calibrated grid for the input of a MatMul saves, beside a scale for each row."""
    elements = _elements(seen, name)
    rows = _rows(seen, name)
    operations = [Elementwise(op=op, outputs=elements, rows=rows) for op in _ROW_REDUCTIONS]
    operations += [Elementwise(op=op, outputs=elements) for op in _ON_EVERY_ELEMENT]
    operations += [Elementwise(op=op, outputs=rows) for op in _ON_THE_SCALES]
    return float(time(operations))


def _elements(seen: Observed, name: str) -> int:
    """An axis whose length follows the data may have been empty in the run that was observed. It counts as 1."""
    return prod(max(size, 1) for size in seen.shape[name])


def _rows(seen: Observed, name: str) -> int:
    return _elements(seen, name) // seen.shape[name][-1]
