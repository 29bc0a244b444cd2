"""The signs of a fault that last as long as their cause, unlike an Xid, which is told once."""

from collections.abc import Iterator
from dataclasses import dataclass

from nomad_gpu.config import Config
from nomad_gpu.core.health import faults
from nomad_gpu.core.health.faults import Remedy
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Observed
from nomad_gpu.core.sharing.modes import is_ignored, offered_mode
from nomad_gpu.model import (
    DEFAULT_MODE,
    DRAIN_AND_RESET,
    DRAIN_P2P,
    PROHIBITED,
    RECOVER_IMEX,
    Device,
    Vitals,
)

RECOVERY = "recovery"
GENTLE_ACTIONS = (DRAIN_P2P, DRAIN_AND_RESET, RECOVER_IMEX)  # running work may go on to its end
# RECOVER_IMEX is given for every GPU of a node at once, and only bars memory that nodes share.
NO_FAULT_ACTIONS = (0, RECOVER_IMEX)

_MOST_RETIRED_PAGES = 60  # NVIDIA's threshold for replacement; the table holds 64
_RECOVERY_ACTIONS = {
    1: (Remedy.RESET, "a reset"),
    2: (Remedy.REBOOT, "a reboot"),
    DRAIN_P2P: (Remedy.FABRIC, "an end to peer-to-peer traffic"),
    DRAIN_AND_RESET: (Remedy.RESET, "a reset once the running work has ended"),
    6: (Remedy.REBOOT, "a bus reset"),
    7: (Remedy.REBOOT, "a reboot"),
}


@dataclass(frozen=True)
class Condition:
    """What is known of one signal. One that is not known either way has no Condition."""

    signal: str
    remedy: Remedy
    present: bool
    reason: str
    spares_jobs: bool = False  # it keeps new work away, but never stops a job
    gpu_instance_id: int | None = None


def of_hardware(card: KnownGpu) -> Iterator[Condition]:
    """The conditions that the card itself shows."""
    if card.missing:
        yield Condition(faults.MISSING, Remedy.INSPECT, True, str(card.problem))
        return
    if card.silent or not card.problem:
        yield Condition(faults.SILENCE, Remedy.WAIT, card.silent, str(card.problem))
    if card.needs_reset or not (card.problem or card.erring_since):
        reason = "the driver answers that it needs a reset (NVML error 16)"
        yield Condition(faults.RESET_REQUIRED, Remedy.RESET, card.needs_reset, reason)
    if card.errors_persist or not (card.problem or card.erring_since):
        reason = "queries that used to work keep failing (NVML error 999)"
        yield Condition(faults.QUERY_ERRORS, Remedy.RESET, card.errors_persist, reason)
    if not card.problem:
        yield Condition(faults.MISSING, Remedy.INSPECT, False, "")
        yield from _of_vitals(card.gpu.vitals)


def _of_vitals(vitals: Vitals) -> Iterator[Condition]:
    if (action := vitals.recovery_action) is not None:
        remedy, what = _RECOVERY_ACTIONS.get(action, (Remedy.RESET, f"recovery action {action}"))
        present, reason = action not in NO_FAULT_ACTIONS, f"the driver asks for {what}"
        yield Condition(RECOVERY, remedy, present, reason, spares_jobs=action in GENTLE_ACTIONS)
    if vitals.remap_failed is not None:
        yield Condition("remap", Remedy.REPLACE, vitals.remap_failed, "row remapping failed")
    if (pages := vitals.retired_pages) is not None:
        reason = f"page retirement is used up ({pages} pages)"
        yield Condition("pages", Remedy.REPLACE, pages >= _MOST_RETIRED_PAGES, reason)


def of_use(card: KnownGpu, observed: Observed, config: Config) -> Iterator[Condition]:
    """The conditions in which a sound GPU would still fail the next job."""
    offered = [device for device in card.gpu.devices if not is_ignored(device, config)]
    if card.gpu.vitals.compute_mode is not None or card.gpu.mig_enabled:
        reasons = [_mode_problem(device, observed, config) for device in offered if not device.mig]
        reason = reasons[0] if reasons else ""
        yield Condition(faults.COMPUTE_MODE, Remedy.INSPECT, bool(reason), reason, spares_jobs=True)
    for device in offered:
        if reason := observed.foreign.get(device.uuid, ""):
            instance = device.mig.gpu_instance_id if device.mig else None
            yield Condition(faults.FOREIGN_PROCESS, Remedy.INSPECT, True, reason, True, instance)


def _mode_problem(device: Device, observed: Observed, config: Config) -> str:
    mode = device.gpu.vitals.compute_mode
    share_mode = offered_mode(device, config, observed.on_demand.shared)
    has_mps = share_mode.mps or device.uuid in observed.mps  # which sets its own mode
    if mode == DEFAULT_MODE or has_mps:
        return ""
    if mode == PROHIBITED:
        return "its compute mode is PROHIBITED, so no CUDA process can start"
    if share_mode.count(device) > 1:
        return f"its compute mode lets one process in, but it is shared as {share_mode}"
    return ""
