"""The jobs of a replay: drawn from a mix of sizes, or read from a trace."""

import csv
import math
import random
from typing import NamedTuple

from support.planning import WHOLE_GPU, at_least, instance, sized

SIZES = (10, 20, 40, 80)  # GB
STEADY = [(40, 25, 20, 15)]
SHIFTING = [(75, 20, 5, 0), (10, 20, 60, 10), (5, 5, 10, 80)]
EXACT = dict(
    zip(SIZES, [*map(instance, ["1g.10gb", "2g.20gb", "3g.40gb"]), WHOLE_GPU], strict=True)
)
AT_LEAST = {size: at_least(size - 1) for size in SIZES}  # an instance has less than its name says
SIZED = {size: sized(f"{size}GB") for size in SIZES}

_SHIFT = 8 * 3600
_MEDIAN, _SPREAD, _LONGEST = 660, 1.89, 4 * 3600  # log-normal, with a 90th percentile of 2 hours
_COLUMNS = ("num_gpu", "gpu_milli", "creation_time", "scheduled_time", "deletion_time")


class Task(NamedTuple):
    """One batch job, of one allocation."""

    arrives: float
    runs: float
    size: int


def drawn(seed, mixes, load, gpus, seconds):
    """Poisson arrivals, at the rate that asks for `load` of the cards' memory in every mix."""
    chance, tasks, now = random.Random(seed), [], 0.0
    mean_run = sum(_run_time(chance) for _ in range(200_000)) / 200_000
    while True:
        mix = mixes[int(now // _SHIFT) % len(mixes)]
        mean_size = sum(size * part for size, part in zip(SIZES, mix, strict=True)) / sum(mix)
        now += chance.expovariate(load * gpus * SIZES[-1] / (mean_size * mean_run))
        if now >= seconds:
            return tasks
        tasks.append(Task(now, _run_time(chance), chance.choices(SIZES, mix)[0]))


def _run_time(chance):
    return min(chance.lognormvariate(math.log(_MEDIAN), _SPREAD), _LONGEST)


def from_trace(path):
    """The tasks that ran on one GPU or a part of one. Each gets the smallest size that holds it."""
    tasks = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        heading = file.readline().lower()
        separator = max(",;\t", key=heading.count)
        names = [name.strip() for name in next(csv.reader([heading], delimiter=separator), [])]
        reader = csv.DictReader(file, names, restval="", delimiter=separator)
        if missing := [name for name in _COLUMNS if name not in names]:
            raise ValueError(f"it has no column {missing[0]}; it needs {', '.join(_COLUMNS)}")
        for row in reader:
            cells = [row[name].strip() for name in _COLUMNS]
            if not all(cells):
                continue
            if not all(cell.isdecimal() for cell in cells):
                line, columns = reader.line_num + 1, ", ".join(_COLUMNS)
                raise ValueError(f"line {line} needs whole numbers, in digits, for {columns}")
            gpus, milli, created, started, ended = map(int, cells)
            if gpus == 1 and ended > started:
                size = next((each for each in SIZES if each * 1000 >= milli * 80), SIZES[-1])
                tasks.append(Task(created, ended - started, size))
    if not tasks:
        raise ValueError("it has no task that ran on one GPU")
    return sorted(tasks)
