"""The explanation of a job: our reading of its `device` blocks, and the scheduler's verdict."""

from dataclasses import dataclass

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.explain.verdicts import GroupVerdict, explain
from nomad_gpu.core.scheduling.job import Job
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.acl import hidden_allocations
from nomad_gpu.nomad.cluster import read_hosts
from nomad_gpu.nomad.http import NomadHttp


@dataclass(frozen=True)
class Explanation:
    """Whether a job can be placed, and why, group by group."""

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
    as_it_runs = registered and not spec.get("Stop")
    placed, notes = jobs.placed(http, job), hidden_allocations(http)
    if (plan := _plan(http, spec)) is None:
        plan = jobs.Plan(jobs.recorded_failures(http, job) if as_it_runs else {})
        if not as_it_runs:
            notes.append("CPU, memory and ports were not checked, as the token may not plan jobs")
    wanted = {group.name: 1 if job.runs_everywhere else group.count for group in job.groups}
    met = {name for name, count in wanted.items() if placed[name] + plan.placements[name] >= count}
    # To the scheduler, a system job fails on every node that it does not run on.
    failures = {
        g: why for g, why in plan.failures.items() if not (job.runs_everywhere and g in met)
    }

    def needed(group: str) -> int:
        """How many allocations of the group must find devices."""
        if plan.canaries[group]:
            return plan.canaries[group]
        short = wanted[group] - placed[group] if as_it_runs else wanted[group]
        if short > 0:
            return short
        return 1 if group in failures else 0

    def stays(holder: Allocation) -> bool:
        """Whether it keeps its devices. A job's new version takes them, unless it has canaries."""
        own = (holder.namespace, holder.job) == (job.namespace, job.id)
        return not own or as_it_runs or holder.group in plan.canaries

    hosts = read_hosts(http, any(group.constraints for group in job.groups), stays)
    groups = explain(job, hosts, {name: needed(name) for name in wanted})
    despite = ""
    if met == wanted.keys():
        despite = "by preempting other jobs" if plan.preempts else "as Nomad's own plan shows"
    return Explanation(job, groups, failures, despite, notes)


def _plan(http: NomadHttp, spec: jobs.Spec) -> jobs.Plan | None:
    """The scheduler's plan, or None if the token may not plan."""
    try:
        return jobs.plan(http, spec)
    except NomadError as error:
        if error.status is None:
            raise
        if error.status != 403:
            raise RefusedError(f"Nomad refuses the job: {error.answer}") from None
    return None
