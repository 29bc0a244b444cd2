"""The result of one of `doctor`'s checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from nomad_gpu.errors import Problem


class Result(Enum):
    """How a check came out. Only FAIL makes `doctor` exit with 1."""

    OK = "ok"
    SKIP = "skip"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True)
class Check:
    """What was found about one topic, and what to do. The field names are `--json` output."""

    name: str
    result: Result
    finding: str
    fix: str = ""


def failed(name: str, problem: Problem, usual_fix: str = "") -> Check:
    """A failed check. `usual_fix` is for a problem that brings none of its own."""
    return Check(name, Result.FAIL, problem.cause, problem.fix or usual_fix)


def warned(name: str, problem: Problem) -> Check:
    return Check(name, Result.WARN, problem.cause, problem.fix)


def each_or_ok(name: str, problems: Sequence[Problem], otherwise: str) -> Iterator[Check]:
    """A failed check for each problem, or one that passed, with `otherwise` as its finding."""
    yield from (failed(name, problem) for problem in problems)
    if not problems:
        yield Check(name, Result.OK, otherwise)
