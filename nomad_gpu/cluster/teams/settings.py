"""A team's settings, which are in its namespace's meta."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from nomad_gpu.errors import Problem
from nomad_gpu.text import cut_short

LIMIT, WEIGHT = "gpu_limit", "gpu_weight"  # the keys

_LARGEST = 1e6


class Team(NamedTuple):
    """The settings of one namespace."""

    weight: float = 1.0
    limit: float | None = None  # in cards
    weight_problem: Problem | None = None  # with its meta, like the next
    limit_problem: Problem | None = None

    @property
    def problems(self) -> list[Problem]:
        return [each for each in (self.weight_problem, self.limit_problem) if each]


def team_of(namespace: str, meta: Mapping[str, str]) -> Team:
    """A namespace's settings. A limit that cannot be read is 0, so that none is ever exceeded."""
    weight, limit = _number(meta, WEIGHT), _number(meta, LIMIT)
    weight_problem = limit_problem = None

    def problem(key: str, meanwhile: str, allowed: str) -> Problem:
        cause = f'namespace {namespace} has {key} = "{cut_short(meta[key])}", which counts as'
        return Problem(f"{cause} {meanwhile}", f"set it in the namespace's meta to {allowed}")

    if weight is not None and not 1 / _LARGEST <= weight <= _LARGEST:
        weight_problem = problem(WEIGHT, "1", 'a number above 0, such as "2"')
        weight = None
    if limit is not None and not 0 <= limit <= _LARGEST:
        limit_problem = problem(LIMIT, "0", 'a number of GPUs, such as "4" or "0.5"')
        limit = 0.0
    return Team(weight or 1.0, limit, weight_problem, limit_problem)


def _number(meta: Mapping[str, str], key: str) -> float | None:
    """The key's value: None if it is not set, and NaN if it is no number."""
    text = meta.get(key, "").strip()
    try:
        return float(text) if text else None
    except ValueError:
        return math.nan
