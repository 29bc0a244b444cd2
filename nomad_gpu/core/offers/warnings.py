"""Why the inventory may not be what the operator expects."""

from collections.abc import Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.health.cautions import cautions
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.inventory import misfit_devices
from nomad_gpu.core.records import Intent
from nomad_gpu.core.sharing.modes import matches, rule_for
from nomad_gpu.model import UNNAMED, Device, Gpu


def warnings_about(cards: Sequence[KnownGpu], config: Config) -> list[str]:
    return mig_warnings(cards, config) + matching_warnings(cards, config) + cautions(cards, config)


def unfinished_changes(gpus: Sequence[Gpu], intent: Intent) -> list[str]:
    return [
        f"the re-partition of GPU {gpu.index} is unfinished; run `mig apply` again, or uncordon it"
        for gpu in gpus
        if gpu.uuid in intent.changes and intent.changes[gpu.uuid].stalled
    ]


def mig_warnings(cards: Sequence[KnownGpu], config: Config) -> list[str]:
    present = [card.gpu for card in cards if card.gpu.described and not card.unlisted]
    gpus = [gpu for gpu in present if gpu.uuid not in config.ignored_gpu_ids]
    notes = [
        f"GPU {gpu.index} has MIG on but no instances, so it offers nothing; run `nomad-gpu mig "
        f"apply --gpu {gpu.index} --layout off`, or give a layout from `nomad-gpu mig profiles`"
        for gpu in gpus
        if not gpu.devices and not gpu.mig_pending
    ]
    return notes + [
        f"GPU {gpu.index} waits for a reset to turn MIG {'off' if gpu.mig_enabled else 'on'}; "
        f"run `nomad-gpu reset {gpu.index}` (which runs nvidia-smi -r -i {gpu.index}), or reboot"
        for gpu in gpus
        if gpu.mig_pending
    ]


def matching_warnings(cards: Sequence[KnownGpu], config: Config) -> list[str]:
    notes = []
    for card in cards:
        profiles = {(device.name, device.profile) for device in card.gpu.devices}
        if len(profiles) > len({name for name, _ in profiles}):
            notes.append(
                f"the driver gives different MIG profiles of GPU {card.gpu.index} the same name, "
                "so their group has no mig_profile; jobs can choose by ${device.ids}"
            )
    present = {card.gpu.uuid for card in cards}
    present |= {device.uuid for card in cards for device in card.gpu.devices}
    notes += [
        f'ignored_gpu_ids entry "{entry}" matches nothing here; '
        "entries are whole UUIDs, with their GPU- or MIG- prefix"
        for entry in config.ignored_gpu_ids
        if cards and entry not in present
    ]
    return notes + _sharing_warnings([d for card in cards for d in card.gpu.devices], config)


def _sharing_warnings(devices: Sequence[Device], config: Config) -> list[str]:
    notes = []
    for number, rule in enumerate(config.share if devices else (), 1):
        unmatched = [each for each in rule.match if not any(matches(each, d) for d in devices)]
        models = sorted({device.gpu.name or UNNAMED for device in devices})
        notes += [
            f'share.match entry "{entry}" matches nothing here; give a whole model name '
            f"({', '.join(models)}), a MIG profile, an index, a UUID or a glob"
            for entry in unmatched
        ]
        if len(unmatched) < len(rule.match) and not any(
            rule_for(d, config) is rule for d in devices
        ):
            notes.append(
                f"share block {number} is never used, because an earlier one takes every device "
                "that it matches; move it up"
            )
    misfits = misfit_devices(devices, config)
    return notes + [
        f"GPU {device.selector} is not offered: {misfits[device.uuid]}"
        for device in devices
        if device.uuid in misfits
    ]
