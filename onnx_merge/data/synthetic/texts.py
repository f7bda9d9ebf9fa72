"""Makes texts that are longer than the user's, and texts with other words, from their token ids.

A model that is fitted only to short texts on one subject loses what it needs for all others.
"""

from bisect import bisect_left
from dataclasses import dataclass
from math import ceil

import numpy as np

from ...arrays import Array, Feed, Store, generator
from ...graph.core.inputs import Input
from ...graph.layers.entry import MOST_CATEGORIES, table_size
from ...runtime.engine import RunError
from ...runtime.masks import real_tokens
from ...runtime.samples import Samples
from ...settings import SETTINGS
from .. import tokens
from ..variations import stored
from .synthesis import Synthesiser

LEAST_TOKENS = 3  # of a text that others are made from: its first, its last, and one between


@dataclass(frozen=True)
class _Text:
    """The tokens of one sample, without padding. Its first and its last may be special ones."""

    ids: Array
    segments: Array  # which text of a pair each token belongs to

    @property
    def body(self) -> slice:
        """The place of the last text of a pair, or of the only one, without the special tokens."""
        return slice(max(int(np.argmax(self.segments == self.segments[-1])), 1), -1)


@dataclass(frozen=True)
class HeldOutTexts:
    """The range of the real test samples' lengths in tokens, and longer texts by their length."""

    shortest: int
    longest: int
    longer: dict[int, Samples]


class TextMaker:
    """Makes further texts for a model that reads one sequence of token ids."""

    def __init__(self, synthesiser: Synthesiser, name: str, vocabulary: int) -> None:
        """`name` is the input of the ids. All others must be its companions."""
        self._synthesiser = synthesiser
        self._name = name
        self._vocabulary = vocabulary
        self._companions = [spec for spec in synthesiser.inputs if spec.name != name]
        self._store = Store()

    @classmethod
    def find(cls, synthesiser: Synthesiser) -> TextMaker | None:
        """Return a maker for the synthesiser's model, or None if that does not read such a text."""
        inputs = list(synthesiser.inputs)
        example = synthesiser.runner.example
        primary = tokens.primary(inputs)
        if len(primary) != 1 or primary[0].dtype.kind not in "iu" or len(primary[0].dims) != 2:
            return None
        (first,) = primary
        shape = example[first.name].shape
        if len(inputs) < len(example) or shape[0] != 1 or any(x.shape != shape for x in example.values()):
            return None
        vocabulary = table_size(synthesiser.structure, first.name) or 0
        return cls(synthesiser, first.name, vocabulary) if vocabulary > MOST_CATEGORIES else None

    def for_fitting(self, samples: Samples) -> Samples:
        """Return reworded copies of some of the `samples`, and longer texts with equally many tokens at each length."""
        rng = generator(self._synthesiser.seed, "fitting texts")
        texts = self._texts(samples)
        if not texts:
            return Samples([])
        made = Samples([])
        count = int(SETTINGS.reworded_texts * len(samples))
        for group in samples[rng.permutation(len(samples))[:count]].grouped_by_shape():
            feed = group.stacked()
            self._reword(feed, rng)
            made += Samples.of([stored(feed, self._store)])

        lengths = self._greater_lengths(texts)
        tokens_each = SETTINGS.longer_texts * sum(len(text.ids) for text in texts) / max(len(lengths), 1)
        for length in lengths:
            feed = self._joined(texts, length, ceil(tokens_each / length), rng)
            self._reword(feed, rng)
            made += Samples.of([stored(feed, self._store)])
        return made

    def for_testing(self, samples: Samples) -> HeldOutTexts | None:
        """Return the lengths of the `samples`, and longer texts that are joined from them; None without any."""
        rng = generator(self._synthesiser.seed, "testing texts")
        texts = self._texts(samples)
        if not texts:
            return None
        longer = {}
        for length in self._greater_lengths(texts):
            feed = self._joined(texts, length, SETTINGS.judged_tokens // length, rng)
            longer[length] = Samples.of([stored(feed, self._store)])
        lengths = [len(text.ids) for text in texts]
        return HeldOutTexts(min(lengths), max(lengths), longer)

    def _texts(self, samples: Samples) -> list[_Text]:
        """Return the tokens of each sample that has words between its special ones."""
        texts = []
        for group in samples.grouped_by_shape():
            feed = group.feed()
            ids = feed[self._name]
            segments = next((x for name, x in feed.items() if tokens.is_segments(name)), np.zeros_like(ids))
            for row, is_token in enumerate(self._is_token(feed)):
                if is_token.sum() >= LEAST_TOKENS:
                    texts.append(_Text(ids[row, is_token], segments[row, is_token]))
        return [text for text in texts if text.ids[text.body].size]

    def _is_token(self, feed: Feed) -> Array:
        """Return `[samples, tokens]`: a mask of what is no padding."""
        mask = real_tokens(feed)
        return np.ones(feed[self._name].shape, bool) if mask is None else mask > 0

    def _greater_lengths(self, texts: list[_Text]) -> list[int]:
        """Return the model's limit, its half, its quarter and so on, as far as those are longer than all the texts."""
        if not all(spec.is_free(1) for spec in self._synthesiser.inputs):
            return []
        longest = max(len(text.ids) for text in texts)
        length = self._limit(texts, longest)
        lengths: list[int] = []
        while length > longest:
            lengths.insert(0, length)
            length //= 2
        return lengths

    def _limit(self, texts: list[_Text], known: int) -> int:
        """Return the greatest length that the model runs at, from one that is `known` to run up to `longest_text`."""
        net = self._synthesiser.structure.net
        runner = self._synthesiser.runner
        session = runner.engine.part(net, net.upstream(net.outputs), runner.example, net.outputs)
        rng = generator(self._synthesiser.seed, "limit")

        def fails(length: int) -> bool:
            try:
                session.run({name: x[0] for name, x in self._joined(texts, length, 1, rng).items()})
            except RunError:
                return True
            return False

        if known >= SETTINGS.longest_text or not fails(SETTINGS.longest_text):
            return SETTINGS.longest_text
        return known + bisect_left(range(known + 1, SETTINGS.longest_text), True, key=fails)

    def _joined(self, texts: list[_Text], length: int, count: int, rng: np.random.Generator) -> Feed:
        """Return `count` stacked samples of `length` tokens. Each is one text, with others around its body."""
        words = np.concatenate([texts[index].ids[texts[index].body] for index in rng.permutation(len(texts))])
        ids = np.empty((count, 1, length), words.dtype)
        segments = np.empty_like(ids)
        for row in range(count):
            text = texts[rng.integers(len(texts))]
            added = length - len(text.ids)
            filler = words.take(rng.integers(len(words)) + np.arange(added), mode="wrap")
            places = np.where(np.arange(added) < rng.integers(added + 1), text.body.start, len(text.ids) - 1)
            ids[row] = np.insert(text.ids, places, filler)
            segments[row] = np.insert(text.segments, places, text.segments[-1])
        feed = {self._name: ids}
        for spec in self._companions:
            feed[spec.name] = _companion(spec, segments)
        return {name: feed[name] for name in self._synthesiser.runner.example}

    def _reword(self, stacked: Feed, rng: np.random.Generator) -> None:
        """Replace a random share of each text's tokens by any of the vocabulary. The special ones stay."""
        feed = {name: x[:, 0] for name, x in stacked.items()}
        is_token = self._is_token(feed)
        is_word = is_token & np.roll(is_token, 1, 1) & np.roll(is_token, -1, 1)
        is_word[:, [0, -1]] = False
        for name in filter(tokens.is_segments, feed):
            is_word &= feed[name] == np.roll(feed[name], -1, 1)  # the separator ends the first text of a pair
        shares = rng.uniform(0, SETTINGS.most_reworded, (len(is_word), 1))
        is_replaced = is_word & (rng.random(is_word.shape) < shares)
        ids = feed[self._name]
        stacked[self._name] = np.where(is_replaced, rng.integers(self._vocabulary, size=ids.shape), ids).astype(
            ids.dtype
        )[:, None]


def _companion(spec: Input, segments: Array) -> Array:
    """Return a companion input for stacked texts without padding, given their `segments`."""
    count, _, length = segments.shape
    if tokens.is_segments(spec.name):
        return segments.astype(spec.dtype)
    return tokens.companion(spec, count, length, None)
