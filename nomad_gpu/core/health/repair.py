"""The rule for when `on_fault = "repair"` resets a GPU: once for each fault, and not for ever."""

from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.health.assess import is_certain
from nomad_gpu.core.health.faults import Fault, Remedy
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Intent, Observed, Repairs

MOST_REPAIRS = 3
REPAIR_WINDOW = 86400.0

_BEYOND_A_RESET = (Remedy.REBOOT, Remedy.REPLACE)


def faults_to_repair(
    card: KnownGpu, observed: Observed, intent: Intent, config: Config, now: float
) -> list[Fault]:
    """The card's faults that a reset cures, if one of them has not had its turn yet."""
    uuid, faults = card.gpu.uuid, observed.health.of(card.gpu)
    cordon = intent.cordons.get(uuid)
    interrupted = cordon and cordon.reset and cordon.reset.own_cordon and not cordon.reset.failed
    operator_has_it = cordon is not None and not interrupted
    if operator_has_it or intent.lost or uuid in intent.changes or uuid in config.ignored_gpu_ids:
        return []
    if card.silent or card.unlisted or any(fault.remedy in _BEYOND_A_RESET for fault in faults):
        return []
    curable = [fault for fault in faults if fault.remedy is Remedy.RESET]
    tried = intent.repairs.get(uuid, Repairs()).faults
    untried = [fault for fault in curable if tried.get(fault.key) != fault.since]
    # With no job on the card, an old Xid is reason enough; a stall that may pass is not.
    due = any(is_certain(replace(fault, spares_jobs=False), card, now) for fault in untried)
    return curable if due else []


def recent_times(repairs: Repairs, now: float) -> tuple[float, ...]:
    return tuple(at for at in repairs.times if at > now - REPAIR_WINDOW)
