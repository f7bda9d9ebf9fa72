"""A `--plan` string gives the same widths and moves in every later version."""

import pytest
from helpers import SAMPLES
from moves import planned

from onnx_merge import UsageError


def outcome(name, plan, digits):
    data = digits[:64].reshape(-1, 1, 8, 8) if name == "digits_cnn" else digits[:64]
    report = planned(SAMPLES / f"{name}.onnx", data, plan=plan).report
    return [group.width_after for group in report.groups], [(move.name, move.detail) for move in report.moves]


@pytest.mark.parametrize(
    ("name", "short", "full", "widths", "moves"),
    [
        ("digits_cnn", "20,16,10", "20,16,10,72,96,10", [20, 16, 10], []),
        ("digits_sigmoid", "176,80,10,128", "176,80,10,256,128,10", [176, 80, 10], []),
        ("digits_sigmoid", "88,72,10,16", "88,72,10,256,16,10", [88, 72, 10], [("hidden2", "rank 16")]),
    ],
)
def test_the_short_form_of_version_0_3_means_what_it_did(name, short, full, widths, moves, digits):
    assert outcome(name, short, digits) == (widths, moves)
    assert outcome(name, full, digits) == (widths, moves)


def test_a_plan_gets_a_rank_that_saves_no_time(digits):
    assert outcome("digits_sigmoid", "256,128,10,256,80,10", digits)[1] == [("hidden2", "rank 80")]


@pytest.mark.parametrize("plan", ["88,72,10", "88,72,10,16,10", "88,72,10,256,16,10,0", "88,72,10,17"])
def test_a_plan_of_neither_form_is_refused(plan, digits):
    with pytest.raises(UsageError, match="--plan does not fit"):
        outcome("digits_sigmoid", plan, digits)
