"""One line of the doctor's report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum


class Result(Enum):
    OK = "ok"
    SKIP = "skip"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True)
class Check:
    name: str
    result: Result
    finding: str
    fix: str = ""


def failed(name: str, message: str, fix: str = "") -> Check:
    """From a message that has its fix after a semicolon. `fix` is for one that has none."""
    finding, _, own_fix = message.partition("; ")
    return Check(name, Result.FAIL, finding, own_fix or fix)


def warned(name: str, message: str) -> Check:
    """From a message that has its fix after a semicolon."""
    return replace(failed(name, message), result=Result.WARN)


def each_or_ok(name: str, problems: Sequence[str], otherwise: str) -> Iterator[Check]:
    yield from (failed(name, problem) for problem in problems)
    if not problems:
        yield Check(name, Result.OK, otherwise)
