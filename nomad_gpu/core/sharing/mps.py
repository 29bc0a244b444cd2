"""Decides which devices should have an MPS daemon."""

from nomad_gpu.config import Config
from nomad_gpu.core.health.faults import COMPUTE_MODE
from nomad_gpu.core.offers.availability import awaits_reset
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import ShareMode, is_ignored
from nomad_gpu.model import Device


def is_freed(gpu: str, device: str, intent: Intent) -> bool:
    """Whether a drain, re-partition or uninstall needs the device without a daemon."""
    change = intent.changes.get(gpu)
    reshaped = change and change.released and device not in change.kept
    return bool(intent.retired or reshaped or intent.is_drained(gpu))


def wanted_daemons(
    observed: Observed, intent: Intent, config: Config
) -> dict[str, tuple[Device, ShareMode]]:
    """The devices that should have a daemon, by UUID.

    It goes by their holders' share mode, so that those keep their daemon after `mps` is turned off.
    """
    return {
        device.uuid: (device, known.scheme)
        for card in observed.cards
        for device in card.gpu.devices
        if (known := observed.schemes.get(device.uuid)) and known.scheme.mps
        if not (is_freed(card.gpu.uuid, device.uuid, intent) or is_ignored(device, config))
        if not (card.gpu.mig_pending or card.withheld_until or awaits_reset(card, observed, config))
    }


def may_restore_mode(gpu: str, device: str, observed: Observed, intent: Intent) -> bool:
    """Whether a GPU is well and in use again, so that opening it is in the way of no reset."""
    if is_freed(gpu, device, intent) or gpu in intent.changes:
        return False
    for card in observed.cards:
        if card.gpu.uuid == gpu:
            has_fault = any(each.signal != COMPUTE_MODE for each in observed.health.of(card.gpu))
            return not (has_fault or card.problem or card.closed)
    return False


def gpus_blocked_by_daemons(observed: Observed, intent: Intent) -> set[str]:
    """The GPUs on which a daemon is in the way of a drain or re-partition."""
    return {
        s.gpu for uuid, s in observed.mps.items() if s.holds_gpu and is_freed(s.gpu, uuid, intent)
    }
