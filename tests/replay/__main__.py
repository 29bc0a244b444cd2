"""Replays jobs on H100s, and prints how they fare under each policy."""

import argparse
import csv
import itertools
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from replay import workloads
from replay.baselines import best_fixed, first_fit, ideal_pool
from replay.cases import CARDS_EACH, CASES
from replay.cluster import Planner, Replay

MIXES = {"steady": workloads.STEADY, "shifting": workloads.SHIFTING}
REQUESTS = {"sized": workloads.SIZED, "exact": workloads.EXACT, "at least": workloads.AT_LEAST}
HEADING = """\
| Load | Mix | Requests | Planner | Best fixed | Times shorter (range) | First fit | Ideal pool |
|---|---|---|---|---|---|---|---|"""


def compare(tasks, kind, seed, gpus):
    """The mean waits of the planner, the best fixed layout, first fit and the ideal pool."""
    # Only the planner makes devices to order, so the others get the matching exact requests.
    requests = workloads.EXACT if kind == "sized" else REQUESTS[kind]
    planner, first = (
        statistics.mean(Replay(policy, asked, seed, gpus // CARDS_EACH, CARDS_EACH).run(tasks))
        for policy, asked in ((Planner(), REQUESTS[kind]), (first_fit, requests))
    )
    fixed, _ = best_fixed(tasks, requests, gpus, is_at_least=kind == "at least")
    return planner, fixed, first, ideal_pool(tasks, gpus)


def print_row(load, mix, kind, runs):
    planner, fixed, first, ideal = map(statistics.mean, zip(*runs, strict=True))
    gains = [run[1] / run[0] for run in runs]
    gain = f"{fixed / planner:.1f} ({min(gains):.1f}, {max(gains):.1f})"
    cells = f"{planner:.0f} s | {fixed:.0f} s | {gain} | {first:.0f} s | {ideal:.0f} s"
    print(f"| {load} | {mix} | {kind} | {cells} |", flush=True)


def figures(name, is_planned, seed, days):
    return CASES[name].figures(Planner() if is_planned else first_fit, seed, days * 86400)


def print_cases(names, seeds, days):
    """Prints each figure's mean over the seeds, and its range."""
    print("| Case | Figure | Planner | First fit |\n|---|---|---|---|")
    with ProcessPoolExecutor() as pool:
        for name in names:
            case = CASES[name]
            # First fit knows no limits.
            policies = [True] if "teams" in case.settings else [True, False]
            runs = [[pool.submit(figures, name, p, seed, days) for seed in seeds] for p in policies]
            for at, figure in enumerate(case.measures):
                cells = [[run.result()[at] for run in own] for own in runs]
                texts = [f"{statistics.mean(c):.1f} ({min(c):.1f}, {max(c):.1f})" for c in cells]
                print("|", " | ".join(["" if at else case.title, figure, *texts]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, choices=range(1, 101), metavar="N")
    parser.add_argument("--days", type=int, default=3, choices=range(1, 101), metavar="N")
    parser.add_argument("--gpus", type=int, default=16, choices=range(8, 129, 8), metavar="N")
    parser.add_argument("--trace", type=Path, help="a CSV file of tasks, in place of the mixes")
    parser.add_argument("--requests", choices=REQUESTS, action="append", help="only these")
    parser.add_argument(
        "--cases", choices=CASES, nargs="*", help="busy clusters of 16 GPUs, in place of the mixes"
    )
    options = parser.parse_args()
    seeds, gpus, cases = range(1, options.seeds + 1), options.gpus, {}
    if options.cases is not None:
        if options.trace or options.requests or gpus != parser.get_default("gpus"):
            parser.error("each case has its own jobs and GPUs, so give only --seeds and --days")
        print_cases(options.cases or CASES, seeds, options.days)
        return
    kinds = options.requests or REQUESTS
    if options.trace:
        try:
            tasks = workloads.from_trace(options.trace)
        except (OSError, ValueError, csv.Error) as error:
            parser.error(f"cannot use {options.trace}: {error}")
        print(f"{len(tasks)} tasks on {gpus} GPUs")
        cases = {("", "trace", kind): [tasks for _ in seeds] for kind in kinds}
    else:
        for load, kind, mix in itertools.product((0.6, 0.75), kinds, MIXES):
            cases[f"{load:.0%}", mix, kind] = [
                workloads.drawn(seed, MIXES[mix], load, gpus, options.days * 86400)
                for seed in seeds
            ]
    print(HEADING)
    with ProcessPoolExecutor() as pool:
        runs = {
            case: [pool.submit(compare, t, case[2], seed, gpus) for seed, t in enumerate(each, 1)]
            for case, each in cases.items()
        }
        for case, futures in runs.items():
            print_row(*case, [future.result() for future in futures])


if __name__ == "__main__":
    main()
