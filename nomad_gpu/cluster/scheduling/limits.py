"""The limits within which a job is judged, so that no job can hold up the judging of the others.

The planner tries each different `device` block on each node, and the servers are asked about each
constraint on a node's attributes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from nomad_gpu.cluster.job import Constraint, TaskGroup
from nomad_gpu.core.allocations import with_namespace
from nomad_gpu.errors import Problem, RefusedError
from nomad_gpu.text import cut_short

MOST_BLOCKS_IN_A_GROUP, MOST_DIFFERENT_BLOCKS, MOST_BLOCKS = 64, 8, 256
MOST_RULES = 100  # different constraints and affinities
MOST_CHARACTERS = 100_000  # in all of those


class UnjudgedError(RefusedError):
    """One job, node or report is past a limit or cannot be read. The others are not affected.

    `may_pass` says that another try may work with nothing put right.
    """

    def __init__(self, cause: str, *, fix: str = "", may_pass: bool = False) -> None:
        super().__init__(cause, fix=fix)
        self.may_pass = may_pass


@dataclass(frozen=True)
class Unjudged:
    """A job that waits, and that is past a limit or cannot be read."""

    namespace: str
    job: str
    problem: Problem

    def __str__(self) -> str:
        name = cut_short(with_namespace(self.namespace, self.job))
        return f'the waiting job "{name}" was not judged, as {self.problem}'


def require_within_limits(groups: Sequence[TaskGroup]) -> None:
    """Raises UnjudgedError if those of a job's groups that ask for GPUs cannot be judged."""
    groups = [group for group in groups if group.requests]
    if key := next((group.unknown_key for group in groups if group.unknown_key), ""):
        cause = f'a device block has the key "{cut_short(key)}", which this release does not know'
        raise UnjudgedError(cause, fix="remove that key, or upgrade nomad-gpu")
    blocks = max((len(group.requests) for group in groups), default=0)
    _require(blocks, MOST_BLOCKS_IN_A_GROUP, "device blocks in one group", "split the group")
    different = max((len(set(group.requests)) for group in groups), default=0)
    fix = "split the group, or make its blocks alike"
    _require(different, MOST_DIFFERENT_BLOCKS, "different device blocks in one group", fix)
    in_all = sum(len(group.requests) for group in groups)
    _require(in_all, MOST_BLOCKS, "device blocks", "split the job, or give its groups a count")
    rules = {rule for group in groups for rule in _rules_of(group)}
    fix = "merge them, as with set_contains_any or regexp"
    _require(len(rules), MOST_RULES, "different constraints and affinities", fix)
    characters = sum(len(rule.left) + len(rule.right) for rule in rules)
    fix = "put the nodes in a node pool or a class, and name that"
    _require(characters, MOST_CHARACTERS, "characters in its constraints and affinities", fix)


def _rules_of(group: TaskGroup) -> list[Constraint]:
    rules = list(group.node_rules)
    for request in group.requests:
        rules += [*request.constraints, *(each.rule for each in request.affinities)]
    return rules


def _require(count: int, most: int, what: str, fix: str) -> None:
    if count > most:
        raise UnjudgedError(f"it has {count:,} {what}, and the limit is {most:,}", fix=fix)
