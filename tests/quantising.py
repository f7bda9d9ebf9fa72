"""The quantiser on its own, for graphs that are too small to gain from it."""

import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from moves import brief

from onnx_merge.analysis.judging import gather
from onnx_merge.analysis.model import analyse
from onnx_merge.analysis.reduction import reduce
from onnx_merge.costs.timer import Timer
from onnx_merge.graph.core.export import export
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.passes.quantize import Quantiser, check, speed
from onnx_merge.planning.builder import StudentBuilder
from onnx_merge.planning.planner import Planner
from onnx_merge.quality.verify import verify
from onnx_merge.runtime.engine import Engine


@contextmanager
def always_faster():
    """Int8 is taken to speed up every layer, and to cost the ops between them nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speed, "time_saved", lambda seen, site: 1e6 if site.weight else 0.0)
        yield


class Run:
    """The steps of the pipeline around the quantiser. With a target among the `options`, the net is a student.

    Unless `timed`, int8 is taken to be faster for every layer.
    """

    def __init__(self, source, data, keep=(), timed=False, **options):
        self.loaded, options = load(source), Options(data=data, effort="quick", max_error=np.inf, **options)
        with brief():
            self.model = model = analyse(self.loaded.net, Engine(), options)
            check(structure := model.structure)
            self.timer = Timer(Engine(), self.loaded, model.feeds[0], 1)
            data, self.evaluator = gather(model, self.timer, options, lossy=True)
            self.student, _, moves = reduce(model, options)
            builder = StudentBuilder(structure, model.runner, self.student, moves, data, self.evaluator, options)
            if options.budgets:
                (self.student,) = next(Planner(builder, moves, self.evaluator, self.timer, options).attempts())
            self.stats, self.net = builder.stats, self.student.net
        with nullcontext() if timed else always_faster():
            self.quantiser = Quantiser(self.stats, self.net, keep)

    def exported(self):
        """The model with all that can be in int8, unchecked."""
        return export(self.quantiser.apply(np.inf)[0]).whole()

    def written(self, loss=np.inf):
        """The model, which passes the final checks and is close to the float one, and the layers that stay float."""
        net, actions = self.quantiser.apply(loss)
        content = verify(
            self.model.structure, self.timer, replace(self.student, int8=net), self.model.feeds, False
        ).content
        assert self.evaluator.validation.distance(net).error < self.evaluator.validation.distance(self.net).error + 0.15
        return onnx.load_from_string(content) if content else export(net).whole(), [a.name for a in actions[1:]]


def kernels(model):
    """The ops that onnxruntime runs."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = f"{folder}/model.onnx"
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return Counter(node.op_type for node in onnx.load(f"{folder}/model.onnx").graph.node)
