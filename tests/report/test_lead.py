"""The first lines of the summary, and the page's plot."""

import copy
import re

import numpy as np
import pytest
from helpers import dense, normal

from onnx_merge import compress
from onnx_merge.quality.classes import Shortfall
from onnx_merge.quality.score import Drop
from onnx_merge.report.model import Trial

LABELLED = Drop("top-1", False, 98.31, 97.95, 0.36, 0.1, 0.62, 2500)
ESTIMATED = Drop("top-1", True, None, None, 0.36, 0.1, 0.62, 2500)


@pytest.fixture(scope="module")
def made():
    return compress(dense(), data=normal(20, 5)).report


@pytest.fixture
def report(made):
    found = copy.deepcopy(made)
    found.latency_ratio = [1 / 5.4, 1 / 5.2, 1 / 4.9]
    found.before.latency_ms = 10.0
    return found


@pytest.mark.parametrize(
    ("score", "words"),
    [
        (LABELLED, "Top-1 98.31 -> 97.95 on 2,500 held-out samples: 0.36 points lost (80% interval 0.10 to 0.62). "),
        (
            ESTIMATED,
            "Top-1 on 2,500 held-out samples without labels: an estimate of 0.36 points lost "
            "(80% interval 0.10 to 0.62). ",
        ),
        (
            Drop("R²", False, 80, 80.2, -0.2, -0.5, 0.1, 90),
            "R² 80.00 -> 80.20 on 90 held-out samples: 0.20 points gained (80% interval for the loss: -0.50 to 0.10). ",
        ),
        (Drop("score", False, 0.512, 0.498, 0.014, 0.014, 0.014, 0), "Score 0.512 -> 0.498: 0.014 lost. "),
        (None, ""),
    ],
)
def test_the_score_and_the_speed_come_first(report, score, words):
    report.score = score
    line = f"{words}5.2x faster (4.9 to 5.4 in repeated timings)."
    assert str(report).splitlines()[0] == line
    assert f'</h1>\n<p class="lead">{line.replace(">", "&gt;")}</p>' in report.to_html()


@pytest.mark.parametrize(
    ("ratio", "line"),
    [
        ([1.2, 1.25, 1.3], "1.25x slower (1.20 to 1.30 in repeated timings)."),
        ([0.8, 1, 1.25], "1.00x as fast (0.80 to 1.25 in repeated timings)."),
    ],
)
def test_no_speed_is_claimed_that_was_not_measured(report, ratio, line):
    report.latency_ratio = ratio
    assert str(report).splitlines()[0] == line


@pytest.mark.parametrize(
    ("error", "lossless", "sentence"),
    [
        (0.0602, False, "The outputs moved by 6.0% of their spread (error 0.0602), on "),
        (1.25, False, "The outputs moved by 125% of their spread (error 1.25), on "),
        (0.0002, False, "The outputs moved by less than 0.1% of their spread (error 0.0002), on "),
        (2e-8, True, "The outputs moved by rounding alone (lossless, error 2e-08), on "),
        (0.0, True, "The outputs did not move (lossless, error 0), on "),
    ],
)
def test_the_error_is_put_in_words(report, error, lossless, sentence):
    report.error = error
    report.lossless = lossless
    assert sentence in str(report)
    assert sentence in report.to_html()


def test_no_class_is_called_most_affected_if_none_loses(report):
    report.weakest = Shortfall(0.0, "the recall of class 7", "logits")
    assert "class 7" not in str(report)
    assert "is estimated to lose anything" in str(report)


def test_the_rebuilding_options_and_the_files_used(report):
    report.rebuild = ["--plan", "3,5", "--keep", "a *"]
    report.inputs.used = ["tokenizer.json beside the model"]
    assert "--plan 3,5 --keep 'a *'" in str(report)
    assert "Used: tokenizer.json beside the model." in str(report)


@pytest.mark.parametrize(
    ("score", "drops", "label", "values"),
    [
        (LABELLED, [0.25, 2.0], "Top-1", [98.31, 96.31, 98.06]),
        (ESTIMATED, [0.25, 2.0], "Estimated points lost", [0, 2, 0.25]),
        (None, [None, None], "Error", [0, 0.3, 0.1]),
    ],
)
def test_the_plot_puts_each_trial_where_its_axes_say(report, score, drops, label, values):
    assert "against latency" not in report.to_html()
    report.score = score
    report.trials = [Trial(0.4, 4.0, drops[0], 0.1, True), Trial(0.2, 2.5, drops[1], 0.3, False)]
    infinite_drop = None if drops[0] is None else np.inf
    report.trials.append(Trial(0.1, 1.0, infinite_drop, np.inf, False))  # which cannot be drawn
    page = report.to_html()
    tones, xs, ys = zip(*re.findall(r'<circle class="(\w+)" cx="(.*?)" cy="(.*?)"', page))
    assert tones == ("original", "blue", "amber")
    assert f"{label} against latency" in page
    across = re.findall(r'<text x="([\d.]+)" y="276"[^>]*>(.*?)<', page)
    up = re.findall(r'y2="([\d.]+)"/>\n<text [^>]*"end">(.*?)<', page)
    for ticks, pixels, expected in ((across, xs, [10, 2.5, 4]), (up, ys, values)):
        scale = np.polyfit(*np.array(ticks, float).T, 1)
        assert np.polyval(scale, np.array(pixels, float)) == pytest.approx(expected, abs=0.01)
