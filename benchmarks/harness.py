"""What every workload shares. A workload is a module bench_NAME.py whose `run(scratch)` yields Figures."""

import multiprocessing
import statistics
import time
from dataclasses import dataclass

import tensoryard as ty


@dataclass
class Figure:
    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self):
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        line = f"  {self.name:<66}{value:>12} {self.unit:<10}"
        if self.at_least is not None:
            line += f"target >= {self.at_least:,}: {'met' if self.value >= self.at_least else 'MISSED'}"
        if self.at_most is not None:
            line += f"target <= {self.at_most:,}: {'met' if self.value <= self.at_most else 'MISSED'}"
        return line.rstrip()


def timed(work, pause=0):
    time.sleep(pause)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _import_all():
    """tensoryard imports each name at its first use, which would be on the clock."""
    for name in ty.__all__:
        getattr(ty, name)


def in_fresh_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1, _import_all) as pool:
        return pool.apply(function, arguments)


def median_seconds(contenders, rounds=5, pause=0):
    """Time each of {name: callable} in turns, after one warm-up round, so that drift hits all alike."""
    times = [{name: timed(work, pause) for name, work in contenders.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(round_[name] for round_ in times[1:]) for name in contenders}
