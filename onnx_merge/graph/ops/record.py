"""The `Op` record, which holds all that the package knows about one operator.

To add an op:

1. Add a row to `table.py`. Most ops can reuse rules: any smooth activation, for example, is
   `Op(units=elementwise.general_units, gradient=slopes.numeric_gradient)`. Give it each `Trait` that holds for it.
2. Write any new rule in the module of the op's family. `Op` says what each kind of rule must do.
3. Add a case to `tests/graph/gradient_cases.py`, so that the gradient is checked against finite differences.
   Test a new unit rule with `assert_lossless` and `assert_frozen` from `tests/helpers.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

from ..core.net import Node
from ..shapes.observed import Observed
from ..units.tracer import Tracer
from .pictures import Pair, Passage
from .sizing import Dims, ProvedShapes
from .tape import GradientRule, Shape

UnitRule = Callable[[Tracer, Node], object]
MacRule = Callable[[Node, list[Shape], list[Shape]], int]
SizeRule = Callable[[ProvedShapes, Node], Dims]
PictureRule = Callable[[Observed, Node, Pair], Passage | None]


class Trait(Flag):
    """A general fact about an op, which code outside the table asks for by `has_trait` or `op_types`."""

    NONE = 0
    """No trait is known."""

    COPIES = auto()
    """Its output is its first input as it stands, but for the element type."""

    REGROUPS = auto()
    """It gives the same elements in the same order, in another shape."""

    TRANSPOSES = auto()
    """It gives the same elements with the axes in another order."""

    PICKS = auto()
    """Its outputs are parts of its first input, chosen by their indices along some axes."""

    READS_SHAPE = auto()
    """Its output depends on the shape of its input, and not on the values."""

    SELECTS = auto()
    """The size of its output follows the values that it reads."""

    MILD = auto()
    """It is elementwise, gives finite values for finite ones, and raises them to no high power."""

    DISCONTINUOUS = auto()
    """The least change of an input can make its output jump, so an exact edit cannot be checked behind it."""

    COMPARES = auto()
    """It tells for each element which of its two inputs is the greater."""

    CLASSIFIES = auto()
    """It reads its input as class scores."""

    LAYER_NORM = auto()
    """It scales each row of its first output by that row's own spread, as layer and RMS norms do."""

    SPATIAL = auto()
    """It convolves, averages or takes maxima over the positions of each sample, and makes no NaN of its own."""


@dataclass(frozen=True)
class Op:
    """The rules for one operator. Each is optional: leaving one out is safe, and only limits what can be compressed."""

    units: UnitRule | None = None
    """`units(tracer, node)` says how units (neurons, channels or attention heads) pass through the op.

    `tracer.labels[name]` is an integer array that tells which unit lies at each place of a value. The rule is called
    when some input has labels, and answers by calling the tracer:

    - `derive` labels an output. Its `kind` says what the op does to a multiple of its input; "opaque" promises nothing,
      and is always safe. `even=False` says that a unit which is one number at all positions may not stay so.
    - `tie` says that labels can only be deleted together, and `mix` that the op combines values along some axes.
    - `refuse` keeps all units that the node reads, `freeze` keeps some, and `hold` keeps the length of one axis. Each
      takes a reason, which the user sees in the report.
    - `cut` has a constant input sliced along with the units. Any other change, such as to an attribute, is a callback
      appended to `tracer.edits`, which runs once the surviving units are known.

    Without this rule, all units that the op reads are kept.
    """

    gradient: GradientRule | None = None
    """`gradient(tape, node, grad, index)` writes the ONNX nodes of the backward pass for the input at `index`.

    `grad` names the loss's gradient at the node's first output. The rule returns the name of the gradient at the input,
    in that input's shape, or None if it is zero. It raises `NoGradient` for a form of the op that it does not cover.

    Without this rule the backward pass stops at the op, and the layers before it are trained to reproduce the
    original model's values there.
    """

    macs: MacRule | None = None
    """`macs(node, inputs, outputs)` counts multiply-accumulates from the shapes of the inputs and of the outputs.

    The shape of an absent value is `()`, and both lists end with one extra `()`. Without this rule the count is 0.
    """

    size: SizeRule | None = None
    """`size(proved, node)` gives the shape of the first output as it is at every input size; see `sizing.py`.

    It adds to ONNX's own shape inference, and is needed only where that loses track of an axis.
    """

    picture: PictureRule | None = None
    """`picture(seen, node, axes)` says what the op does to a picture whose height and width lie along these `axes`.

    It returns None if the node needs the picture at its usual size; see `pictures.py`. An elementwise op needs no
    rule. Any other op without one is given its input enlarged again, where the model runs on a smaller picture.
    """

    outputs: tuple[int, ...] | None = (0,)
    """The outputs that `gradient` accounts for, or None for all.

    The rule gets the gradient at any but the first from `tape.gradient`. If the loss depends on an output that is not
    listed, the node counts as having no gradient.
    """

    weights: tuple[int, ...] = ()
    """The inputs that are weights where they are constant, and so may be stored in 8 bits."""

    traits: Trait = Trait.NONE
    """The general facts that hold for the op, joined by `|`."""
