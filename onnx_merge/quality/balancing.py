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
from .pairing import MARK
from .parts import Part
from .task import fair_share, probabilities, read

ROUNDS = 3  # of variations of variations, which reach a class that no real sample shows


@dataclass(frozen=True)
class Nearness:
    """Some samples against the rare classes. Both arrays are `[samples, rare classes]`."""

    scores: Array  # the higher, the nearer
    members: Array  # whether the original answers that class

    def __add__(self, other: Nearness) -> Nearness:
        return Nearness(np.vstack([self.scores, other.scores]), np.vstack([self.members, other.members]))


class Balancer:
    """Runs the original on the `real` samples, unless the first few show that no class is rare."""

    def __init__(
        self, model: JudgedNet, real: Samples, tabular: bool, task_name: str | None, seed: int, recovers: bool
    ) -> None:
        self._model = model
        self._real = real
        self._seed = seed
        self._recovers = recovers
        parts = model.parts
        self.shares: dict[Part, Array] = {}
        self._rare: dict[Part, Array] = {}
        if not self._may_be_classes(parts):
            return
        task = identify(parts, model.reference(real[: SETTINGS.first_look]), tabular, task_name)
        suspects = [part for part, shares in task.shares.items() if part.cells == 1 and is_rare(part, shares).any()]
        if not suspects:
            return
        announce("Counting the classes")
        scores = self._scores(suspects, real)
        for part in suspects:
            self.shares[part] = class_shares(part, _answers(part, scores[part]))
            if (rare := is_rare(part, self.shares[part])).any():
                self._rare[part] = rare
        if self._rare:
            self._nearness = self._near(scores)

    def stratified(self, samples: Samples) -> Samples:
        """Some real samples in an order in which every stretch has its share of each rare class."""
        if not self._rare:
            return samples
        members = self._of(samples).members
        rarest = np.where(members, members.sum(0), len(members) + 1).argmin(1)
        strata = np.where(members.any(1), rarest, -1)
        places = np.zeros(len(strata))
        for stratum in np.unique(strata):
            own = strata == stratum
            places[own] = (np.arange(own.sum()) + 0.5) / own.sum()
        return samples[np.argsort(places, kind="stable")]

    def top_up(self, data: Calibration) -> None:
        """Add variations that show the rare classes to the real samples, which have just been split."""
        if not self._rare:
            return
        announce("Making samples of the rare classes")
        count = int(np.clip(SETTINGS.probe_work / self._model.runner.cost, *SETTINGS.probes))
        data.guide = self._probes(data.validation, count // 3, "guiding")
        data.probes = self._probes(data.test, count, "probing")
        if self._recovers:
            data.fitting += self._examples(data.fitting)

    def remarks(self, held_out: Samples) -> list[str]:
        """Names the classes of which the `held_out` samples have too few to vouch for them."""
        if not self._rare:
            return []
        counts = iter(self._of(held_out).members.sum(0))
        found = []
        for part, rare in self._rare.items():
            thin = [int(at) for at in np.flatnonzero(rare) if next(counts) < SETTINGS.least_shown]
            if thin:
                found.append(_too_few(part, thin, len(rare), self._recovers))
        return found

    def _may_be_classes(self, parts: Sequence[Part]) -> bool:
        scored = any(part.cells == 1 and (part.link or part.raw) for part in parts)
        return scored and len(self._real) >= SETTINGS.least_real

    def _scores(self, parts: Sequence[Part], samples: Samples) -> dict[Part, Array]:
        """For each part, its values `[samples, classes]` in the order of the `samples`."""
        reference = self._model.reference(samples, parts)
        position = {item: at for at, item in enumerate(reference.items)}
        order = [position[item] for item in samples.items]
        return {
            part: np.concatenate([windows.rows(read(part, values), part.axis) for values in reference])[order]
            for part in parts
        }

    def _near(self, scores: dict[Part, Array]) -> Nearness:
        nearness, members = [], []
        for part, rare in self._rare.items():
            y, other_way = scores[part], inverted(part, self.shares[part])
            logits = log_softmax(y, 1) if part.link == "Softmax" and not part.squashed else y
            nearness.append(np.where(other_way, -logits, logits)[:, rare])
            members.append((_answers(part, y) ^ other_way)[:, rare])
        return Nearness(np.hstack(nearness), np.hstack(members))

    def _of(self, samples: Samples) -> Nearness:
        """For some of the real samples."""
        position = {item: at for at, item in enumerate(self._real.items)}
        rows = [position[item] for item in samples.items]
        return Nearness(self._nearness.scores[rows], self._nearness.members[rows])

    def _wants(self) -> Array:
        """For each rare class, the share of the samples that it lacks for its fair share."""
        found = []
        for part, rare in self._rare.items():
            shares = self.shares[part]
            found.append(fair_share(part, len(shares)) - np.where(inverted(part, shares), 1 - shares, shares)[rare])
        return np.concatenate(found)

    def _chances(self, nearness: Nearness, least: int) -> Array:
        """How often to draw each sample: each class's members and as many near misses, and at least `least` in all."""
        chances = np.zeros(len(nearness.scores))
        for scores, members, want in zip(nearness.scores.T, nearness.members.T, self._wants()):
            nearest = np.argsort(-scores, kind="stable")[: max(2 * members.sum(), least)]
            chances[nearest] += want / len(nearest)
        return chances / chances.sum()

    def _probes(self, samples: Samples, count: int, purpose: str) -> Probes | None:
        """Variations of all the `samples`, of which half are drawn for the rare classes and weighted down again."""
        if not samples:
            return None
        rng = generator(self._seed, purpose)
        chances = (self._chances(self._of(samples), SETTINGS.near_misses // 4) + 1 / len(samples)) / 2
        drawn = rng.choice(len(samples), count, p=chances)
        made = neighbours(samples[drawn], samples, rng)
        return Probes(made, dict(zip(made.items, 1 / (len(samples) * chances[drawn]))))

    def _examples(self, fitting: Samples) -> Samples:
        """Variations of the samples nearest to the rare classes; as many again as those classes lack, at most."""
        rng = generator(self._seed, "rare classes")
        count = len(fitting) * min(1, 2 * self._wants().sum())
        pool, nearness = fitting, self._of(fitting)
        for _ in range(ROUNDS):
            drawn = rng.choice(len(pool), int(count / ROUNDS) + 1, p=self._chances(nearness, SETTINGS.near_misses))
            made = neighbours(pool[drawn], fitting, rng)
            pool += made
            nearness += self._near(self._scores(list(self._rare), made))
        return pool[len(fitting) :]


def _answers(part: Part, scores: Array) -> Array:
    return answers(part, probabilities(replace(part, axis=1), scores))


def _too_few(part: Part, thin: list[int], classes: int, fitted: bool) -> str:
    noun = "class" if part.link == "Softmax" else "column"
    if classes == 1:
        which = "the rarer answer"
    elif len(thin) == 1:
        which = f"{noun} {thin[0]}"
    elif len(thin) <= 8:
        which = f"each {noun} among {', '.join(map(str, thin))}"
    else:
        which = f"each of {len(thin):,} {'classes' if noun == 'class' else 'columns'}"
    remedy = "it was protected in the fit, and checked" if fitted else "it was checked"
    return (
        f"too few held-out samples show {which} of '{part.name.removesuffix(MARK)}' to vouch for its score; "
        f"{remedy} on variations of the nearest samples"
    )
