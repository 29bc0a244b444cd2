"""Warnings for the keys in a job's meta that do not do what their author meant."""

import difflib
from collections.abc import Iterator

from nomad_gpu.cluster.explain.finding import quoted
from nomad_gpu.cluster.job import Job
from nomad_gpu.cluster.teams.settings import LIMIT, WEIGHT
from nomad_gpu.core.job_terms import ALL_OR_NOTHING, MOVABLE, unreadable_keys
from nomad_gpu.core.run_limits import IDLE_LIMIT, TIME_LIMIT
from nomad_gpu.errors import Problem

_COUNTS_AS = {MOVABLE: "false", ALL_OR_NOTHING: "true"}
_JOB_KEYS, _TEAM_KEYS = (MOVABLE, ALL_OR_NOTHING, TIME_LIMIT, IDLE_LIMIT), (LIMIT, WEIGHT)
_ALIKE = 0.9  # as a slip of the pen is, and a key of the user's own is not


def meta_problems(job: Job) -> Iterator[Problem]:
    for key in unreadable_keys(job.meta):
        cause = f'{key} = {quoted(job.meta[key])} cannot be read, and counts as "{_COUNTS_AS[key]}"'
        yield Problem(cause, 'set it to "true" or "false"')
    for group in job.groups:
        for key in sorted(group.meta_keys.intersection(_JOB_KEYS)):
            cause = f"{key} has no effect in the meta of group {quoted(group.name)} or its tasks"
            yield Problem(cause, "put it in the job's own meta block")
    everywhere = set(job.meta).union(*(group.meta_keys for group in job.groups))
    for key in sorted(everywhere.difference(_JOB_KEYS)):
        if key in _TEAM_KEYS:
            yield Problem(f"{key} has no effect in a job", "put it in the namespace's meta")
        elif meant := difflib.get_close_matches(key.replace("-", "_"), _JOB_KEYS, 1, _ALIKE):
            yield Problem(f"the meta key {quoted(key)} has no effect", f"spell it {meant[0]}")
    if job.terms.all_or_nothing and not any(group.is_labelled for group in job.groups):
        cause = f"{ALL_OR_NOTHING} holds no part back, since no group's devices all have a label"
        yield Problem(cause, 'give them one of the job\'s own, as in device "nvidia/gpu@train"')
