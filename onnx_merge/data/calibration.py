"""Provides the inputs of a run: some to fit on, some to choose on, and others that only the verdict sees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod

from ..arrays import generator
from ..options import Options
from ..runtime.samples import Block, Samples
from ..settings import SETTINGS
from .synthetic.echo import Echo
from .synthetic.levels import infer_levels
from .synthetic.synthesis import Synthesiser


@dataclass(frozen=True)
class Probes:
    """Variations of held-out samples, in which rare classes are frequent."""

    samples: Samples
    weights: dict[tuple[Block, int], float]  # that give each class its real share again


@dataclass
class Calibration:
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


def for_lossless(maker: Synthesiser, real: Samples | None) -> Calibration:
    none, test = Samples([]), (real or Samples([]))[: SETTINGS.least_test]
    return Calibration(none, none, test, [] if test else [maker.white(SETTINGS.trial_samples)], real=len(test))


def calibrate(
    maker: Synthesiser,
    real: Samples | None,
    outputs: Sequence[str],
    affordable: int,
    options: Options,
    adapt: Callable[[Calibration], None] = lambda _: None,
) -> Calibration:
    """`affordable` is how many samples to make where there are none. The `outputs` of held-out ones are stored.

    `adapt` turns the real samples, once they are split, into those of the maker's net.
    """
    size = 4 * sum(prod(maker.structure.seen.shape[name]) for name in outputs)
    room, count = max(SETTINGS.memory // max(size, 1), 8), len(real or ())
    most = min(room, SETTINGS.most_held_out)
    tested = 0
    if count >= SETTINGS.least_real:
        tested = min(most, max(int(count * SETTINGS.test_share), min(count // 4, SETTINGS.least_test)))
    chosen, checked = min(most // 3, count // 12), min(max(affordable // 8, 24), most // 3 + 4)
    if options.max_drop and not options.score and tested:  # all that sampling noise takes of the limit is lost
        tested, chosen = min(count // 2, room, max(most, int(4000 / options.max_drop))), min(count // 7, most)
    real = real or Samples([])
    data = Calibration(
        real[tested + chosen :], real[tested : tested + chosen], real[:tested], tabular=maker.is_tabular, real=count
    )
    adapt(data)
    if few := tested < min(SETTINGS.least_test, most):
        infer_levels(maker, outputs)
        data.guesses = maker.guesses
        data.families = maker.families(checked, "checking")
    if count:
        wanted = min(affordable, SETTINGS.enough_real * (1 + 4 * few)) if options.method == "auto" else 0
        extra = max(0, wanted - count) * (count < SETTINGS.enough_real)
        guessed = int(extra * SETTINGS.guessed_share) * (count <= SETTINGS.least_test and maker.is_tabular)
        if chosen < 8:
            data.validation += maker.around(data.validation or data.fitting, checked, "choosing")
        data.fitting += maker.around(data.fitting, extra - guessed, "fitting") + maker.draw(guessed, "guessed")
    else:
        data.validation, total = maker.draw(checked, "choosing"), options.samples or affordable
        if options.method == "auto":
            data.checks = maker.families(checked, "guarding")[::3]
            data.fitting = maker.steered(maker.draw(total, "fitting"), min(total // 4, 128), "fitting")
        elif options.method == "m-logit" or (options.method == "m-av" and options.cluster == "activation"):
            data.fitting = maker.white(options.samples or min(SETTINGS.samples, 2 * total))
        elif options.quantize:
            data.fitting = maker.draw(total, "fitting")
    if few and (echo := Echo.find(maker)):
        _use_echoes(data, echo)
    data.fitting = data.fitting[generator(options.seed, "order").permutation(len(data.fitting))]
    return data


def _use_echoes(data: Calibration, echo: Echo) -> None:
    """Some noise stays in the fit, since an anomaly detector must also go on failing to rebuild odd inputs."""
    data.echoed = True
    data.guesses.append("the model rebuilds its own outputs, so those serve as its inputs")
    data.families = [echo(family) for family in data.families]
    if not data.real:
        noisy = len(data.fitting) // 8
        data.fitting = data.fitting[:noisy] + echo(data.fitting[noisy:])
        data.validation = echo(data.validation)
        data.checks = [echo(check) for check in data.checks]
