"""Measures a text model's result on texts that are longer than the user's."""

from dataclasses import dataclass

from ..graph.core.net import Net
from .distance import Distance
from .judges import Judges


@dataclass
class LongerTexts:
    """The error on texts of one length, which were joined from the held-out real ones."""

    tokens: int
    samples: int
    error: float


@dataclass
class TextLengths:
    """The lengths of the texts that a result was judged on, in tokens without padding."""

    shortest: int  # of the held-out real texts
    longest: int
    longer: list[LongerTexts]


def measure_lengths(judges: Judges, net: Net, real: Distance) -> TextLengths | None:
    """Return the error of a net at each greater length; None unless there are real texts. `real` is that on those.

    Joined texts are all much alike. So an output for a whole text is measured against its spread on the real ones.
    """
    texts = judges.data.texts
    if texts is None:
        return None
    whole_texts = {part.name for part in judges.task.parts if part.cells == 1} & real.squares.keys()
    longer = []
    for tokens, samples in texts.longer.items():
        squares = [
            ratio.lost.mean() / real.squares[name].total.mean() if name in whole_texts else ratio.value
            for name, ratio in judges.on(samples).distance(net).squares.items()
        ]
        longer.append(LongerTexts(tokens, len(samples), float(max(squares, default=0.0)) ** 0.5))
    return TextLengths(texts.shortest, texts.longest, longer)
