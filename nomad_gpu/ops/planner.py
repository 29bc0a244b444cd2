"""Works out what a re-partition would do, touching nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.layout import Request, kept_devices, solve
from nomad_gpu.core.selection import ALL, select, words_of
from nomad_gpu.core.steps import steps_towards
from nomad_gpu.errors import DriverError, RefusedError
from nomad_gpu.model import Gpu, Layout, Process, Profile, Scan
from nomad_gpu.nomad.processes import allocation_of, describe_process
from nomad_gpu.nvidia import host, mps
from nomad_gpu.nvidia.scan import open_and_scan
from nomad_gpu.nvidia.session import Session
from nomad_gpu.ops.drain import Reach, reach
from nomad_gpu.ops.mover import users_of
from nomad_gpu.ops.site import Site

# Given the GPUs, the request for each that should change, by UUID.
Chooser = Callable[[Sequence[Gpu]], Mapping[str, Request]]


@dataclass(frozen=True)
class MigGpu:
    gpu: Gpu
    profiles: Sequence[Profile]
    processes: Sequence[Process]


@dataclass(frozen=True)
class GpuPlan:
    gpu: Gpu
    profiles: Sequence[Profile]
    target: Layout
    kept: frozenset[str]
    leaving: frozenset[str]  # the UUIDs of the devices that go
    moving: Sequence[Allocation]
    obstacles: Sequence[str]  # processes on those devices that no move will end
    holders: Sequence[str]  # others that have it open, which blocks a mode change on Ampere
    at_risk: Sequence[Allocation]  # on kept instances, which they know by an index that may shift

    @property
    def changes(self) -> bool:
        return bool(steps_towards(self.gpu, self.target))


@dataclass(frozen=True)
class Plan:
    gpus: Sequence[GpuPlan]
    nomad: Reach


def by_selection(site: Site, words: Sequence[str], request: Request) -> Chooser:
    """`all` leaves out GPUs without MIG, and ignored ones."""

    def choose(gpus: Sequence[Gpu]) -> dict[str, Request]:
        chosen = select(gpus, words)
        if ALL in words_of(words):
            chosen = [
                g for g in chosen if g.mig_capable and g.uuid not in site.config.ignored_gpu_ids
            ]
        return {gpu.uuid: request for gpu in chosen}

    return choose


def read_tables(site: Site, choose: Chooser) -> tuple[Scan, list[tuple[MigGpu, Request]]]:
    session, scan = open_and_scan()
    if session is None:
        raise DriverError(str(scan.outage))
    with session:
        cards = {card.gpu.uuid: card for card in site.seen(scan).cards}
        requests = choose([card.gpu for card in cards.values()])
        if not requests:
            raise RefusedError("that matches no GPU here that supports MIG")
        for uuid in requests:
            if problem := cards[uuid].problem:
                raise DriverError(f"GPU {cards[uuid].gpu.index} cannot be read: {problem}")
        chosen = [gpu for gpu in scan.gpus if gpu.uuid in requests]
        return scan, [
            (_read(session, gpu, requests[gpu.uuid]), requests[gpu.uuid]) for gpu in chosen
        ]


def _read(session: Session, gpu: Gpu, request: Request) -> MigGpu:
    if not gpu.mig_capable:
        if request is not None:
            raise RefusedError(f"GPU {gpu.index} ({gpu.name}) does not support MIG")
        return MigGpu(gpu, (), ())
    if not gpu.partitions_known:
        raise RefusedError(
            f"the driver will not list the instances of GPU {gpu.index}; run as root"
        )
    try:
        profiles = session.profiles(gpu.index)
    except DriverError as error:
        fix = "" if gpu.mig_enabled else f", or turn MIG on first: nvidia-smi -i {gpu.index} -mig 1"
        raise DriverError(
            f"cannot list the MIG profiles of GPU {gpu.index}: {error}. Run as root{fix}"
        ) from None
    return MigGpu(gpu, profiles, session.processes(gpu.index))


def make_plan(site: Site, choose: Chooser) -> Plan:
    scan, tables = read_tables(site, choose)
    memory = site.seen(scan)
    for table, request in tables:
        solve(table.gpu, table.profiles, request, ())  # refuse before waiting on Nomad
    nomad = reach(site, memory)
    users = users_of(nomad.node, memory.uuids_of(memory.gpus)) if nomad.node else []
    plans = []
    for table, request in tables:
        gpu = table.gpu
        busy = {grant.uuid for user in users for grant in user.grants}
        busy |= {process.device for process in table.processes}
        target = solve(gpu, table.profiles, request, busy)
        kept = kept_devices(gpu, target, busy)
        leaving = frozenset(device.uuid for device in gpu.devices) - kept
        moving = [user for user in users if user.uses(leaving)]
        pids = [process.pid for process in table.processes if process.device in leaving]
        needs_reset = gpu.is_ampere and gpu.mig_enabled != (target is not None)
        holders = _foreign(site, host.pids_holding(gpu), moving) if needs_reset else []
        may_shift = site.config.hands_out_indexes and steps_towards(gpu, target)
        at_risk = [user for user in users if may_shift and user.uses(kept) and user not in moving]
        obstacles = _foreign(site, pids, moving)
        plans.append(
            GpuPlan(gpu, table.profiles, target, kept, leaving, moving, obstacles, holders, at_risk)
        )
    # With no device to remove, no allocation can be affected.
    return Plan(plans, nomad if any(plan.leaving for plan in plans) else Reach(None))


def _foreign(site: Site, pids: Iterable[int], moving: Sequence[Allocation]) -> list[str]:
    """The processes that neither a move nor the plugin will end."""
    daemons, ids = mps.root_folder(site.config.state_dir), {user.id for user in moving}
    return [
        describe_process(pid)
        for pid in pids
        if not (allocation_of(pid) in ids or mps.is_ours(pid, daemons) or host.gives_way(pid))
    ]
