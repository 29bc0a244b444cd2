"""Warnings for the keys in a job's meta that do not do what their author meant."""

from collections.abc import Iterator

from nomad_gpu.cluster.explain.finding import quoted
from nomad_gpu.cluster.job import Job
from nomad_gpu.core.job_terms import ALL_OR_NOTHING, MOVABLE, unreadable_keys
from nomad_gpu.errors import Problem

_COUNTS_AS = {MOVABLE: "false", ALL_OR_NOTHING: "true"}


def meta_problems(job: Job) -> Iterator[Problem]:
    for key in unreadable_keys(job.meta):
        cause = f'{key} = {quoted(job.meta[key])} cannot be read, and counts as "{_COUNTS_AS[key]}"'
        yield Problem(cause, 'set it to "true" or "false"')
    for group in job.groups:
        for key in sorted(group.meta_keys & _COUNTS_AS.keys()):
            cause = f"{key} has no effect in the meta of group {quoted(group.name)} or its tasks"
            yield Problem(cause, "put it in the job's own meta block")
    if job.terms.all_or_nothing and not any(group.is_labelled for group in job.groups):
        cause = f"{ALL_OR_NOTHING} holds no part back, since no group's devices all have a label"
        yield Problem(cause, 'give them one of the job\'s own, as in device "nvidia/gpu@train"')
