"""Gives each rare class its share of the samples: in every split, in the fit, and in the gate.

The classes are the original's own answers, so no labels are needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from ..arrays import Array, generator
from ..data.calibration import Calibration, Probes
from ..data.neighbours import neighbours
from ..methods import windows
from ..progress import announce
from ..runtime.samples import Samples
from ..settings import SETTINGS
from .classes import answers, class_shares, inverted, is_rare
from .identify import identify
from .judges import JudgedNet
from .pairing import JUDGED_SUFFIX
from .parts import Part
from .task import fair_share, probabilities, read

ROUNDS = 3  # of variations of variations, which reach a class that no real sample shows
MOST_NAMED = 8  # classes in one remark


@dataclass(frozen=True)
class Nearness:
    """How near some samples are to the rare classes. Both arrays are `[samples, rare classes]`."""

    scores: Array  # the higher, the nearer
    members: Array  # whether the original answers that class

    def __add__(self, other: Nearness) -> Nearness:
        return Nearness(np.vstack([self.scores, other.scores]), np.vstack([self.members, other.members]))


class Balancer:
    """Finds the rare classes of a model on its real samples, and makes up for their rarity.

    Where no class is rare, its methods change nothing.

    Attributes:
        shares: For each part whose classes were counted, `[classes]`: the share of the samples that answer each.
    """

    def __init__(
        self, model: JudgedNet, real: Samples, tabular: bool, task_name: str | None, seed: int, recovers: bool
    ) -> None:
        """Run the original on the `real` samples, unless the first few show that no class is rare.

        `tabular` and the user's `task_name` help to tell what the outputs mean. `recovers` says that the result will
        be refitted and trained, so that more fitting samples can protect a class.
        """
        self._model = model
        self._real = real
        self._seed = seed
        self._recovers = recovers
        self._rare: dict[Part, Array] = {}  # a mask of the classes, for each part that has rare ones
        self.shares: dict[Part, Array] = {}

        suspects = self._parts_with_seemingly_rare_classes(tabular, task_name)
        if not suspects:
            return
        announce("Counting the classes")
        scores = self._scores(suspects, real)
        for part in suspects:
            self.shares[part] = class_shares(part, _answers(part, scores[part]))
            rare = is_rare(part, self.shares[part])
            if rare.any():
                self._rare[part] = rare
        if self._rare:
            self._real_nearness = self._nearness_from(scores)

    def stratified(self, samples: Samples) -> Samples:
        """Return some real samples in an order in which every stretch has its share of each rare class."""
        if not self._rare:
            return samples
        members = self._nearness_of(samples).members
        rarest_class = np.where(members, members.sum(0), len(members) + 1).argmin(1)
        strata = np.where(members.any(1), rarest_class, -1)
        positions = np.zeros(len(strata))  # each stratum is spread evenly from 0 to 1
        for stratum in np.unique(strata):
            own = strata == stratum
            positions[own] = (np.arange(own.sum()) + 0.5) / own.sum()
        return samples[np.argsort(positions, kind="stable")]

    def top_up(self, data: Calibration) -> None:
        """Add variations that show the rare classes to the real samples, which have just been split."""
        if not self._rare:
            return
        announce("Making samples of the rare classes")
        count = int(np.clip(SETTINGS.probe_work / self._model.runner.cost, *SETTINGS.probes))
        data.guide = self._probes(data.validation, count // 3, "guiding")
        data.probes = self._probes(data.test, count, "probing")
        if self._recovers:
            data.fitting += self._rare_examples(data.fitting)

    def remarks(self, held_out: Samples) -> list[str]:
        """Name the classes of which the `held_out` samples have too few to vouch for them."""
        if not self._rare:
            return []
        counts = self._nearness_of(held_out).members.sum(0)  # the rare classes of one part after another
        remarks = []
        start = 0
        for part, rare in self._rare.items():
            classes = np.flatnonzero(rare)
            scarce = classes[counts[start : start + len(classes)] < SETTINGS.least_shown].tolist()
            start += len(classes)
            if scarce:
                remarks.append(_too_few(part, scarce, len(rare), self._recovers))
        return remarks

    def _parts_with_seemingly_rare_classes(self, tabular: bool, task_name: str | None) -> list[Part]:
        """Judge by the first few samples."""
        parts = self._model.parts
        may_be_classes = any(part.cells == 1 and (part.link or part.raw) for part in parts)
        if not may_be_classes or len(self._real) < SETTINGS.least_real:
            return []
        if self._has_too_many_classes(tabular, task_name):
            return []
        task = identify(parts, self._model.reference(self._real[: SETTINGS.first_look]), tabular, task_name)
        return [part for part, shares in task.shares.items() if part.cells == 1 and is_rare(part, shares).any()]

    def _has_too_many_classes(self, tabular: bool, task_name: str | None) -> bool:
        """Whether the classes of every part compete, and outnumber the first few samples.

        None of them could then seem rare on those, so fewer samples do, which only show what the parts are.
        """
        parts = self._model.parts
        (values,) = self._model.reference(self._real[:1])
        if any(values[part.name].size < SETTINGS.first_look for part in parts):
            return False
        task = identify(parts, self._model.reference(self._real[: SETTINGS.least_test]), tabular, task_name)
        class_counts = [len(shares) for part, shares in task.shares.items() if part.link == "Softmax"]
        return len(class_counts) == len(parts) and min(class_counts) >= SETTINGS.first_look

    def _scores(self, parts: Sequence[Part], samples: Samples) -> dict[Part, Array]:
        """Return for each part the original's values `[samples, classes]`, in the order of the `samples`."""
        reference = self._model.reference(samples, parts)
        row_of = {item: row for row, item in enumerate(reference.items)}
        order = [row_of[item] for item in samples.items]
        return {
            part: np.concatenate([windows.rows(read(part, values), part.axis) for values in reference])[order]
            for part in parts
        }

    def _nearness_from(self, scores: dict[Part, Array]) -> Nearness:
        nearness = []
        members = []
        for part, rare in self._rare.items():
            y = scores[part]
            is_no_rare = inverted(part, self.shares[part])  # the columns whose rare answer is "no"
            logits = log_softmax(y, 1) if part.link == "Softmax" and not part.squashed else y
            nearness.append(np.where(is_no_rare, -logits, logits)[:, rare])
            members.append((_answers(part, y) ^ is_no_rare)[:, rare])
        return Nearness(np.hstack(nearness), np.hstack(members))

    def _nearness_of(self, samples: Samples) -> Nearness:
        """Look up some of the real samples."""
        row_of = {item: row for row, item in enumerate(self._real.items)}
        rows = [row_of[item] for item in samples.items]
        return Nearness(self._real_nearness.scores[rows], self._real_nearness.members[rows])

    def _deficits(self) -> Array:
        """Return for each rare class the share of the samples that it lacks for its fair share."""
        deficits = []
        for part, rare in self._rare.items():
            shares = self.shares[part]
            rare_shares = np.where(inverted(part, shares), 1 - shares, shares)[rare]
            deficits.append(fair_share(part, len(shares)) - rare_shares)
        return np.concatenate(deficits)

    def _draw_probabilities(self, nearness: Nearness, least: int) -> Array:
        """Return the chance of each sample. Each class has its members and as many near misses, or `least` in all."""
        weights = np.zeros(len(nearness.scores))
        for scores, members, deficit in zip(nearness.scores.T, nearness.members.T, self._deficits()):
            nearest = np.argsort(-scores, kind="stable")[: max(2 * members.sum(), least)]
            weights[nearest] += deficit / len(nearest)
        return weights / weights.sum()

    def _probes(self, samples: Samples, count: int, purpose: str) -> Probes | None:
        """Make variations of the `samples`, of which half are drawn for the rare classes and weighted down again."""
        if not samples:
            return None
        rng = generator(self._seed, purpose)
        for_rare = self._draw_probabilities(self._nearness_of(samples), SETTINGS.near_misses // 4)
        chances = (for_rare + 1 / len(samples)) / 2
        drawn = rng.choice(len(samples), count, p=chances)
        variations = neighbours(samples[drawn], samples, rng)
        importance_weights = 1 / (len(samples) * chances[drawn])
        return Probes(variations, dict(zip(variations.items, importance_weights)))

    def _rare_examples(self, fitting: Samples) -> Samples:
        """Make variations of the samples nearest to the rare classes: twice what those lack, up to as many again."""
        rng = generator(self._seed, "rare classes")
        count = len(fitting) * min(1, 2 * self._deficits().sum())
        pool = fitting
        nearness = self._nearness_of(fitting)
        for _ in range(ROUNDS):
            chances = self._draw_probabilities(nearness, SETTINGS.near_misses)
            drawn = rng.choice(len(pool), int(count / ROUNDS) + 1, p=chances)
            variations = neighbours(pool[drawn], fitting, rng)
            pool += variations
            nearness += self._nearness_from(self._scores(list(self._rare), variations))
        return pool[len(fitting) :]


def _answers(part: Part, scores: Array) -> Array:
    """Return a mask `[samples, classes]` of what the original answers."""
    return answers(part, probabilities(replace(part, axis=1), scores))


def _too_few(part: Part, scarce: list[int], class_count: int, fitted: bool) -> str:
    """Word the remark on the `scarce` classes of a part."""
    is_class = part.link == "Softmax"
    noun = "class" if is_class else "column"
    if class_count == 1:
        which = "the rarer answer"
    elif len(scarce) == 1:
        which = f"{noun} {scarce[0]}"
    elif len(scarce) <= MOST_NAMED:
        which = f"each {noun} among {', '.join(map(str, scarce))}"
    else:
        which = f"each of {len(scarce):,} {'classes' if is_class else 'columns'}"
    remedy = "it was protected in the fit, and checked" if fitted else "it was checked"
    return (
        f"too few held-out samples show {which} of '{part.name.removesuffix(JUDGED_SUFFIX)}' to vouch for its score; "
        f"{remedy} on variations of the nearest samples"
    )
