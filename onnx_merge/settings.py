"""The constants that tune the result, each with its reason; and how much work each effort buys."""

from dataclasses import dataclass, field


@dataclass
class Settings:
    """The tuning constants. `SETTINGS` is the one instance, which benchmarks change to switch something off."""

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

    # Texts that are made from the user's: docs/data.md
    longest_text: int = 512  # tokens; attention on more takes too much memory
    longer_texts: float = 0.15  # more tokens than the samples have, in longer texts; more cost the short ones too much
    reworded_texts: float = 0.15  # more samples, with words from the whole vocabulary
    most_reworded: float = 0.3  # of the tokens of such a text
    judged_tokens: int = 4096  # at each greater length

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

    # Time: docs/latency.md
    time_weight: float = 1.0  # of a share of the time saved, beside the same share of the budget
    slower_ratio: float = 1.05  # a smaller predicted slowdown is within the error of the prediction
    unnoticed_time: float = 1000.0  # and so are this many nanoseconds, whatever their share

    # Choosing among plans
    mixtures: int = 3  # of all moves, that are built at most; each is planned with what those before have shown
    least_promise: float = 0.9  # a mixture must be expected to lose less than this share of the best other plan
    rival_loss: float = 1.5  # corrected predictions can be off by half, so a single move is built within this factor
    most_correction: float = 30.0  # of a move's predictions, either way; a plan that loses nothing would suggest any
    correction_pull: float = 0.2  # towards the other moves' corrections; it settles what few measurements leave open
    # Without data, what the loss of a move is multiplied by. A unit that synthetic inputs seldom excite looks useless,
    # while factors keep every unit. Merged tokens look as bad there as a ruined net does, and cost little in use.
    synthetic_charges: dict[str, float] = field(default_factory=lambda: {"narrow": 4, "blocks": 4, "tokens": 0.01})
    milder_tries: int = 3  # of milder targets that a refusal builds, to name one that passes
    curve_points: int = 16  # of the predicted error at each size
    curve_training: float = 1 / 3  # the share of the training for each of the two models that anchor that curve

    # The search for --max-drop and --max-error. An excess is a measured loss as a multiple of the limit, and an aim is
    # the predicted loss that a model is planned for.
    aim_per_point: float = 1 / 25  # the first aim, for each point of --max-drop
    custom_score_aim: float = 0.03  # the first aim where the score is the user's function, whose scale is unknown
    search_trials: int = 4  # with two finalists, they take 2.4 times the training of a single run
    trial_training: float = 0.1  # the share of the training that a trial gets
    trial_excess: float = 0.95  # that trials go for
    trial_enough: float = 0.85  # a trial that passes with a greater excess ends the trials
    trial_near: float = 0.7  # and with a greater one than this, its size is that of the first finalist
    finalist_enough: float = 0.8  # a finalist that passes with a smaller excess has room for a second, smaller one
    finalist_excess: float = 0.92  # that the second goes for; it is the last, so it has more margin than a trial
    steps_back: tuple[int, ...] = (2, 2, 4, 4, 4)  # how many times lower each further candidate's aim is
    reuse_within: float = 1.5  # a model that is already built serves for an aim within this factor
    distinct_aim: float = 0.7  # of the last candidate's: a model that is hardly larger would fail on the same samples
    tested_candidates: int = 3  # against --max-drop, all are built before the verdict, so they are few

    # The search for --speedup
    speed_timings: int = 7  # of models, for each goal
    speed_margin: float = 1.03  # keeps the noise of the last timing from failing a finished model
    overshoot_charge: float = 2.0  # times the loss of a plan that is far faster than asked, so that a nearer one wins
    speed_retries: tuple[int, ...] = (3, 6)  # the powers of it that each further goal adds, after a model has failed

    # Int8: docs/int8.md
    int8_price: float = 0.4  # the loss that all of a model's time is worth: a layer that saves 1% of it may add 0.004
    int8_loss: float = 0.03  # the most that it may add at that price
    timed_int8_worth: float = 30.0  # times that price, for a layer that --speedup has counted on; only ruin costs more
    calibrated_risk: float = 2.0  # times the loss that a fixed grid adds for a MatMul, beside scales that fit any row
    byte_weight: float = 0.1  # of a share of the file that is saved, beside the same share of the time
    int8_retreats: tuple[int, ...] = (1, 3, 10, 30)  # how many times less loss each candidate may add
    conv_equalising: float = 0.75  # from 0, which equalises a Conv's weights alone, to 1, which equalises its input
    synthetic_equalising: float = 0.4  # the same without data, which tells less of each channel's size
    product_equalising: float = 0.5  # the same for a MatMul, whose input can have a scale for each row, and needs less
    least_smoothing_gain: float = 2.0  # times less squared error, for which a Mul before a MatMul is worth its time
    headroom: float = 1.25  # unseen samples are taken to reach this many times as far as those seen
    feedback_damping: float = 1.0  # of the input moments, for each column a row: they fit their own samples too well
    least_int8_gain: float = 1.05  # with a smaller measured speed-up, the summary says that int8 only saves bytes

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
    """Sizes the tool's own optional work by count and not by clock, so that a seed fixes the bytes.

    Work is counted in multiply-accumulates. `cost` is always the work of one sample's forward pass. None of this
    predicts the latency of a model, which is for `costs/latency.py`.
    """

    base: float  # the training that any model gets
    passes: float  # and more, in forward passes over the real samples
    most: float  # training
    probed: float  # the share of the samples that a backward pass sees, to estimate the Fisher
    calibrated: int  # the samples that a large model's int8 ranges are taken from

    @staticmethod
    def cost(macs: float, elements: float, nodes: float) -> float:
        """Return the work that a forward pass is charged: 30 for each element written, and 200,000 for each node."""
        return macs + 30 * elements + 2e5 * nodes

    @staticmethod
    def update(weights: list[int]) -> float:
        """Return the fixed work of one training step, for layers with so many weights."""
        return 300 * sum(weights) + 3e6 * len(weights)

    def samples(self, cost: float, params: float) -> int:
        """Return how many synthetic samples to make.

        Any model gets from 32 to 1,024, as its cost allows. A cheap one gets more, up to one for every four parameters.
        """
        for_large_models = min(max(1e12 / cost, 32), 256)
        least = min(max(2e11 / cost, for_large_models), 1024)
        for_cheap_models = min(4e10 / cost, params / 4, 20_000)
        return int(max(least, for_cheap_models))

    def probes(self, cost: float, samples: int) -> int:
        """Return how many of the `samples` a backward pass sees: the effort's share, and more where they are cheap."""
        wanted = max(self.probed * samples + 2e9 / cost, 1)
        return int(min(wanted, 512, samples))

    def calibration(self, cost: float) -> int:
        """Return how many samples int8 takes its ranges from: the effort's number, and more where they are cheap."""
        return int(min(self.calibrated * max(1, 5e8 / cost), 1024))

    def training(self, cost: float, samples: int, params: float) -> float:
        """Return the work for distillation. A tiny model gets less, as it converges long before the base is spent."""
        base = self.base * min(1, params / 2e5)
        return min(base + self.passes * samples * cost, self.most)


EFFORTS = {
    "quick": Effort(base=1e11, passes=0, most=1e11, probed=1 / 12, calibrated=24),
    "normal": Effort(base=1.5e12, passes=16, most=1.8e13, probed=1 / 3, calibrated=64),
    "high": Effort(base=1.5e13, passes=160, most=1.8e14, probed=1 / 2, calibrated=256),
}
