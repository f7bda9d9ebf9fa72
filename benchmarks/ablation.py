"""Scores a case over three seeds: as it is, and with each given field of `Settings` changed in turn.

    python benchmarks/ablation.py CASE_FOLDER FIELD=VALUE... [--macs 0.3] [--effort normal] [--samples N] [--no-data]

A setting earns its place if changing it costs more than the seeds' spread.
"""

import argparse
from ast import literal_eval
from pathlib import Path
from statistics import mean, stdev
from unittest.mock import patch

from common import Case, header, row

from onnx_merge import compress
from onnx_merge.settings import EFFORTS, SETTINGS

SEEDS = range(3)


def change(text: str) -> dict[str, object]:
    name, _, value = text.partition("=")
    if name not in vars(SETTINGS) or not value:
        raise argparse.ArgumentTypeError(f"give FIELD=VALUE, with one of {', '.join(vars(SETTINGS))}")
    return {name: literal_eval(value)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", type=Path)
parser.add_argument("changes", type=change, nargs="+", metavar="FIELD=VALUE")
parser.add_argument("--macs", type=float, default=0.3)
parser.add_argument("--effort", choices=EFFORTS)
parser.add_argument("--samples", type=int)
parser.add_argument("--no-data", action="store_true")
arguments = parser.parse_args()
case = Case(arguments.case)
options = {name: getattr(arguments, name) for name in ("macs", "effort", "samples")}
options |= {"data": None if arguments.no_data else case.calibration, "max_error": float("inf")}

header("Settings", *(f"Seed {seed}" for seed in SEEDS), "Mean", "Deviation")
for changed in [{}, *arguments.changes]:
    with patch.dict(vars(SETTINGS), changed):
        scores = [case.score(compress(case.model, seed=seed, **options).model) for seed in SEEDS]
    label = " ".join(f"`{name}={value}`" for name, value in changed.items())
    row(label or "default", *scores, mean(scores), stdev(scores))
