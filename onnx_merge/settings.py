"""The constants that tune the result, each with its reason; and how much work each effort buys."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Settings:
    memory: int = 2**29  # bytes of one kind of thing held at once; the rest waits on disk, or is not drawn

    # Samples
    samples: int = 10_000  # read by default: more change no score
    test_share: float = 0.15  # of the real samples, for the verdict alone
    least_real: int = 16  # of fewer, none can be spared for the verdict
    least_test: int = 64  # fewer cannot show a loss of 5%
    most_held_out: int = 1500  # then sampling noise is under the loss that matters
    enough_real: int = 1000  # fewer are topped up with variations; with more, these only blur the statistics
    guessed_share: float = 0.45  # of the top-up of very few rows, whose variations vary too little
    blend: float = 0.5  # the most of a second sample that a variation takes in
    zoom: float = 0.4  # the logarithm of the most that a photograph is scaled by
    trial_samples: int = 8  # enough to see whether outputs vary, or units are stuck
    copy_distance: float = 0.02  # samples are copies within this share of the distance between independent neighbours
    frequent_copies: int = 10  # times the usual number of copies: such a sample matters too much not to be fitted

    # Synthetic inputs
    layer_spread: tuple[float, float] = (0.7, 3.0)  # the deviation of a trained dense layer's pre-activations
    chroma: float = 0.45  # the part of a photograph's colour that one channel has for itself
    leaves: int = 48  # shapes in a picture: edges and flat regions, which 1/f noise lacks
    echoes: int = 4  # passes of noise through an autoencoder; after fewer, its residual is far over the real one
    steering_steps: int = 3  # towards a class, so that its features fire
    steering_size: float = 0.3  # of each step, in deviations of the input

    # The loss
    score_share: float = 0.9  # of the loss for tempered probabilities, where real inputs show which classes compete
    synthetic_score_share: float = 0.3  # those that compete on noise are not those that compete in use
    temperature: float = 0.7  # in deviations of the scores
    feature_weight: float = 10.0  # of the features before the last pooling, which give many more targets a sample
    stream_weight: float = 3.0  # of all residual sums together, which keep each block close to its original
    rare_share: float = 0.2  # a class of lower mean probability stands out from a background
    background_weight: float = 1e-4  # of a cell beside a confident one; it keeps false detections down

    # What an output is: docs/gate.md
    least_embedding: int = 32  # values; fewer are always read one by one
    unlike_scales: float = 10.0  # columns whose spreads differ by this factor have unlike units
    most_logit_spread: float = 50.0  # training never spreads scores so far, so such values are quantities
    copy_share: float = 0.25  # an output copies an input if their difference has less than this share of its variance
    rare_class: float = 0.5  # of an equal share of the answers; a rarer class is raised to that in the fit
    first_look: int = 192  # samples that show whether any class may be rare
    probes: tuple[int, int] = (128, 6000)  # the least and the most variations that rare classes are judged on
    probe_work: float = 4e9  # buys more than the least
    near_misses: int = 16  # the least number of samples that stand for a rare class: its own, and the nearest others
    jitter: float = 0.5  # the most that a variation of those moves, in differences of two other samples

    # Ranking and the refit
    ridge: float = 1e-3  # the least, as a share of each column's variance
    ridge_per_column: float = 0.03  # more, for each column a row
    spatial_ridge: float = 8.0  # times more again, since the positions of one image are no separate samples
    rows_per_column: int = 16  # of a regression: its noise falls with their ratio
    least_rows: int = 12_000  # activations have heavy tails
    least_samples: int = 160  # the rows of a layer come from at least so many, for variety
    ranked_columns: int = 1600  # past this, a Conv's moments are taken as channels ⊗ taps, for time
    refitted_columns: int = 6000  # past this, only the columns that vary most are refitted, for time
    fisher_floor: float = 0.1  # sampled gradients miss directions; these get this share of the mean
    factor_floor: float = 0.01  # of an input's variance, for the directions that the samples hardly show
    repair_per_layer: float = 0.06  # each later layer's refit undoes part of a Conv's error: its logarithm falls so
    token_curve: float = 4.0  # tokens fall as this power of depth: fastest at first, so that enough are left at the end
    token_floor: float = 0.06  # the share of the tokens that is always left
    int8_loss: float = 0.01  # that quantising may add, unless a search sets it; the worst layers stay float
    time_weight: float = 1.0  # of a share of the time saved, beside the same share of the budget

    # Distillation
    rate: float = 1.3  # of Adam, times the error and √(batch / weights): the noise of a step grows with both
    most_rate: float = 0.01  # in deviations of a unit; more kills units
    far_loss: float = 0.15  # a greater loss is the limit of the student's size, and allows no longer steps
    rounds: int = 8  # checks of the held-out loss
    least_steps: int = 24  # fewer do not repay the set-up

    # The gate: docs/gate.md
    most_drop: float = 0.05  # of the score, on real inputs
    most_unsure_drop: float = 0.1  # where they are too few; and of a detector's confident cells
    most_single_drop: float = 0.07  # as estimated for one output or class, so that its true drop stays under 10%
    single_per_point: float = 0.03  # under --max-drop, one output or class may lose three times what their mean may
    least_shown: int = 20  # samples of a class; classes with fewer are judged together
    doubt: float = 1.28  # standard errors added to an estimate: one-sided 90%
    drop_per_flip: float = 0.4  # no estimate of the drop is trusted below this share of the disagreement
    drop_per_square: float = 0.33  # of an embedding's score, for each unit of squared error
    least_confident_cells: int = 200  # a detector is judged on at least so many
    synthetic_error: float = 0.25  # on the worst family of synthetic inputs
    echoed_error: float = 0.12  # an autoencoder's own outputs show about half of the error that real inputs do


SETTINGS = Settings()


@dataclass(frozen=True)
class Effort:
    """Sizes all optional work, by count, in multiply-accumulates. `cost` is that of one sample's forward pass."""

    base: float  # training that any model gets
    passes: float  # and more, in forward passes over the real samples
    most: float
    rivals: bool  # whether a plan is built beside one that only narrows, to take the better
    probed: float  # the share of the samples that a backward pass sees, to estimate the Fisher

    @staticmethod
    def cost(macs: Any, elements: Any, nodes: Any) -> Any:
        """Writing an element takes about as long as 30 multiply-accumulates, and starting a node as 200,000."""
        return macs + 30 * elements + 2e5 * nodes

    @staticmethod
    def update(weights: list[int]) -> float:
        """The fixed cost of a training step, for layers with so many weights."""
        return 300 * sum(weights) + 3e6 * len(weights)

    def samples(self, cost: float, params: float) -> int:
        """How many synthetic samples to make."""
        least = min(max(2e11 / cost, min(max(1e12 / cost, 32), 256)), 1024)
        return int(max(least, min(4e10 / cost, params / 4, 20_000)))

    def probes(self, cost: float, samples: int) -> int:
        return int(min(max(self.probed * samples + 2e9 / cost, 1), 512, samples))

    def training(self, cost: float, samples: int, params: float) -> float:
        """A tiny model has converged long before the base is spent."""
        return min(self.base * min(1, params / 2e5) + self.passes * samples * cost, self.most)


EFFORTS = {
    "quick": Effort(1e11, 0, 1e11, False, 1 / 12),
    "normal": Effort(1.5e12, 16, 1.8e13, True, 1 / 3),
    "high": Effort(1.5e13, 160, 1.8e14, True, 1 / 2),
}
