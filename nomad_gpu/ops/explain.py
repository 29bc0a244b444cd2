"""Joins our reading of a job's `device` blocks with the scheduler's own verdict."""

from dataclasses import dataclass

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.explain import GroupVerdict, explain
from nomad_gpu.core.explain.job import Job
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.access import hidden_allocations
from nomad_gpu.nomad.cluster import read_hosts
from nomad_gpu.nomad.http import NomadHttp


@dataclass(frozen=True)
class Explanation:
    job: Job
    groups: list[GroupVerdict]
    failures: dict[str, list[str]]  # the scheduler's reasons, by group
    despite: str  # how Nomad would place it even without free devices
    notes: list[str]

    @property
    def devices_fit(self) -> bool:
        return all(group.room == group.needed for group in self.groups)

    @property
    def placeable(self) -> bool:
        return not self.failures and bool(self.devices_fit or self.despite)


def explain_job(http: NomadHttp, spec: jobs.Spec, registered: bool) -> Explanation:
    job = jobs.translated(spec)
    waiting = registered and not spec.get("Stop")

    def stays(holder: Allocation) -> bool:
        """A new version of a job takes over its own devices."""
        return waiting or (holder.namespace, holder.job) != (job.namespace, job.id)

    hosts = read_hosts(http, any(group.constraints for group in job.groups), stays)
    placed = jobs.placed(http, job)
    groups = explain(job, hosts, placed if waiting else {})
    notes = hidden_allocations(http)
    if job.runs_everywhere:  # to the scheduler, each node without the device is a failure
        return Explanation(job, groups, {}, "", notes)
    try:
        failures, preempts = jobs.plan(http, spec)
        kept = all(placed[group.name] >= group.count for group in job.groups if group.asks)
        despite = "by preempting other jobs" if preempts else "where it runs now" * kept
        return Explanation(job, groups, failures, despite, notes)
    except NomadError as error:
        if error.status is None:
            raise
        if error.status != 403:
            raise RefusedError(f"Nomad refuses the job: {str(error).partition(': ')[2]}") from None
    if waiting:
        return Explanation(job, groups, jobs.recorded_failures(http, job), "", notes)
    notes.append("CPU, memory and ports were not checked, as the token may not plan jobs")
    return Explanation(job, groups, {}, "", notes)
