"""Provides the inputs of a run: some to fit on, some to choose on, and others that only the verdict sees."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod

from ..arrays import generator
from ..runtime.samples import Block, Samples
from ..settings import SETTINGS
from .synthetic.echo import AutoencoderFeedback
from .synthetic.levels import infer_levels
from .synthetic.synthesis import Synthesiser
from .synthetic.texts import HeldOutTexts, TextMaker

FLOAT_BYTES = 4
LEAST_IN_MEMORY = 8  # samples whose outputs are kept, however large those are
LEAST_VALIDATION = 8  # fewer real samples are topped up with variations, since choices on so few are noise
LEAST_FAMILY = 24  # samples in a synthetic family, however slow the model is
TESTS_PER_POINT = 4000  # test samples that a --max-drop of one point may take; a tighter limit may take more
FEW_REAL_FACTOR = 5  # times the usual top-up, where the real samples are too few even for a test
MOST_STEERED = 128  # synthetic samples that are steered towards a class, each at the cost of backward passes


@dataclass(frozen=True)
class Probes:
    """Variations of held-out samples, in which rare classes are frequent."""

    samples: Samples
    weights: dict[tuple[Block, int], float]  # that give each class its real share again


@dataclass
class Calibration:
    """The samples of a run, split by what they may be used for."""

    fitting: Samples
    validation: Samples  # for choices: when to stop training, which size to take
    test: Samples  # real ones; perhaps none
    families: list[Samples] = field(default_factory=list)  # synthetic tests, unlike each other, where `test` is small
    checks: list[Samples] = field(default_factory=list)  # others like those, on which training without data must gain
    tabular: bool = False  # whether every input is a plain row of numbers
    echoed: bool = False  # whether the synthetic inputs are the model's own outputs
    real: int = 0  # how many of all the samples are the user's
    copies: int = 0  # and how many more were left out as copies of those
    guesses: list[str] = field(default_factory=list)  # empty unless inputs were inferred from the model
    remarks: list[str] = field(default_factory=list)
    guide: Probes | None = None  # made from the validation samples, if any class is rare
    probes: Probes | None = None  # and from the test samples
    texts: HeldOutTexts | None = None  # if the test samples are texts


@dataclass(frozen=True)
class SampleRequest:
    """What a lossy run will do with its samples, and so how many of which kind it needs."""

    seed: int
    affordable: int  # how many samples the effort allows to be made up
    count: int | None  # how many the user asked for
    max_drop: float | None  # the limit in points that the test samples must show a result to be within
    recovers: bool  # whether the result is refitted and trained
    white_noise: bool  # whether the method takes its activations from white noise, as the paper's do without data
    quantize: bool  # whether the ranges of the activations are needed


def samples_in_memory(shapes: Iterable[tuple[int, ...]]) -> int:
    """Return for how many samples the memory cap holds float32 values of these shapes."""
    size = FLOAT_BYTES * sum(prod(shape) for shape in shapes)
    return max(SETTINGS.memory // max(size, 1), LEAST_IN_MEMORY)


def for_lossless(synthesiser: Synthesiser, real: Samples | None) -> Calibration:
    """Return the few samples that show an exact result to be exact: real ones, or else white noise."""
    none = Samples([])
    test = (real or none)[: SETTINGS.least_test]
    families = [] if test else [synthesiser.white(SETTINGS.trial_samples)]
    return Calibration(none, none, test, families, real=len(test))


def calibrate(
    synthesiser: Synthesiser,
    real: Samples,
    outputs: Sequence[str],
    request: SampleRequest,
    after_split: Callable[[Calibration], None],
) -> Calibration:
    """Split the real samples of a lossy run, and make up those that are lacking.

    Args:
        synthesiser: Makes samples for the net that is fitted.
        real: The user's samples, perhaps none. The first are held out.
        outputs: The values that are stored for each held-out sample. Their size limits how many there can be.
        request: What the samples are for.
        after_split: Edits the split real samples in place, and must leave them as the synthesiser's net takes them.
    """
    room = samples_in_memory(synthesiser.structure.seen.shape[name] for name in outputs)
    most_held_out = min(room, SETTINGS.most_held_out)
    test_count, validation_count = _split_sizes(len(real), room, most_held_out, request.max_drop)
    held_out = test_count + validation_count
    data = Calibration(
        fitting=real[held_out:],
        validation=real[test_count:held_out],
        test=real[:test_count],
        tabular=synthesiser.is_tabular,
        real=len(real),
    )
    after_split(data)

    family_size = min(max(request.affordable // 8, LEAST_FAMILY), most_held_out // 3 + 4)
    has_few_tests = test_count < min(SETTINGS.least_test, most_held_out)
    if has_few_tests:
        infer_levels(synthesiser, outputs)
        data.guesses = synthesiser.guesses
        data.families = synthesiser.families(family_size, "checking")

    if real:
        if validation_count < LEAST_VALIDATION:
            data.validation += synthesiser.around(data.validation or data.fitting, family_size, "choosing")
        _top_up_fitting(data, synthesiser, request, has_few_tests)
    else:
        _synthesise(data, synthesiser, request, family_size)

    echo = AutoencoderFeedback.find(synthesiser) if has_few_tests else None
    if echo:
        _use_echoes(data, echo)
    texts = TextMaker.find(synthesiser) if request.recovers else None
    if texts:
        data.fitting += texts.for_fitting(data.fitting)
        data.texts = texts.for_testing(data.test)
    data.fitting = data.fitting[generator(request.seed, "order").permutation(len(data.fitting))]
    return data


def _split_sizes(count: int, room: int, most_held_out: int, max_drop: float | None) -> tuple[int, int]:
    """Return how many of `count` real samples go to the test, and how many to validation."""
    test = 0
    if count >= SETTINGS.least_real:
        wanted = max(int(count * SETTINGS.test_share), min(count // 4, SETTINGS.least_test))
        test = min(most_held_out, wanted)
    if max_drop and test:
        # Whatever sampling noise takes of the limit is lost to compression, so up to half of the samples are tested.
        wanted = max(most_held_out, int(TESTS_PER_POINT / max_drop))
        return min(count // 2, room, wanted), min(count // 7, most_held_out)
    return test, min(most_held_out // 3, count // 12)


def _top_up_fitting(data: Calibration, synthesiser: Synthesiser, request: SampleRequest, has_few_tests: bool) -> None:
    """Add variations of the real fitting samples where those are too few to train on, and guesses to a tiny table."""
    extra = 0
    if request.recovers and data.real < SETTINGS.enough_real:
        enough = SETTINGS.enough_real * (FEW_REAL_FACTOR if has_few_tests else 1)
        extra = max(0, min(request.affordable, enough) - data.real)
    guessed = 0
    if data.real <= SETTINGS.least_test and synthesiser.is_tabular:
        guessed = int(extra * SETTINGS.guessed_share)
    variations = synthesiser.around(data.fitting, extra - guessed, "fitting")
    data.fitting += variations + synthesiser.draw(guessed, "guessed")


def _synthesise(data: Calibration, synthesiser: Synthesiser, request: SampleRequest, family_size: int) -> None:
    """Make up the validation and fitting samples of a run without data. A method that reads none gets none to fit."""
    data.validation = synthesiser.draw(family_size, "choosing")
    total = request.count or request.affordable
    if request.recovers:
        data.checks = synthesiser.families(family_size, "guarding")[::3]
        data.fitting = synthesiser.steered(synthesiser.draw(total, "fitting"), min(total // 4, MOST_STEERED), "fitting")
    elif request.white_noise:
        data.fitting = synthesiser.white(request.count or min(SETTINGS.samples, 2 * total))
    elif request.quantize:
        data.fitting = synthesiser.draw(total, "fitting")


def _use_echoes(data: Calibration, echo: AutoencoderFeedback) -> None:
    """Replace the synthetic samples of an autoencoder by its own outputs for them.

    Some noise stays in the fit, since an anomaly detector must also go on failing to rebuild odd inputs.
    """
    data.echoed = True
    data.guesses.append("the model rebuilds its own outputs, so those serve as its inputs")
    data.families = [echo(family) for family in data.families]
    if not data.real:
        noisy = len(data.fitting) // 8
        data.fitting = data.fitting[:noisy] + echo(data.fitting[noisy:])
        data.validation = echo(data.validation)
        data.checks = [echo(check) for check in data.checks]
