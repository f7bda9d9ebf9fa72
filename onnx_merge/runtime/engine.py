"""Opens every onnxruntime session, for whole models and for parts of a net."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ..arrays import Feed
from ..errors import ModelError, UsageError, one_line
from ..graph.core.net import Net, Node
from .partial_model import FLOAT_SUFFIX, NON_NUMPY_TYPES, PartialModel, values_that_need_ranks

CPU = "CPUExecutionProvider"
LOG_FATAL_ONLY = 4
GPU_ADVICE = "; for this one, run `pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"


class RunError(ModelError):
    """onnxruntime built the graph, but failed on these inputs."""


@contextmanager
def _reraise_as(error_type: type[ModelError], action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions share no narrower base
        raise error_type(f"onnxruntime cannot {action}: {one_line(error)}") from error


class Session:
    """An onnxruntime session that takes and returns values by name, also those of types that numpy lacks."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._graph_inputs: list[str] = [value.name for value in session.get_inputs()]
        self.inputs = [name.removesuffix(FLOAT_SUFFIX) for name in self._graph_inputs]
        self.outputs: list[str] = [value.name.removesuffix(FLOAT_SUFFIX) for value in session.get_outputs()]
        self.non_numpy_outputs = {
            value.name: NON_NUMPY_TYPES[value.type] for value in session.get_outputs() if value.type in NON_NUMPY_TYPES
        }

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return all outputs by name. `values` may hold more than the inputs. Raises `RunError`."""
        with _reraise_as(RunError, "run the model"):
            feed = {}
            for graph_input, name in zip(self._graph_inputs, self.inputs):
                feed[graph_input] = values[name] if graph_input == name else values[name].astype(np.float32)
            results = dict(zip(self.outputs, self._session.run(None, feed)))
        for name, dtype in self.non_numpy_outputs.items():
            results[name] = results[name].astype(dtype)
        return results

    def end_profiling(self) -> Path:
        """Stop profiling, and return the JSON file that holds the profile."""
        return Path(self._session.end_profiling())


@dataclass(frozen=True)
class Engine:
    """The settings with which sessions are opened."""

    provider: str = CPU
    threads: int = 1
    rebatched: frozenset[str] = frozenset()  # outputs of the Reshape nodes whose literal batch of 1 is read as "any"
    skip_prepacking: bool = False  # onnxruntime makes no second, packed copy of the weights
    pooled: bool = True  # a session keeps its working memory between runs

    @classmethod
    def named(cls, provider: str | None, threads: int) -> Engine:
        """Return the engine for `--provider`, which may be in any case and may leave out "ExecutionProvider"."""
        available = ort.get_available_providers()
        wanted = (provider or CPU).lower()
        for name in available:
            if wanted in (name.lower(), name.lower().removesuffix("executionprovider")):
                return cls(name, threads)
        message = f"the provider '{provider}' is not available; this onnxruntime has {', '.join(available)}"
        if wanted.removesuffix("executionprovider") in ("cuda", "tensorrt"):
            message += GPU_ADVICE
        raise UsageError(message)

    def open(
        self, model: bytes | Path, optimise: bool = True, weights: Feed | None = None, profile: Path | None = None
    ) -> Session:
        """Open a session for a whole model.

        `weights` are the values of its external initializers, which onnxruntime copies. With `profile`, the session
        times each node, and writes that to a file whose name starts with this path.
        """
        options = self._session_options(optimise)
        if weights:
            values = [ort.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
            options.add_external_initializers(list(weights), values)
        if profile:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile)
        providers = [CPU] if self.provider == CPU else [self.provider, CPU]
        with _reraise_as(ModelError, "load the model"):
            session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
        if self.provider not in session.get_providers():
            raise UsageError(f"the provider '{self.provider}' failed to start; {CPU} is available")
        return Session(session)

    def part(
        self, net: Net, nodes: Sequence[Node], given: Mapping[str, Any], outputs: Sequence[str], optimise: bool = True
    ) -> Session:
        """Open a session that computes `outputs` with some `nodes` of a net, which are in topological order.

        `given` holds an example of each value that will be fed, at any size.
        """
        part = PartialModel(net, nodes, given, outputs, self.rebatched)
        ranked = values_that_need_ranks(nodes)
        part.declare_ranks(ranked, given, self._computed_examples(net, nodes, given, ranked))
        optimise = optimise and not _misleads_optimiser(nodes)
        session = self.open(part.model.SerializeToString(), optimise, part.external_weights)

        # Only an open session tells the types of the outputs. Where numpy lacks one, it takes a second session.
        non_numpy_outputs = session.non_numpy_outputs
        if non_numpy_outputs:
            part.cast_outputs_to_float(non_numpy_outputs)
            session = self.open(part.model.SerializeToString(), optimise, part.external_weights)
            session.non_numpy_outputs = non_numpy_outputs
        return session

    def _session_options(self, optimise: bool) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = LOG_FATAL_ONLY
        options.intra_op_num_threads = self.threads
        options.enable_cpu_mem_arena = self.pooled
        options.enable_mem_pattern = self.pooled
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads would starve BLAS
        options.add_session_config_entry(
            "session.disable_prepacking", "1" if self.skip_prepacking or not optimise else "0"
        )
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def _computed_examples(
        self, net: Net, nodes: Sequence[Node], given: Mapping[str, Any], names: Sequence[str]
    ) -> dict[str, Any]:
        """Return an example of each named value that the `nodes` compute, by running them as far as that takes."""
        computed = {name for node in nodes for name in node.outputs}
        wanted = [name for name in names if name in computed]
        if not wanted:
            return {}
        needed = net.upstream(wanted, lambda name: name not in computed)
        return self.part(net, needed, given, wanted, optimise=False).run(given)


def _misleads_optimiser(nodes: Sequence[Node]) -> bool:
    """Whether onnxruntime may move a Transpose past a Pad or Resize that has `axes`, which it then overlooks."""
    pads_with_axes = any(node.op == "Pad" and node.input(3) for node in nodes)
    resizes_with_axes = any(node.op == "Resize" and "axes" in node.attrs for node in nodes)
    return (pads_with_axes or resizes_with_axes) and any(node.op == "Transpose" for node in nodes)
