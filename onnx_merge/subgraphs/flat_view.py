"""The view of a model whose subgraphs hold layers. Its working net is the flat net."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from onnx import helper

from ..arrays import Array, Feed
from ..data.tokens import is_derived
from ..errors import ModelError
from ..graph.core.inputs import Input
from ..graph.core.net import Net
from ..graph.units.student import Student
from ..runtime.runner import Runner
from .fold import check_copies, fold
from .joining import FlatSampleMapping
from .routes import Routes, is_switch
from .structure import FlatStructure
from .view import ModelView


class SubgraphError(ModelError):
    """The flat net failed in a way that only the run itself could show. Leaving the subgraphs whole may work."""


def with_subgraphs_whole(plain: ModelView, cause: object) -> ModelView:
    """Return the plain view with a remark that gives the `cause`."""
    remark = f"layers inside subgraphs stay whole: {cause}"
    return ModelView(plain.model, plain.engine, plain.inputs, plain.feeds, plain.real, [remark])


class FlatView(ModelView):
    """Works on a flat net that holds each route through the model. `ModelView` says what the members mean."""

    def __init__(
        self, plain: ModelView, routes: Routes, structure: FlatStructure, inputs: list[Input], feed: Feed
    ) -> None:
        """`structure`, `inputs` and `feed` are those of the flat net of the `routes`."""
        super().__init__(plain.model, plain.engine, plain.inputs, plain.feeds, plain.real)
        self._plain = plain
        self._routes = routes
        self._flat_structure = structure
        self._flat = structure.flat

        self.model_example = routes.found[0].example
        self.structure = structure
        self.inputs = inputs
        self.feeds = [feed]
        repeated = self._repeated_inputs(structure, feed)
        self.drawn_inputs = [spec for spec in inputs if spec.name not in repeated]

        self.spared_layers = structure.spared_layers
        self.spared_groups = structure.spared_groups
        self.spared_moves = {"blocks", "tokens", "resolution", "equalise"}  # each could cross the border of a scope

        self.sometimes_empty = structure.sometimes_empty
        empty_outputs = {self._flat.model_names[name] for name in self.sometimes_empty}
        self.judged_outputs = [name for name in self.model.net.outputs if name not in empty_outputs]
        self.one_run_is_typical = False  # it shows one route

    def _repeated_inputs(self, structure: FlatStructure, feed: Feed) -> set[str]:
        """The inputs that synthetic samples copy from the routes' examples.

        Those are the switches that pick a route, and the masks and caches that have lost their telling names.
        """
        repeated = {name for name in feed.keys() & structure.steering if is_switch(feed[name])}
        route_count = len(self._routes.found)
        if route_count > 1:
            for spec in self.model_inputs:
                if is_derived(spec, self.model_inputs):
                    repeated.update(self._flat.input(spec.name, route) for route in range(route_count))
        return repeated

    def fold(self, net: Net) -> Net:
        return fold(self._flat, net)

    def fold_student(self, student: Student) -> Student:
        check_copies(self._flat, student.net)
        net = self.fold(student.net)
        int8 = self.fold(student.int8) if student.int8 else None
        return replace(student, net=net, int8=int8)

    def for_quantising(self, net: Net) -> Net:
        """Every value that nothing reads becomes an output, since what one route does not need another may."""
        unread = sorted(net.producer.keys() - net.users().keys() - net.read_at_load - set(net.outputs))
        net = net.copy()
        net.outputs = net.outputs + unread
        net.shell = copy.deepcopy(net.shell)
        net.shell.graph.output.extend(map(helper.make_empty_tensor_value_info, unread))
        return net

    def working_name(self, name: str) -> str:
        return self._flat.copies[0].names.get(name, "")

    def runs(self, node_keys: Sequence[int]) -> Array:
        return self._flat_structure.runs(node_keys)

    def sample_mapping(self) -> FlatSampleMapping:
        return FlatSampleMapping(self._routes, self._flat.input)

    def model_runner(self, runner: Runner) -> Runner:
        """Samples go one at a time, since a whole batch takes the same branch."""
        return replace(runner, engine=self.engine, can_batch=False)

    @cached_property
    def check_feeds(self) -> list[Feed]:
        feeds = []
        for route in self._routes.found:
            feeds += [route.example, *self._at_unlike_sizes(route.example)]
        return feeds + self._plain.check_feeds[1:]

    def run_with_fallback[T](self, job: Callable[[ModelView], T]) -> T:
        """This is the only place where a run starts again."""
        try:
            return job(self)
        except SubgraphError as error:
            plain = with_subgraphs_whole(self._plain, error)
        return plain.run_with_fallback(job)  # outside the handler, which holds on to the arrays of the failed run

    @contextmanager
    def may_fall_back(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise SubgraphError(str(error)) from error
