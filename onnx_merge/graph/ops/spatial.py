"""Rules for ops that work on each channel's positions."""

from ..kernels import window_of
from ..net import Node
from ..tracer import Editor, Tracer


def pool(t: Tracer, node: Node) -> None:
    if any(node.outputs[1:]):
        return t.refuse(node, f"the indices of {node} count its channels")
    if (labels := t.only(node.inputs[0], 1, f"{node} pools across its units")) is None:
        return
    full = window_of(node, tuple(node.attrs.get("kernel_shape", ()))).even and not node.attrs.get("ceil_mode")
    if "Lp" in node.op:
        t.derive(node.outputs[0], [labels], "homogeneous", even=full and node.op == "LpPool")
    elif "Max" in node.op:
        t.derive(node.outputs[0], [labels], "homogeneous")
    else:
        t.derive(node.outputs[0], [labels], "linear", even=full or not node.attrs.get("count_include_pad"))


def pad(t: Tracer, node: Node) -> None:
    source = node.inputs[0]
    axes = t.integers(node, "axes", 3, range(t.seen.rank(source)))
    if axes is None or any(name in t.labels for name in node.inputs[1:]):
        return t.refuse(node, f"the axes or amounts of {node} are computed")
    pads = node.attrs.get("pads") or [t.seen.entry(node.inputs[1], at) for at in range(2 * len(axes))]
    padded = [axis for at, axis in enumerate(axes) if pads[at] != 0 or pads[at + len(axes)] != 0]
    if (labels := t.mix(t.labels[source], padded, f"{node} adds channels to it")) is not None:
        fills = bool(padded) and node.attrs.get("mode", "constant") == "constant"
        zero = t.seen.values(node.inputs[2]) == [0] if node.input(2) else not node.attrs.get("value")
        t.derive(node.outputs[0], [labels], "general" if fills and not zero else "linear", even=not fills)


def resize(t: Tracer, node: Node) -> None:
    """Resize and Upsample."""
    source, output = node.inputs[0], node.outputs[0]
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if crops or not stretches or any(name in t.labels for name in node.inputs[1:]):
        return t.refuse(node, f"{node} crops, keeps an aspect ratio, or takes its sizes from the units")
    before, after = t.seen.shape[source], t.seen.shape[output]
    changed = {axis for axis in range(len(before)) if before[axis] != after[axis]} | t.seen.dynamic[output]
    if (labels := t.mix(t.labels[source], changed, f"{node} resizes across its units")) is None:
        return
    labels = t.derive(output, [labels], "linear")
    axes = [axis % len(before) for axis in node.attrs.get("axes", range(len(before)))]

    def edit(e: Editor) -> None:
        if node.input(3) and (kept := e.kept(labels)) and kept[0] in axes:
            e.set_entries(node.key, 3, {axes.index(kept[0]): int(kept[1].sum())})

    t.edits.append(edit)
