"""The checks and the clean-up of `uninstall`, before a return to HashiCorp's plugin."""

from nomad_gpu.agent.config import PluginBlock
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.offers.groups import set_in
from nomad_gpu.core.records import Observed
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MIG_TYPE, is_ignored
from nomad_gpu.core.sized_types import sized_type
from nomad_gpu.errors import DriverError, NomadError, RefusedError
from nomad_gpu.nvidia.mps_control import Daemon
from nomad_gpu.waiting import SHORT_OUTAGE, wait_for
from nomad_gpu.workflows import mps
from nomad_gpu.workflows.local_node import LocalNode

_MPS_WAIT = 60.0
_SHARING = "holds a share, and its GPU would also be given whole to another job"
_REGROUPED = "has a GPU in a group made by group_by, so that GPU would be given out again"
_RETYPED = f'holds a "{MIG_TYPE}" instance, which would also be given to another job as "gpu"'
_MADE_TO_ORDER = "holds a sized or labelled device, whose GPU would also be given to another job"
_HASHICORP_KEYS = ("enabled", "ignored_gpu_ids", "fingerprint_period")


def foreign_keys(block: PluginBlock | None) -> list[str]:
    keys = block.config if block and isinstance(block.config, dict) else ()
    return [key for key in keys if key not in _HASHICORP_KEYS]


def hazards(local: LocalNode) -> list[str]:
    """What HashiCorp's plugin would get wrong on this node."""
    try:
        observed = local.current_gpus()
    except DriverError:
        observed = Observed()
    intent, found = local.store.read_intent(), []
    for gpu in observed.gpus:
        uuids = [device.uuid for device in gpu.devices if not is_ignored(device, local.config)]
        reasons = [f"faulty ({fault.reason})" for fault in observed.health.of(gpu)]
        if cordon := intent.cordons.get(gpu.uuid):
            reasons.append(f"cordoned ({cordon.why})")
        if reasons and uuids:
            found.append(
                f"GPU {gpu.index} is {' and '.join(reasons)}, and would be offered as healthy; "
                f"add {', '.join(uuids)} to ignored_gpu_ids"
            )
        if gpu.uuid in local.config.ignored_gpu_ids and gpu.mig_devices:
            found.append(
                f"GPU {gpu.index} is ignored, but its instances would be offered; add "
                f"{', '.join(mig.uuid for mig in gpu.mig_devices)} to ignored_gpu_ids"
            )
        if gpu.mig_enabled and gpu.uuid in intent.layouts and local.config.mig_restore:
            found.append(
                f"the MIG layout of GPU {gpu.index} would not be made again after a reboot; "
                "save it for mig-parted with `nomad-gpu mig export`"
            )
    return found + _share_hazards(local, observed)


def _share_hazards(local: LocalNode, observed: Observed) -> list[str]:
    is_renamed = any(
        known.has_mig_type or known.set_name or known.is_named
        for known in observed.schemes.values()
    )
    if not (observed.shared or local.config.share or is_renamed):
        return []
    nomad, holders = local.check_nomad_access(observed, SHORT_OUTAGE), []
    problem = nomad.problem
    try:
        holders = nomad.holders()
    except NomadError as error:
        problem = str(error)
    found = [
        f"{each} {why}; stop the job, or drain the GPU"
        for each in holders
        if (why := _why_not_counted(each))
    ]
    if problem:
        found.append(f"jobs may hold shares, but Nomad cannot say which: {problem}")
    return found


def _why_not_counted(allocation: Allocation) -> str:
    """Why Nomad would not count an allocation against the devices of HashiCorp's plugin."""
    types = {grant.type for grant in allocation.grants} - {EXCLUSIVE}
    if any(map(sized_type, types)):
        return _MADE_TO_ORDER
    if types:
        return _RETYPED if MIG_TYPE in types else _SHARING
    return _REGROUPED if any(set_in(grant.group) for grant in allocation.grants) else ""


def require_idle_mps(local: LocalNode) -> None:
    state_dir = local.config.state_dir
    for record in mps.records(state_dir).values():
        if (daemon := Daemon(state_dir, record.device)).is_running() and daemon.has_clients():
            raise RefusedError(
                f"stopping MPS on GPU {record.gpu.index} would kill its clients, so nothing was "
                "changed",
                fix=f"run `nomad-gpu drain {record.gpu.index}` first",
            )


def stop_mps(local: LocalNode) -> int:
    """Stops every MPS daemon, and returns how many there were.

    A running plugin is asked to do it, since it would start them again otherwise.
    """
    state_dir, status = local.config.state_dir, local.store.read_status()
    if not (count := len(mps.records(state_dir))) or status is None:
        return len(mps.stop_all(state_dir, lambda record: True))
    with local.store.edit_intent() as intent:
        intent.retired = status.started
    if not wait_for(lambda: not mps.records(state_dir), _MPS_WAIT, pause=0.1):
        with local.store.edit_intent() as intent:
            intent.retired = ""
        raise RefusedError("MPS does not stop, so the launcher stays", fix="see `nomad-gpu doctor`")
    return count
