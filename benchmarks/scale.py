"""How time and memory grow: with depth, with samples, and on a generated model of 2.5 GB.

python benchmarks/scale.py [depth] [samples] [large]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import command, header, outputs, row
from onnx import TensorProto, helper


def write_blocks(folder: Path, depth: int, width: int, hidden: int) -> Path:
    """Residual feed-forward blocks with random weights, written one at a time as external data."""
    rng, nodes, tensors = np.random.default_rng(0), [], []
    with (folder / "in.data").open("wb") as data:
        for n in range(depth):
            for name, shape in ((f"up{n}", (width, hidden)), (f"down{n}", (hidden, width))):
                weight = (rng.random(shape, np.float32) - 0.5) * np.float32(2 / shape[0] ** 0.5)
                tensor = TensorProto(
                    name=name, dims=shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
                )
                for key, value in (("location", "in.data"), ("offset", data.tell()), ("length", weight.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
                tensors.append(tensor)
                data.write(weight)
            nodes += [
                helper.make_node("MatMul", [f"x{n}", f"up{n}"], [f"h{n}"]),
                helper.make_node("Tanh", [f"h{n}"], [f"a{n}"]),
                helper.make_node("MatMul", [f"a{n}", f"down{n}"], [f"d{n}"]),
                helper.make_node("Add", [f"x{n}", f"d{n}"], [f"x{n + 1}"]),
            ]
    ends = [[helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["n", width])] for n in (0, depth)]
    graph = helper.make_graph(nodes, "blocks", *ends, tensors)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "in.onnx")
    return folder / "in.onnx"


def measure(depth: int, width: int, hidden: int, samples: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, out = write_blocks(folder, depth, width, hidden), folder / "out.onnx"
        np.save(folder / "x.npy", x := np.random.default_rng(1).standard_normal((samples, width), np.float32))
        seconds, peak = command(
            model, out, "--retention", 0.5, "--max-error", "inf", "--data", folder / "x.npy", "--samples", samples
        )
        size = (folder / "in.data").stat().st_size
        (folder / "in.data").unlink()
        onnx.checker.check_model(out, full_check=True)
        assert np.isfinite(next(outputs(out, {"x0": x[:2]}))).all()
        row(depth, f"{width} → {hidden}", f"{size / 1e6:,.0f}", f"{samples:,}", f"{seconds:.1f}", f"{peak / 1e6:,.0f}")


RUNS = {
    "depth": [(8, 128, 512, 4000), (80, 128, 512, 4000)],
    "samples": [(4, 128, 512, 10_000), (4, 128, 512, 100_000)],
    "large": [(75, 8192, 512, 256)],
}
header("Blocks", "Widths", "Model, MB", "Samples", "Seconds", "Peak memory, MB")
for group in sys.argv[1:] or RUNS:
    for run in RUNS[group]:
        measure(*run)
