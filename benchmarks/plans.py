"""Sets the plan that the planner chooses beside that of each single move, at the same share of the MACs.

    python benchmarks/plans.py CASE_FOLDER [--macs 0.6] [--effort quick] [--no-data]

The error is the tool's own, on the samples that it held out. The score is on the case's test set.
"""

import argparse
from collections import Counter
from pathlib import Path

from common import Case, header, row

from onnx_merge import TargetError, compress
from onnx_merge.options import MOVES
from onnx_merge.settings import EFFORTS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", type=Path)
parser.add_argument("--macs", type=float, default=0.6)
parser.add_argument("--effort", choices=EFFORTS)
parser.add_argument("--no-data", action="store_true")
arguments = parser.parse_args()
case = Case(arguments.case)
data = None if arguments.no_data else case.calibration

header("`--moves`", "Made", "Share of the MACs", "Error", "Score", "Speed-up")
for moves in (None, *MOVES):
    try:
        result = compress(
            case.model, data=data, macs=arguments.macs, effort=arguments.effort, moves=moves, max_error=float("inf")
        )
    except TargetError:  # this move cannot reach the target alone
        continue
    report = result.report
    made = Counter(narrow=sum(group.width_after < group.width for group in report.groups))
    made.update(action.move for action in report.moves)
    row(
        moves or "default",
        ", ".join(f"{move} ({count})" for move, count in (+made).items()),
        report.after.macs / report.before.macs,
        report.error,
        case.score(result.model),
        1 / report.latency_ratio[1],
    )
