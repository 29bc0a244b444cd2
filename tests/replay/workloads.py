"""The jobs of a replay: drawn from a mix of sizes, or read from a trace."""

import csv
import math
import random
import statistics
from functools import cache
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
_LONG_MEDIAN = 1800  # with the same spread and limit
_SERVICE_LIFE, _REPLICAS = 2 * 86400, 2
_USUAL_SIZE = sum(map(int.__mul__, SIZES, STEADY[0])) / 100
_COLUMNS = ("num_gpu", "gpu_milli", "creation_time", "scheduled_time", "deletion_time")


class Task(NamedTuple):
    """One job: a batch job of one allocation, or a service."""

    arrives: float | None  # None: when another job of its team starts
    runs: float
    size: int
    gpus: int = 1
    replicas: int = 0  # of a service
    team: str = "default"
    priority: int = 50
    time_limit: float = 0.0
    label: str = ""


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


def _run_time(chance, median=_MEDIAN):
    return min(chance.lognormvariate(math.log(median), _SPREAD), _LONGEST)


@cache
def _mean_long_run():
    chance = random.Random(0)
    return statistics.fmean(_run_time(chance, _LONG_MEDIAN) for _ in range(200_000))


def _arrivals(chance, rate, seconds):
    now = chance.expovariate(rate)
    while now < seconds:
        yield now
        now += chance.expovariate(rate)


def batch_jobs(seed, cards, seconds, several={}):  # noqa: B006
    """Jobs of the steady mix that keep that many cards busy. `several`: percents, by GPU count."""
    chance, of_one = random.Random(seed), 1 - sum(several.values()) / 100
    shares = {(size, 1): of_one * part for size, part in zip(SIZES, STEADY[0], strict=True)}
    shares |= {(SIZES[-1], gpus): part for gpus, part in several.items()}
    mean_cards = sum(size * gpus * part for (size, gpus), part in shares.items()) / 100 / SIZES[-1]
    return [
        Task(at, _run_time(chance, _LONG_MEDIAN), *chance.choices([*shares], [*shares.values()])[0])
        for at in _arrivals(chance, cards / mean_cards / _mean_long_run(), seconds)
    ]


def services(seed, cards, seconds):
    """Services of the steady mix that keep about that many cards busy, and that stop at the end.

    So few are alive at once that random arrivals would leave the load to chance. New ones therefore
    come as old ones end, and the first have lived for a random part of their lives already.
    """
    chance, tasks, now = random.Random(f"services {seed}"), [], 0.0
    while now < seconds:
        alive = [task for task in tasks if task.arrives + task.runs > now]
        if sum(task.size for task in alive) * _REPLICAS < cards * SIZES[-1] - _USUAL_SIZE:
            life = _SERVICE_LIFE * (1 if now else chance.random())
            (size,) = chance.choices(SIZES, STEADY[0])
            tasks.append(Task(now, life, size, replicas=_REPLICAS))
        else:
            now = min(task.arrives + task.runs for task in alive)
    return [task._replace(runs=min(task.runs, seconds - task.arrives)) for task in tasks]


def sweep(seed, team, at, jobs, backlog):
    """One team's jobs of the steady mix. It submits `backlog` of them, and one as each starts."""
    chance = random.Random(f"{team} {seed}")
    sizes = chance.choices(SIZES, STEADY[0], k=jobs)
    return [
        Task(at + n if n < backlog else None, _run_time(chance, _LONG_MEDIAN), size, team=team)
        for n, size in enumerate(sizes)
    ]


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
