"""Where an MPS daemon should run."""

from nomad_gpu.config import Config
from nomad_gpu.core.offers.availability import awaits_reset
from nomad_gpu.core.records import Memory, State
from nomad_gpu.core.sharing.modes import Scheme, is_ignored
from nomad_gpu.model import Device


def is_freed(gpu: str, device: str, state: State) -> bool:
    """Whether a drain, re-partition or uninstall needs the device without a daemon."""
    cordon, change = state.cordons.get(gpu), state.changes.get(gpu)
    reshaped = change and change.released and device not in change.kept
    return bool(state.retired or reshaped or (cordon and cordon.released))


def wanted_daemons(
    memory: Memory, state: State, config: Config
) -> dict[str, tuple[Device, Scheme]]:
    """By the scheme in force, so that holders keep their daemon after `mps` is turned off."""
    return {
        device.uuid: (device, known.scheme)
        for card in memory.cards
        for device in card.gpu.devices
        if (known := memory.schemes.get(device.uuid)) and known.scheme.mps
        if not (is_freed(card.gpu.uuid, device.uuid, state) or is_ignored(device, config))
        if not (card.gpu.mig_pending or card.withheld_until or awaits_reset(card, memory, config))
    }


def still_held(memory: Memory, state: State) -> set[str]:
    """The GPUs on which a daemon is in the way of a drain or re-partition."""
    return {s.gpu for uuid, s in memory.mps.items() if s.holds_gpu and is_freed(s.gpu, uuid, state)}
