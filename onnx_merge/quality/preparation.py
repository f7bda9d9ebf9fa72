"""Prepares the evaluation of a run: splits its samples, and sets up their judges as the options ask."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

from ..arrays import Array
from ..costs.timer import Timer
from ..data.calibration import Calibration, SampleRequest, calibrate, for_lossless
from ..data.copies import without_copies
from ..data.synthetic.synthesis import Synthesiser
from ..errors import ModelError
from ..options import Options
from ..runtime.samples import Samples
from ..settings import EFFORTS
from ..subgraphs import ModelView
from .balancing import Balancer
from .evaluator import Evaluator, LossLimits
from .judges import JudgedNet, Judges, judged_model
from .labels import Labels, match
from .parts import Part
from .score import Custom, Estimated, Measured, Scorer, check_count


def prepare_evaluation(
    view: ModelView,
    working: JudgedNet,
    top_level: JudgedNet,
    params: float,
    timer: Timer,
    options: Options,
    measures_loss: bool,
) -> tuple[Calibration, Evaluator]:
    """Return the samples that the working net is fitted to, and the evaluator of the results.

    Args:
        view: The view of the model, which holds the user's samples.
        working: The view's working net.
        top_level: The model's top-level graph.
        params: The model's parameters. A larger model is given more synthetic samples.
        timer: Opens a model as it would be written, for the user's score function.
        options: The options of the run.
        measures_loss: False for a run that only checks an exact result, and so needs just a few samples.
    """
    synthesiser = Synthesiser(
        view.structure, working.runner, view.drawn_inputs, _class_scores(view, working), options.seed
    )
    model = judged_model(view, top_level)
    is_same_net = model.net is working.net
    if measures_loss and not is_same_net and not model.parts:
        raise ModelError("the model has no float output to judge them by")

    mapping = view.sample_mapping()
    if measures_loss:
        request = _sample_request(options, EFFORTS[options.effort].samples(working.runner.cost, params))
        data, shares = _balanced_samples(synthesiser, view.real, working, model, request, options.task, mapping.adapt)
    else:
        data = for_lossless(synthesiser, view.real)
        mapping.adapt(data)
        shares = {}

    on_working_net = None
    if not is_same_net:
        # These judges only guide training, so they need none of the further samples of a verdict.
        guiding = replace(data, families=data.families[:1], guide=None, probes=None)
        on_working_net = Judges(working, guiding, options.task)
    on_model, scorer = judges_and_scorer(model, mapping.model_samples(data), view.real, timer, options, shares)
    unreached = [on_model.on(samples) for samples in mapping.borrowed(data)]
    return data, Evaluator(view, on_model, on_working_net or on_model, loss_limits(options), scorer, unreached)


def loss_limits(options: Options) -> LossLimits:
    """Return the limits that the options set."""
    return LossLimits(options.max_error, options.max_drop, bool(options.score))


def judges_and_scorer(
    model: JudgedNet,
    data: Calibration,
    real: Samples | None,
    timer: Timer,
    options: Options,
    shares: Mapping[Part, Array] | None = None,
) -> tuple[Judges, Scorer | None]:
    """Return the judges of a model, and its scorer if a score is wanted.

    The score is the user's own function, or is measured on the labels of the `real` samples, or is estimated from the
    outputs alone. `shares` are those of the classes, where they have been counted.
    """
    labels = None
    if real and real.labels is not None:
        labels = match(model.runner, model.net, model.parts, real, options.task == "classification")

    scorer: Scorer | None = None
    if options.score:
        scorer = Custom(options.score, timer.open, model.net)
    elif labels or options.max_drop:
        _check_sample_count(data, labels, options.max_drop)
        if labels:
            scorer = Measured(model.runner, model.net, labels, data.validation, data.test, bool(options.max_drop))

    judges = Judges(model, data, options.task, shares)
    if options.max_drop and not scorer:
        scorer = Estimated(judges.validation, judges.test, judges.distance)
    return judges, scorer


def _class_scores(view: ModelView, working: JudgedNet) -> str | None:
    """Return the name of the value that may hold one score for each class, if there is exactly one such."""
    shapes = view.structure.seen.shape
    vectors = [part for part in working.parts if part.cells == 1 and prod(shapes[part.name]) > 1]
    names = [part.name for part in vectors if part.link == "Softmax" or part.raw]
    return names[0] if len(names) == 1 else None


def _sample_request(options: Options, affordable: int) -> SampleRequest:
    method = options.narrowing
    return SampleRequest(
        seed=options.seed,
        affordable=affordable,
        count=options.samples,
        max_drop=loss_limits(options).sampled_drop,
        recovers=method.recovers,
        white_noise=method.regresses or (method.merges and options.cluster == "activation"),
        quantize=options.quantize,
    )


def _balanced_samples(
    synthesiser: Synthesiser,
    real: Samples | None,
    working: JudgedNet,
    model: JudgedNet,
    request: SampleRequest,
    task_name: str | None,
    adapt: Callable[[Calibration], None],
) -> tuple[Calibration, dict[Part, Array]]:
    """Return the samples of a lossy run, and the shares of the classes where they were counted.

    The `real` samples lose their copies, and are split so that each split has its share of every rare class. `adapt`
    then turns them from the `model`'s samples into the `working` net's.
    """
    if real:
        distinct, frequent = without_copies(real)
    else:
        distinct = Samples([])
        frequent = Samples([])
    balancer = Balancer(model, distinct + frequent, synthesiser.is_tabular, task_name, request.seed, request.recovers)

    def after_split(data: Calibration) -> None:
        data.remarks = balancer.remarks(data.test)
        data.copies = len(real or ()) - data.real
        if data.copies:
            data.remarks.append(f"{data.copies:,} of the samples are copies of others, and were left out")
        balancer.top_up(data)
        adapt(data)

    ordered = balancer.stratified(distinct) + frequent
    data = calibrate(synthesiser, ordered, [part.name for part in working.parts], request, after_split)
    return data, balancer.shares


def _check_sample_count(data: Calibration, labels: Labels | None, limit: float | None) -> None:
    """Refuse test samples that are too few for a score. Copies do not count, nor do samples that lack a label."""
    tested = len(data.test)
    labelled = sum(item in labels.of for item in data.test.items) if labels else tested
    if labels and labelled < tested:
        check_count(labelled, min(len(labels.of), data.real), "labelled samples", limit)
    elif data.copies:
        check_count(tested, data.real, f"distinct samples (the other {data.copies:,} are copies)", limit)
    else:
        check_count(tested, data.real, "samples", limit)
