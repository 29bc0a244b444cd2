"""Decides whether a device takes new work, and if not, why.

That holds for all of its ids, except that its free shares can be withdrawn singly.
"""

from dataclasses import dataclass, replace

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.core.health.faults import Fault
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.mig.restore import awaits_restore
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import offered_mode
from nomad_gpu.core.sharing.transition import REGROUPING, UNKNOWN_NAME, wanted_mode
from nomad_gpu.model import Device, Gpu

SET_ASIDE = "set aside on demand, to be reshaped or kept for a job that waits"
QUEUE_ONLY = "spare: with queue_only, it is made into what a job asks for under a label"


@dataclass(frozen=True)
class OutOfService:
    """Why a device is unhealthy in the fingerprint, and whether Reserve still hands it out."""

    reason: str
    # The servers hear of this seconds late. Failing what they placed meanwhile on a device that
    # works would cost the job a reschedule attempt; a drain moves it instead.
    honours_placements: bool = False
    is_routine: bool = False  # it is being reshaped or is set aside, and nothing is wrong
    is_spare: bool = False  # only `queue_only` keeps work off it, so a labelled job can have it


def why_out_of_service(
    card: KnownGpu, device: Device, observed: Observed, intent: Intent, config: Config
) -> OutOfService | None:
    faults = faults_in_force(observed, config)
    causes = [OutOfService(f"fault: {fault}") for fault in faults if fault.covers(device)]
    if card.problem and not (causes and _is_a_fault(card)) and not _only_reported(card, config):
        causes.append(OutOfService(card.problem))
    causes += _causes(card, device, intent, config)
    if problem := observed.node_problems.get(device.uuid):
        causes.append(OutOfService(str(problem)))
    if reason := _old_holders_problem(device, observed, config):
        causes.append(OutOfService(reason))
    elif reason := _mps_problem(device, observed, config):
        # Nothing would limit a task that started now, so no placement is honoured. Any other
        # cause is why MPS is not running, and is the better one to show.
        causes = [replace(c, honours_placements=False) for c in causes] or [OutOfService(reason)]
    if withdrawn := _why_device_is_withdrawn(device, observed):
        causes.append(withdrawn)
    if not causes:
        return None
    reason = "; ".join(cause.reason for cause in causes)
    honours = all(cause.honours_placements for cause in causes)
    return OutOfService(reason, honours, all(cause.is_routine for cause in causes))


def faults_in_force(observed: Observed, config: Config) -> tuple[Fault, ...]:
    """The faults that keep devices out of service. With on_fault = "report", none does."""
    return () if config.health.on_fault == "report" else observed.health.faults


def is_out_until_mended(device: Device, observed: Observed, intent: Intent, config: Config) -> bool:
    """Whether a fault, a cordon or its card's absence keeps a device out of service.

    Unlike the other causes, these do not pass by themselves in the course of the day's work.
    """
    card = next(card for card in observed.cards if card.gpu.uuid == device.gpu.uuid)
    if card.gpu.uuid in intent.cordons or (card.problem and not _only_reported(card, config)):
        return True
    return any(fault.covers(device) for fault in faults_in_force(observed, config))


def shown_mark(mark: str) -> str:
    """The end of a withdrawn device's reason, by which the node sees that the servers have it."""
    return f" (mark {mark})"


def withdrawal(mark: str) -> str:
    """The reason shown for a withdrawn device."""
    return SET_ASIDE + shown_mark(mark)


def why_id_is_out(
    device_id: str, of_device: OutOfService | None, observed: Observed
) -> OutOfService | None:
    """Why one id takes no new work. `of_device` is what holds for all of its device's ids."""
    uuid, marks = uuid_in(device_id), observed.on_demand.withdrawn
    is_closed = uuid in observed.closed or device_id in observed.closed
    if is_closed and of_device in (None, why_withdrawn(uuid, observed)):
        mark = marks.get(uuid) or marks.get(device_id)
        reason = QUEUE_ONLY + (shown_mark(mark) if mark else "")
        return OutOfService(reason, honours_placements=True, is_routine=True, is_spare=True)
    return of_device or why_withdrawn(device_id, observed)


def why_withdrawn(key: str, observed: Observed) -> OutOfService | None:
    """Why a device's UUID, a share's id or a place key is withdrawn. None if it is not."""
    if mark := observed.on_demand.withdrawn.get(key):
        return OutOfService(withdrawal(mark), honours_placements=True, is_routine=True)
    return None


def place_key(gpu_uuid: str, start: int, profile: str) -> str:
    """The name under which an instance is withdrawn before it is made, and so has no UUID."""
    return f"{gpu_uuid}@{start}:{profile}"


def withdrawn_devices(gpu: Gpu, observed: Observed) -> set[str]:
    """The UUIDs of a card's devices that are withdrawn, wholly or in some of their shares.

    What `queue_only` has closed does not count, since that is how it rests.
    """
    named = {uuid_in(key) for key in observed.on_demand.withdrawn.keys() - observed.closed}
    devices = (each for each in gpu.devices if each.uuid not in observed.closed)
    return {d.uuid for d in devices if d.uuid in named or _why_device_is_withdrawn(d, observed)}


def _why_device_is_withdrawn(device: Device, observed: Observed) -> OutOfService | None:
    if why := why_withdrawn(device.uuid, observed):
        return why
    for part in device.gpu.partitions:
        if device.mig and device.mig.gpu_instance_id == part.id:
            return why_withdrawn(place_key(device.gpu.uuid, part.start, part.profile), observed)
    return None


def _is_a_fault(card: KnownGpu) -> bool:
    """Whether a fault says the same as the card's problem."""
    return card.silent or card.needs_reset or card.errors_persist


def _only_reported(card: KnownGpu, config: Config) -> bool:
    """Whether a lost or hung GPU stays in service.

    One that the driver no longer lists never does: its index could give a task another GPU.
    """
    return config.health.on_fault == "report" and card.silent and not card.unlisted


def _causes(card: KnownGpu, device: Device, intent: Intent, config: Config) -> list[OutOfService]:
    """The causes that come from a cordon, or from a MIG layout that is not final."""
    gpu = card.gpu
    causes = []
    if card.outdated and not (
        card.problem or intent.is_drained(gpu.uuid) or intent.is_changing(gpu.uuid)
    ):
        causes.append(OutOfService("it has not been read again since it was changed"))
    if intent.lost:
        causes.append(OutOfService(intent.lost, honours_placements=True))
    if cordon := intent.cordons.get(gpu.uuid):
        word = "drained" if cordon.released else "cordoned"
        causes.append(OutOfService(f"{word}: {cordon.why}", not cordon.released))
    change = intent.changes.get(gpu.uuid)
    if change and device.uuid not in change.kept:
        reason = f"re-partitioning to {describe(change.target)}"
        if change.note:
            reason += f": {change.note}"
        causes.append(OutOfService(reason, not change.released, is_routine=not change.stalled))
    elif gpu.mig_pending:
        mode = "off" if gpu.mig_enabled else "on"
        causes.append(
            OutOfService(f"MIG will be {mode} after a reset or reboot", honours_placements=True)
        )
    if awaits_restore(card, intent, config):
        causes.append(OutOfService("its MIG layout is not restored yet"))
    elif card.withheld_until:
        causes.append(
            OutOfService("had MIG on before the reboot; waiting 2 min for it to be partitioned")
        )
    return causes


def _old_holders_problem(device: Device, observed: Observed, config: Config) -> str:
    """Why jobs may have the device's hardware under a grant that Nomad does not count as its."""
    known, wanted = observed.schemes.get(device.uuid), wanted_mode(device, observed, config)
    if known and known.mig_switched:
        return "its MIG mode changed: waiting for jobs that have the GPU from before that to end"
    if known and known.is_named and known.outdated_since is not None:
        return (
            "it was made to order: waiting for jobs that have it under an earlier name to end "
            "(without Nomad's API, uncordon it then)"
        )
    if known and known.renamed:
        return (
            "the driver renamed it: waiting for jobs that have it under the old name to end "
            "(if Nomad's API cannot show every job, uncordon it then)"
        )
    if known and known.scheme != wanted.scheme:
        return (
            f"sharing changed: waiting for jobs that had it as {known.scheme} to end "
            "(without Nomad's API, uncordon it then)"
        )
    if known and known.has_mig_type != wanted.has_mig_type:
        return (
            "mig_device_type changed: waiting for jobs that have it under the old type to end "
            "(without Nomad's API, uncordon it then)"
        )
    if known and known.set_name != wanted.set_name:
        return (
            f"group_by gave it a new group: waiting {REGROUPING:g} s, and for any jobs that have "
            "it in the old one to end (without Nomad's API, uncordon it then)"
        )
    if observed.names.get(device.uuid) == UNKNOWN_NAME:
        return "a job is using it: asking Nomad under which device type"
    if observed.names.get(device.uuid, device.name) != device.name:
        return "the driver renamed it: asking Nomad whether jobs have it under the old name"
    return ""


def _mps_problem(device: Device, observed: Observed, config: Config) -> str:
    wanted = offered_mode(device, config, observed.on_demand.shared)
    status = observed.mps.get(device.uuid)
    if status is None:
        return "MPS is not running" if wanted.mps else ""
    if status.problem:
        return str(status.explained)
    return "MPS is stopping" if status.scheme != wanted else ""


def is_settled(card: KnownGpu, intent: Intent, config: Config) -> bool:
    """Whether the card's record is fresh and final enough to stop a job on."""
    uuid = card.gpu.uuid
    in_motion = (
        card.withheld_until or intent.is_changing(uuid) or awaits_restore(card, intent, config)
    )
    unwatched = uuid in config.ignored_gpu_ids or intent.is_released(uuid) or card.outdated
    unsure = card.problem or card.gpu.mode_guessed or card.needs_reset
    return not (unsure or intent.lost or in_motion or unwatched)


def awaits_reset(card: KnownGpu, observed: Observed, config: Config) -> bool:
    """Whether faults keep all of the card out of service until it is reset, which is due now."""
    if config.health.on_fault == "report" or card.gpu.uuid in observed.finishing:
        return False
    return observed.health.awaits_reset(card.gpu)
