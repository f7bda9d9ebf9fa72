"""The CPUs that time is predicted for. `docs/latency.md` says how their rates were fitted."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files

from ..settings import SETTINGS
from .operations import Count, Operation, Work

type Timing = Callable[[Iterable[Operation]], Count]  # `typical_time`, or the `time` of one CPU


@dataclass(frozen=True, eq=False)
class Cpu:
    """A family of CPUs, as onnxruntime's kernels see it."""

    block: int  # channels in a block of the packed layout
    rates: Mapping[str, float]  # nanoseconds of one thread for a unit of each kind of work

    def price(self, work: Work) -> Count:
        """Return the nanoseconds that some work takes. An op that the fit did not see counts as a typical one."""
        if work.kind in self.rates:
            return self.rates[work.kind] * work.amount
        return self.rates["element other"] * work.amount

    def time(self, operations: Iterable[Operation]) -> Count:
        """Return the nanoseconds that some operations take together."""
        return sum(self.price(work) for operation in operations for work in operation.work(self.block))

    def unnoticed_slowdown(self, operations: Iterable[Operation]) -> float:
        """Return the nanoseconds by which some operations may become slower, within the error of the prediction."""
        return max((SETTINGS.slower_ratio - 1) * self.time(operations), SETTINGS.unnoticed_time)


CPUS = {name: Cpu(**fields) for name, fields in json.loads(files().joinpath("rates.json").read_bytes()).items()}


def _weights() -> dict[Cpu, float]:
    speeds = {cpu: 1 / cpu.rates["blocked mac"] for cpu in CPUS.values()}
    return {cpu: speed / sum(speeds.values()) for cpu, speed in speeds.items()}


# A written model may run on any of them, so plans are made for their mean. A faster CPU has a larger weight, so that
# each has about the same say.
WEIGHTS = _weights()


def typical_time(operations: Iterable[Operation]) -> Count:
    """Return the nanoseconds that some operations take, as a weighted mean over the CPUs."""
    operations = list(operations)
    return sum(weight * cpu.time(operations) for cpu, weight in WEIGHTS.items())
