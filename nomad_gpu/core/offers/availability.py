"""Why a device takes no new work. Holds are kept by GPU, and fan out to every id made from it."""

from dataclasses import dataclass

from nomad_gpu.config import Config
from nomad_gpu.core.known_gpus import Card
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.mig.restore import awaits_restore
from nomad_gpu.core.records import Memory, State
from nomad_gpu.core.sharing.modes import scheme_for
from nomad_gpu.model import Device


@dataclass(frozen=True)
class Hold:
    reason: str
    # The servers hear of a hold seconds late. Failing what they placed meanwhile on a device that
    # works would cost the job a reschedule attempt; a drain moves it instead.
    honours_placements: bool = False


def hold_on(
    card: Card, device: Device, memory: Memory, state: State, config: Config
) -> Hold | None:
    faults = memory.health.faults if config.health.on_fault != "report" else ()
    holds = [Hold(f"fault: {fault}") for fault in faults if fault.covers(device)]
    if card.problem and not (holds and _is_a_fault(card)) and not _only_reported(card, config):
        holds.append(Hold(card.problem))
    holds += _holds(card, device, state, config)
    if reason := memory.obstacles.get(device.uuid):
        holds.append(Hold(reason))
    if reason := _outdated(device, memory, config):
        holds.append(Hold(reason))
    elif reason := _mps_problem(device, memory, config):
        # Beside another hold it is a consequence, but nothing would limit a task that starts now.
        holds = [Hold(hold.reason) for hold in holds] or [Hold(reason)]
    if not holds:
        return None
    return Hold("; ".join(h.reason for h in holds), all(h.honours_placements for h in holds))


def _is_a_fault(card: Card) -> bool:
    """Whether a fault says the same as the card's problem."""
    return card.silent or card.needs_reset or card.errors_persist


def _only_reported(card: Card, config: Config) -> bool:
    """A GPU that is gone never is: its index could give a task another GPU."""
    return config.health.on_fault == "report" and card.silent and not card.unlisted


def _holds(card: Card, device: Device, state: State, config: Config) -> list[Hold]:
    gpu = card.gpu
    holds = []
    if card.outdated and not (
        card.problem or state.is_drained(gpu.uuid) or state.is_changing(gpu.uuid)
    ):
        holds.append(Hold("it has not been read again since it was changed"))
    if state.lost:
        holds.append(Hold(state.lost, honours_placements=True))
    if cordon := state.cordons.get(gpu.uuid):
        word = "drained" if cordon.released else "cordoned"
        holds.append(Hold(f"{word}: {cordon.reason}", not cordon.released))
    change = state.changes.get(gpu.uuid)
    if change and device.uuid not in change.kept:
        reason = f"re-partitioning to {describe(change.target)}"
        holds.append(
            Hold(f"{reason}: {change.note}" if change.note else reason, not change.released)
        )
    elif gpu.mig_pending:
        mode = "off" if gpu.mig_enabled else "on"
        holds.append(Hold(f"MIG will be {mode} after a reset or reboot", honours_placements=True))
    if awaits_restore(card, state, config):
        holds.append(Hold("its MIG layout is not restored yet"))
    elif card.withheld_until:
        holds.append(Hold("had MIG on before the reboot; waiting 2 min for it to be partitioned"))
    return holds


def _outdated(device: Device, memory: Memory, config: Config) -> str:
    known = memory.schemes.get(device.uuid)
    if known and known.renamed:
        return "the driver renamed it: waiting for jobs that have it under the old name to end"
    if known is None or known.scheme == scheme_for(device, config):
        return ""
    return (
        f"sharing changed: waiting for jobs that had it as {known.scheme} to end "
        "(without Nomad's API, uncordon it then)"
    )


def _mps_problem(device: Device, memory: Memory, config: Config) -> str:
    wanted, status = scheme_for(device, config), memory.mps.get(device.uuid)
    if status is None:
        return "MPS is not running" * wanted.mps
    return status.problem or "MPS is stopping" * (status.scheme != wanted)


def is_settled(card: Card, state: State, config: Config) -> bool:
    """Whether the card's record is fresh and final enough to stop a job on."""
    uuid = card.gpu.uuid
    in_motion = (
        card.withheld_until or state.is_changing(uuid) or awaits_restore(card, state, config)
    )
    unwatched = uuid in config.ignored_gpu_ids or state.is_released(uuid) or card.outdated
    unsure = card.problem or card.gpu.mode_guessed or card.needs_reset
    return not (unsure or state.lost or in_motion or unwatched)


def awaits_reset(card: Card, memory: Memory, config: Config) -> bool:
    return config.health.on_fault != "report" and memory.health.awaits_reset(card.gpu)
