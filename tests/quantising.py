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

from onnx_merge.costs.timer import Timer
from onnx_merge.graph.core.export import export
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.passes.quantize import Quantiser, check, speed
from onnx_merge.planning.builder import StudentBuilder
from onnx_merge.planning.planner import Planner
from onnx_merge.planning.reduction import reduce
from onnx_merge.quality.preparation import prepare_evaluation
from onnx_merge.quality.verify import verify
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse


@contextmanager
def always_faster():
    """Int8 is taken to speed up every layer, and to cost the ops between them nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speed, "time_saved", lambda net, seen, site, time: 1e6 if site.weights and site.rounds else 0.0)
        yield


class Run:
    """The steps of the pipeline around the quantiser. With a target among the `options`, the net is a student.

    Unless `timed`, int8 is taken to be faster for every layer.
    """

    def __init__(self, source, data, keep=(), timed=False, **options):
        self.loaded = load(source)
        options = Options.of({"data": data, "effort": "quick", "max_error": np.inf} | options)
        with brief():
            self._build_student(options)
        with nullcontext() if timed else always_faster():
            self.quantiser = Quantiser(self.stats, self.net, keep, self.model.view)

    def _build_student(self, options):
        model = analyse(self.loaded.net, Engine(), options)
        check(model.structure)
        self.model = model
        self.timer = Timer(Engine(), self.loaded, model.feeds[0], 1)
        params = model.costs["params"].whole
        data, self.evaluator = prepare_evaluation(
            model.view, model.working, model.top_level, params, self.timer, options, measures_loss=True
        )
        reduction = reduce(model, options)
        self.student = reduction.start
        builder = StudentBuilder(model, reduction, data, self.evaluator, options)
        if options.budgets:
            (self.student,) = next(Planner(builder, reduction.moves, self.evaluator, self.timer, options).attempts())
        self.stats = builder.stats
        self.net = self.student.net

    def predict(self, most_loss, price=np.inf):
        return self.quantiser.chooser.best(price, most_loss).loss

    def apply(self, most_loss):
        """Return the fastest net within a loss, and the lines for the report."""
        return self.quantiser.write(self.quantiser.chooser.best(most_loss=most_loss))

    def exported(self):
        """Return the model with all that can be in int8, unchecked."""
        net, _ = self.apply(np.inf)
        return export(net).whole()

    def written(self, loss=np.inf):
        """Return the model, checked and close to the float one, and the names of the layers that stay float."""
        net, actions = self.apply(loss)
        student = replace(self.student, int8=net)
        verified = verify(self.model.structure, self.timer, student, self.model.view.check_feeds, lossless=False)
        judge = self.evaluator.on_model.validation
        assert judge.distance(net).error < judge.distance(self.net).error + 0.15
        model = onnx.load_from_string(verified.content) if verified.content else export(net).whole()
        return model, [action.name for action in actions[1:]]


def kernels(model):
    """The ops that onnxruntime runs."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = f"{folder}/model.onnx"
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return Counter(node.op_type for node in onnx.load(f"{folder}/model.onnx").graph.node)
