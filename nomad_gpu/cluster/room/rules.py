"""The rules for whose work may be stopped for a waiting job.

The planner chooses by them, and the node where the work runs checks by them again. Each returns
what speaks against the stop, as the end of a sentence about the allocation, or else nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nomad_gpu.cluster.job import Ask, Job
from nomad_gpu.core.allocations import Allocation, GroupKey
from nomad_gpu.core.job_terms import MOVABLE, JobTerms
from nomad_gpu.text import span

PRIORITY_GAP = 10  # as in Nomad's own preemption


@dataclass(frozen=True)
class Running:
    """What is known of the jobs that hold GPUs. One that is missing here is left alone."""

    terms: Mapping[tuple[str, str], JobTerms] = field(default_factory=dict)  # by namespace and id
    # For each service's group, the ask for the replacement of one of its allocations.
    replacements: Mapping[GroupKey, Ask] = field(default_factory=dict)

    def terms_of(self, allocation: Allocation) -> JobTerms | None:
        return self.terms.get((allocation.namespace, allocation.job))


def why_never_stopped(allocation: Allocation, terms: JobTerms | None, waiting: Job) -> str:
    """Why an allocation is neither moved nor preempted for a job, whatever else holds."""
    if terms is None:
        return "is of a job that could not be read"
    if terms.movable is False:
        return f'has {MOVABLE} = "false"'
    if allocation.kind not in ("service", "batch"):
        return f"is of a {allocation.kind} job"
    if allocation.group_key[:2] == (waiting.namespace, waiting.id):
        return "is of the same job"
    return ""


def why_not_moved(allocation: Allocation, terms: JobTerms, others_up: int, is_asked: bool) -> str:
    """Why it is not moved. `is_asked`: an operator has agreed to its being down meanwhile."""
    if allocation.kind != "service":
        return "is batch work, which would have to start again"
    if terms.all_or_nothing:
        return "is part of a job that needs all its parts"
    if not (others_up or terms.movable or is_asked):
        return "would be down while it moves"
    return ""


def why_too_young(ran_for: float, min_run_time: float) -> str:
    return f"has run for less than {span(min_run_time)}" if ran_for < min_run_time else ""


def is_outranked(terms: JobTerms, waiting: Job) -> bool:
    """Whether a job's priority is far enough below the waiting one's for it to be preempted."""
    return terms.priority <= waiting.priority - PRIORITY_GAP


def may_yield_to_team(allocation: Allocation, terms: JobTerms, waiting: Job) -> bool:
    """Whether it may be preempted for another team's job, if the teams' shares call for that."""
    return allocation.namespace != waiting.namespace and terms.priority <= waiting.priority
