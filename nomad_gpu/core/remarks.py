"""Why the inventory may not be what the operator expects."""

from collections.abc import Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.inventory import misfit_devices
from nomad_gpu.core.schemes import matches, rule_for
from nomad_gpu.core.survey import Card
from nomad_gpu.model import UNNAMED, Device


def remarks(cards: Sequence[Card], config: Config) -> list[str]:
    notes = [
        f"GPU {card.gpu.index} has MIG on but no instances, so it offers nothing; "
        "create instances or turn MIG off"
        for card in cards
        if not card.gpu.devices and card.gpu.uuid not in config.ignored_gpu_ids
    ]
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
    return notes + _sharing_remarks([d for card in cards for d in card.gpu.devices], config)


def _sharing_remarks(devices: Sequence[Device], config: Config) -> list[str]:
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
