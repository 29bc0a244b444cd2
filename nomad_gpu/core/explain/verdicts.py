"""Says whether a job's `device` blocks can be met, and if not, why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nomad_gpu.core.explain.causes import causes, occupied
from nomad_gpu.core.explain.finding import Finding
from nomad_gpu.core.explain.pitfalls import pitfalls
from nomad_gpu.core.scheduling import placement
from nomad_gpu.core.scheduling.cluster import Host, Pool
from nomad_gpu.core.scheduling.job import DeviceRequest, Job, TaskGroup


@dataclass(frozen=True)
class Fit:
    node: str
    group: str
    free: int
    total: int


@dataclass(frozen=True)
class RequestVerdict:
    task: str
    ask: DeviceRequest
    fits: list[Fit]
    findings: list[Finding]


@dataclass(frozen=True)
class GroupVerdict:
    name: str
    needed: int  # allocations still to place
    room: int  # how many of them the devices allow
    asks: list[RequestVerdict]
    findings: list[Finding]
    warnings: list[tuple[str, Finding]]  # with the task


def explain(job: Job, hosts: Sequence[Host], needed: Mapping[str, int]) -> list[GroupVerdict]:
    """`needed` is how many allocations of each group are to be placed."""
    taken: placement.Taken = set()
    pools = [pool for host in hosts for pool in host.pools]

    def choice(group: TaskGroup) -> int:
        return min((sum(fit.free for fit in _fits(ask, pools)) for ask in group.asks), default=0)

    # Those with the least choice go first, or another could take their only device.
    ordered = sorted(job.groups, key=choice)
    verdicts = {each.name: _judge(job, each, hosts, needed[each.name], taken) for each in ordered}
    return [verdicts[group.name] for group in job.groups]


def _judge(
    job: Job, group: TaskGroup, hosts: Sequence[Host], needed: int, taken: placement.Taken
) -> GroupVerdict:
    excluded = {host: why for host in hosts if (why := placement.why_excluded(host, job, group))}
    usable = [host for host in hosts if host not in excluded]
    pools = [pool for host in usable for pool in host.pools]
    apart = any(r.operator == "distinct_hosts" and r.right != "false" for r in group.constraints)
    room = (
        placement.place(group, usable, needed, 1 if apart else needed, taken)
        if group.asks
        else needed
    )
    asks = [
        RequestVerdict(
            task.name, ask, fits, [] if fits or not needed else causes(ask, pools, excluded)
        )
        for task in group.tasks
        for ask in task.asks
        for fits in [_fits(ask, pools)]
    ]
    findings = []
    if room < needed and all(each.fits for each in asks):
        if room:
            problem = f"There are free devices for only {room} of its {needed} allocations."
        else:
            problem = "Each block fits alone, but no node has room for all that the job asks for."
        findings.append(occupied(min(asks, key=_spare).ask, pools, problem))
    warnings = [(task.name, each) for task in group.tasks for each in pitfalls(task, pools)]
    return GroupVerdict(group.name, needed, room, asks, findings, warnings)


def _fits(ask: DeviceRequest, pools: Sequence[Pool]) -> list[Fit]:
    return [
        Fit(pool.node, pool.full_name, free, len(pool.slots))
        for pool in placement.matching(pools, ask)
        if (free := len(placement.free_slots(pool, ask))) >= ask.count > 0
    ]


def _spare(verdict: RequestVerdict) -> int:
    return sum(fit.free // verdict.ask.count for fit in verdict.fits)
