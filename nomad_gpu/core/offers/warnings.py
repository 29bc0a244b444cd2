"""Warnings that say why the inventory may not be what the operator expects."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nomad_gpu.config import Config
from nomad_gpu.core.health.cautions import cautions
from nomad_gpu.core.health.faults import CARD_COUNT
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.numbering import pci_address
from nomad_gpu.core.offers.inventory import misfit_devices
from nomad_gpu.core.on_demand.ownership import mig_rule_for
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import is_shared_on_demand, matches, rule_for
from nomad_gpu.errors import Problem
from nomad_gpu.model import UNNAMED, UUID_PATTERN, Device, Gpu

# Drivers before R470 name a MIG instance by its GPU and two numbers.
_DEVICE_ID = re.compile(f"(?:GPU|MIG)-{UUID_PATTERN}|MIG-GPU-{UUID_PATTERN}/[0-9]+/[0-9]+")


@dataclass(frozen=True)
class _Mismatch:
    """Something in the config that does not select what it seems to on this node."""

    problem: Problem
    may_suit_others: bool  # as in a fleet that has one config for several models


def warnings_about(cards: Sequence[KnownGpu], config: Config) -> list[Problem]:
    mismatches = [each.problem for each in _mismatches(cards, config)]
    return mig_warnings(cards, config) + mismatches + cautions(cards, config)


def unfinished_changes(gpus: Sequence[Gpu], intent: Intent) -> list[Problem]:
    fix = "run `mig apply` again, or uncordon it"
    return [
        Problem(f"the re-partition of GPU {gpu.index} is unfinished", fix)
        for gpu in gpus
        if gpu.uuid in intent.changes and intent.changes[gpu.uuid].stalled
    ]


def count_problems(observed: Observed, config: Config) -> dict[str, Problem]:
    """The host's GPUs that the driver lacks, by address, less those lost in this boot."""
    if CARD_COUNT in config.health.ignore_signals:
        return {}
    fix = (
        "see what dmesg says of NVRM, and power-cycle the node or replace the card; if it is not "
        f'meant to be used, add "{CARD_COUNT}" to health.ignore_signals'
    )
    lost = {pci_address(c.gpu.pci_bus_id) for c in observed.cards if c.unlisted and not c.missing}
    return {
        each.address: Problem(f"the GPU at {each.address} is not offered: {each.why}", fix)
        for each in observed.uncounted or ()
        if each.why and each.uuid not in config.ignored_gpu_ids
        if pci_address(each.address) not in lost
    }


def mig_warnings(cards: Sequence[KnownGpu], config: Config) -> list[Problem]:
    """GPUs that MIG has left with nothing to offer, or halfway to another mode."""
    present = [card.gpu for card in cards if card.gpu.described and not card.unlisted]
    gpus = [gpu for gpu in present if gpu.uuid not in config.ignored_gpu_ids]
    empty = [
        Problem(
            f"GPU {gpu.index} has MIG on but no instances, so it offers nothing",
            f"run `nomad-gpu mig apply --gpu {gpu.index} --layout off`, "
            "or give a layout from `nomad-gpu mig profiles`",
        )
        for gpu in gpus
        if not (gpu.devices or gpu.mig_pending or mig_rule_for(gpu, config))
    ]
    pending = [
        Problem(
            f"GPU {gpu.index} waits for a reset to turn MIG {'off' if gpu.mig_enabled else 'on'}",
            f"run `nomad-gpu reset {gpu.index}` (which runs nvidia-smi -r -i {gpu.index}), "
            "or reboot",
        )
        for gpu in gpus
        if gpu.mig_pending
    ]
    return empty + pending


def matching_mistakes(cards: Sequence[KnownGpu], config: Config) -> list[Problem]:
    """Entries that are right for no node, and blocks that cannot divide a device of this one."""
    return [each.problem for each in _mismatches(cards, config) if not each.may_suit_others]


def unused_entries(cards: Sequence[KnownGpu], config: Config) -> list[Problem]:
    """Entries and blocks that do nothing on this node, but may be meant for others."""
    return [each.problem for each in _mismatches(cards, config) if each.may_suit_others]


def _mismatches(cards: Sequence[KnownGpu], config: Config) -> Iterator[_Mismatch]:
    devices = [device for card in cards for device in card.gpu.devices]
    present = {card.gpu.uuid for card in cards} | {device.uuid for device in devices}
    for entry in config.ignored_gpu_ids:
        if cards and entry not in present:
            cause = f'ignored_gpu_ids entry "{entry[:200]}" matches nothing here'
            yield _Mismatch(Problem(cause, _fix_for_id(entry)), bool(_DEVICE_ID.fullmatch(entry)))
    if devices:
        yield from _sharing_mismatches(devices, config)
    if gpus := [card.gpu for card in cards if card.gpu.described]:
        yield from _on_demand_mismatches(gpus, config)


def impossible_ignored_ids(config: Config) -> list[Problem]:
    """The entries of ignored_gpu_ids that do not have the form of a device's id."""
    problems = []
    for entry in dict.fromkeys(config.ignored_gpu_ids):
        cause = f'ignored_gpu_ids entry "{entry[:200]}" can never match'
        if re.fullmatch(UUID_PATTERN, entry):
            cause += ", except on a Jetson, whose UUID has no prefix"
        if not _DEVICE_ID.fullmatch(entry):
            problems.append(Problem(cause, _fix_for_id(entry)))
    return problems


def _fix_for_id(entry: str) -> str:
    tidied = entry.lower().replace("gpu-", "GPU-").replace("mig-", "MIG-")
    meant = _DEVICE_ID.findall(tidied)
    if meant and meant != [entry]:
        return "write " + ", ".join(f'"{each}"' for each in meant[:16])
    return "entries are whole UUIDs, with their GPU- or MIG- prefix, as `nvidia-smi -L` lists them"


def _unmatched(entry: str, devices: Sequence[Device], problem: Problem) -> _Mismatch:
    """An entry that matches nothing. One like "H100*", which lacks "NVIDIA", suits no node."""
    part = entry.strip().lower()
    names = {(device.gpu.name or "").lower() for device in devices}
    patterns = (f"* {part}", f"* {part}[ -]*")
    is_a_part = any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
    return _Mismatch(problem, may_suit_others=not is_a_part)


def _on_demand_mismatches(gpus: Sequence[Gpu], config: Config) -> Iterator[_Mismatch]:
    cards = [Device(gpu) for gpu in gpus if gpu.mig_capable]
    models = ", ".join(sorted({card.name for card in cards})) or "none here"
    fix = f"give a whole model name ({models}), an index, a UUID or a glob"
    for entry in (entry for rule in config.mig_on_demand for entry in rule.match):
        if not any(matches(entry, card) for card in cards):
            cause = f'mig_on_demand.match entry "{entry}" matches no GPU here that has MIG'
            yield _unmatched(entry, cards, Problem(cause, fix))


def _sharing_mismatches(devices: Sequence[Device], config: Config) -> Iterator[_Mismatch]:
    models = ", ".join(sorted({device.gpu.name or UNNAMED for device in devices}))
    may_change = any(mig_rule_for(device.gpu, config) for device in devices)
    # A block can be for a card or an instance that there is only at times.
    for number, rule in enumerate(() if may_change else config.share, 1):
        unmatched = [each for each in rule.match if not any(matches(each, d) for d in devices)]
        for entry in unmatched:
            fix = f"give a whole model name ({models}), a MIG profile, an index, a UUID or a glob"
            cause = f'share.match entry "{entry}" matches nothing here'
            yield _unmatched(entry, devices, Problem(cause, fix))
        is_used = any(rule_for(device, config) is rule for device in devices)
        if len(unmatched) < len(rule.match) and not is_used:
            cause = (
                f"share block {number} is never used, because an earlier one takes every device "
                "that it matches"
            )
            yield _Mismatch(Problem(cause, "move it up"), may_suit_others=True)
    misfits = misfit_devices(devices, config)
    for device in devices:
        if device.uuid in misfits:
            problem = misfits[device.uuid].within(f"GPU {device.selector} {_loss(device, config)}")
            yield _Mismatch(problem, may_suit_others=False)


def _loss(misfit: Device, config: Config) -> str:
    return "is never shared" if is_shared_on_demand(misfit, config) else "is not offered"
