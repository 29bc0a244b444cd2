"""Works out what a re-partition would do, touching nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.deadline import Deadline
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.remote.previews import GpuName, LayoutChange, Preview, move_of, moves_of
from nomad_gpu.cluster.scheduling import future
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.health.cautions import OLDEST_FOR_LAYOUTS, too_old
from nomad_gpu.core.mig.layout import LayoutRequest, kept_devices, solve
from nomad_gpu.core.mig.renumbering import given_by_index, held_by_index, renumbered
from nomad_gpu.core.mig.steps import SetMode, steps_towards
from nomad_gpu.core.records import Observed
from nomad_gpu.errors import DriverError, NoDriverError, NoMatchError, RefusedError
from nomad_gpu.model import Gpu, Layout, Process, Profile
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nvidia import mps_control, open_gpus
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.nvidia.session import Session
from nomad_gpu.processes import allocation_of, describe_process
from nomad_gpu.workflows.cluster.forecaster import Forecaster, Forecasts, first_look
from nomad_gpu.workflows.local_node import LocalNode, NomadAccessResult

# Given the GPUs, the request for each that should change, by UUID.
Chooser = Callable[[Sequence[Gpu]], Mapping[str, LayoutRequest]]

_UNASKED = NomadAccessResult(None)


@dataclass(frozen=True)
class MigGpu:
    """A GPU as it is now, with the layout that is asked of it, its profiles and its processes."""

    gpu: Gpu
    request: LayoutRequest
    profiles: Sequence[Profile] = ()
    processes: Sequence[Process] = ()


@dataclass(frozen=True)
class GpuPlan:
    """What a re-partition would do to one GPU, and what stands in its way."""

    gpu: Gpu
    target: Layout
    kept: frozenset[str]  # the UUIDs of the devices that stay
    # Those that are emptied: all that go, and any that a task knows by an index which may shift.
    leaving: frozenset[str]
    profiles: Sequence[Profile] = ()
    renumbered: frozenset[str] = frozenset()  # those that stay, but may get another index
    moving: Sequence[Allocation] = ()
    obstacles: Sequence[str] = ()  # processes on the devices that go, which no move will end
    open_by: Sequence[str] = ()  # others that have it open, which blocks a mode change on Ampere

    @property
    def changes(self) -> bool:
        return bool(steps_towards(self.gpu, self.target))

    @property
    def changes_mode(self) -> bool:
        return any(isinstance(step, SetMode) for step in steps_towards(self.gpu, self.target))

    def preview(self, forecasts: Forecasts) -> LayoutChange:
        ends = (start + each.size for each in self.profiles for start in each.starts)
        going = self.leaving - self.kept
        return LayoutChange(
            GpuName(self.gpu.index, self.gpu.uuid),
            str(self.gpu.name),
            before=self.gpu.layout,
            after=self.target,
            units=max(ends, default=1),
            changes=self.changes,
            kept=sorted(self.kept),
            moves=[move_of(each, forecasts.get(each.id)) for each in self.moving],
            may_move=[move_of(each, None) for each in self.moving if not each.uses(going)],
            in_the_way=list(dict.fromkeys([*self.obstacles, *self.open_by])),
        )


@dataclass(frozen=True)
class MigPlan:
    """What a re-partition would do to all of its GPUs."""

    gpus: Sequence[GpuPlan]
    nomad: NomadAccessResult
    forecaster: Forecaster | None = None
    forecasts: Forecasts = field(default_factory=dict)  # for each allocation that moves

    def preview(self) -> Preview:
        layouts = [each.preview(self.forecasts) for each in self.gpus]
        gpus, moves = [each.gpu for each in layouts], moves_of(self.forecasts)
        return Preview(gpus, moves=moves, nomad_problem=self.nomad.problem, layouts=layouts)

    def require_possible(self, force: bool) -> None:
        """Refuses a change that could not happen."""
        self.nomad.require_all(force)
        for each in self.gpus:
            if each.obstacles:
                raise in_use(f"GPU {each.gpu.index}", each.obstacles)
            if each.open_by and each.moving and not force:
                raise in_use(f"GPU {each.gpu.index}", each.open_by)


def in_use(subject: str, processes: Sequence[str]) -> RefusedError:
    cause = f"{subject} is in use by {', '.join(processes)}"
    return RefusedError(cause, fix="end that, and run this again")


def read_tables(local: LocalNode, choose: Chooser) -> tuple[Observed, list[MigGpu]]:
    """The node's GPUs, and the chosen ones as they are now. Those are opened even if drained."""
    observed, scan = local.scan()
    if scan.outage:
        kind = DriverError if observed.cards else NoDriverError
        raise kind(scan.outage.cause, fix=scan.outage.fix)
    requests = choose(observed.listed)
    if not requests:
        raise NoMatchError("that matches no GPU here that supports MIG")
    cards = [card for card in observed.cards if card.gpu.uuid in requests]
    for card in cards:
        if card.problem:
            raise DriverError(f"{card.name} cannot be read: {card.problem}")
    with open_only([card.gpu for card in cards]) as session:
        gpus = [session.find(card.gpu) for card in cards]
        tables = [_read(session, gpu, requests[gpu.uuid]) for gpu in gpus]
    parents = {mig.uuid: gpu.uuid for gpu in gpus for mig in gpu.mig_devices}
    return replace(observed, parents=observed.parents | parents), tables


def _read(session: Session, gpu: Gpu, request: LayoutRequest) -> MigGpu:
    if gpu.mig_capable:
        return MigGpu(gpu, request, read_profiles(session, gpu), session.processes(gpu.uuid))
    if request is not None:
        raise RefusedError(f"GPU {gpu.index} ({gpu.name}) does not support MIG")
    return MigGpu(gpu, request)


def read_profiles(session: Session, gpu: Gpu) -> list[Profile]:
    """The profiles of a GPU that has MIG. It raises if the GPU's layout cannot be worked with."""
    if reason := too_old(gpu, OLDEST_FOR_LAYOUTS, "working with MIG layouts"):
        raise RefusedError(reason, fix="upgrade it")
    if gpu.vitals.reset_required:
        raise RefusedError(
            f"GPU {gpu.index} needs a reset first", fix=f"run `nomad-gpu reset {gpu.index}`"
        )
    if gpu.mode_guessed:
        raise DriverError(
            f"the driver does not say whether GPU {gpu.index} has MIG on", fix="see dmesg"
        )
    if not gpu.partitions_known:
        raise RefusedError(
            f"the driver will not list the instances of GPU {gpu.index}", fix="run as root"
        )
    try:
        return session.profiles(gpu.uuid)
    except DriverError as error:
        fix = "" if gpu.mig_enabled else f", or turn MIG on first: nvidia-smi -i {gpu.index} -mig 1"
        raise DriverError(
            f"cannot list the MIG profiles of GPU {gpu.index}: {error}. Run as root{fix}"
        ) from None


def make_plan(local: LocalNode, choose: Chooser, seconds: float, deadline: Deadline) -> MigPlan:
    """The plan for the chosen layouts. Transient errors from Nomad are borne for `seconds`."""
    observed, tables = read_tables(local, choose)
    # Solved once before Nomad is asked, so that a refusal or a change of nothing does not wait.
    is_change = [steps_towards(t.gpu, solve(t.gpu, t.profiles, t.request, ())) for t in tables]
    nomad = local.check_nomad_access(observed, seconds) if any(is_change) else _UNASKED
    users = nomad.users_of(observed.uuids_of(observed.gpus))
    plans = []
    for table in tables:
        gpu = table.gpu
        busy = {grant.uuid for user in users for grant in user.grants}
        busy |= {process.device for process in table.processes}
        target = solve(gpu, table.profiles, table.request, busy)
        kept = kept_devices(gpu, target, busy)
        shifting = renumbered(gpu, table.profiles, target, kept)
        going = frozenset(device.uuid for device in gpu.devices) - kept
        leaving = going | held_by_index(shifting, users, observed.handovers, local.config)
        moving = [user for user in users if user.uses(leaving)]
        pids = [process.pid for process in table.processes if process.device in going]
        needs_reset = gpu.is_ampere and gpu.mig_enabled != (target is not None)
        open_by = in_the_way(local, open_gpus.pids_with_open(gpu), moving) if needs_reset else []
        obstacles = in_the_way(local, pids, moving)
        plans.append(
            GpuPlan(
                gpu, target, kept, leaving, table.profiles, shifting, moving, obstacles, open_by
            )
        )
    # If no device is removed, or renumbered under a task, no job is touched, whatever Nomad says.
    if not any(p.leaving or given_by_index(p.renumbered, observed.handovers) for p in plans):
        return MigPlan(plans, _UNASKED if nomad.problem else nomad)
    if nomad.node is None:
        return MigPlan(plans, nomad)
    forecaster = _forecaster(local, nomad.node, observed, plans)
    stopping = {user.id: user for plan in plans for user in plan.moving if user.stoppable}
    forecasts = first_look(nomad, forecaster, list(stopping.values()), deadline)
    return MigPlan(plans, nomad, forecaster, forecasts)


def _forecaster(
    local: LocalNode, node: NomadNode, observed: Observed, plans: Sequence[GpuPlan]
) -> Forecaster:
    planned = [future.planned_gpu(p.gpu, p.profiles, p.target, p.kept) for p in plans if p.changes]

    def reshaped(host: Node) -> Node:
        return future.with_layouts(host, planned, observed, local.store.read_intent(), local.config)

    doubt = ""
    for plan in plans:
        if plan.changes_mode and plan.gpu.switches_mode_only_at_a_boot:
            doubt = f"GPU {plan.gpu.index} is in a VM, where its new MIG mode may need a reboot"
    leaving = {uuid for plan in plans for uuid in plan.leaving}
    return Forecaster(node, leaving, reshaped, doubt=doubt, holds_mig_lock=True)


def in_the_way(local: LocalNode, pids: Iterable[int], moving: Sequence[Allocation]) -> list[str]:
    """The processes that neither a move nor the plugin will end."""
    daemons, ids = mps_control.root_folder(local.config.state_dir), {user.id for user in moving}
    return [
        describe_process(pid)
        for pid in pids
        if not (
            allocation_of(pid) in ids
            or mps_control.is_ours(pid, daemons)
            or open_gpus.gives_way(pid)
        )
    ]
