"""The summary: what a plugin says of its node in the fingerprint, beyond its devices.

It is one attribute, so one list of the nodes has every node's, and a node needs no token to send
it. It is a format that other releases read: give each new field a default, and rename none. A new
Status needs a new FORMAT.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import msgspec

from nomad_gpu import __version__
from nomad_gpu.config import Config
from nomad_gpu.core.health.faults import Fault
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.layout import describe_devices
from nomad_gpu.core.mig.spans import spans
from nomad_gpu.core.numbering import pci_address
from nomad_gpu.core.offers.inventory import Inventory
from nomad_gpu.core.offers.status import Status, activity_of, status_of
from nomad_gpu.core.offers.warnings import count_problems
from nomad_gpu.core.on_demand.ownership import may_be_named
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import rule_for, usable_mib
from nomad_gpu.model import Device, Failure, Gpu

FORMAT = 1
# Raised when nodes come to do more with the same formats, so that those which do not can be named.
REVISION = 1
_UUID_END = 8  # characters, which tell a card's devices apart

WallTime = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]  # by the node's own clock


class Trouble(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a GPU is faulty or out of service, and what puts it right."""

    reason: str
    remedy: str = ""
    since: WallTime | None = None
    devices: tuple[str, ...] = ()  # the UUIDs of those that it concerns


class SharedSize(msgspec.Struct, frozen=True, array_like=True):
    """The memory of a card's devices of one profile that can be shared. Their ids do not say."""

    profile: str  # nothing for the whole card
    memory_mib: int
    usable_mib: int  # that can be divided between shares


class GpuSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the summary says of one card."""

    uuid: str  # nothing if it is not known
    index: int | None  # None if it is not known, or the GPU has left the bus
    name: str
    layout: str
    pci_bus_id: str = ""
    status: Status = Status.HEALTHY
    trouble: Trouble | None = None
    # Nomad's agent waits 5 to 10 s before it passes a fingerprint on, and then sends the latest.
    # This starts that wait when a change begins, so that the two overlap.
    is_changing: bool = False
    slices: int | None = None  # how many compute slices MIG can cut it into
    activity: str = ""  # from `activity_of`
    shared: tuple[SharedSize, ...] = ()
    queue_only: bool = False  # its on-demand devices serve only the jobs that have a label
    # Where each MIG device lies on it, from 0 to 1, by the end of that device's UUID.
    spans: dict[str, tuple[float, float]] = {}

    def span_of(self, uuid: str) -> tuple[float, float] | None:
        return self.spans.get(uuid[-_UUID_END:])

    def size_of(self, profile: str) -> SharedSize | None:
        return next((each for each in self.shared if each.profile == profile), None)


class NodeSummary(msgspec.Struct, frozen=True):
    """What a plugin says of its node: its version, its settings and its cards."""

    format: int
    version: str  # of the plugin
    remote_control: bool
    gpus: tuple[GpuSummary, ...]
    on_demand: bool = False
    idle: dict[str, WallTime] = {}  # since when each idle holder has been so, by its `holder_key`
    revision: int = 0
    reports_held: bool = False  # the node keeps the variable of core/held.py current
    keeps_limits: bool = False  # it can hold jobs to the limits in their meta


class _AnySummary(msgspec.Struct):
    """What a summary of every format has."""

    format: int


def format_of(text: str) -> int:
    """The format of the summary in an attribute's text, or 0 if it has none."""
    try:
        return msgspec.json.decode(text, type=_AnySummary).format
    except msgspec.DecodeError:
        return 0


def summary_in(text: str) -> NodeSummary | None:
    """The summary in an attribute's text. None if there is none, or its format is unknown."""
    try:
        summary = msgspec.json.decode(text, type=NodeSummary)
    except msgspec.DecodeError:
        return None
    return summary if summary.format == FORMAT else None


def summarize(
    observed: Observed,
    intent: Intent,
    inventory: Inventory,
    config: Config,
    failures: Sequence[Failure],
    clock_step: float,
    has_api: bool = True,
) -> str:
    """The attribute's value. `clock_step` turns a time in Observed into one on the wall clock."""
    gpus = [summary_of(c, observed, intent, inventory, config, clock_step) for c in observed.cards]
    known = {gpu.index for gpu in observed.listed}
    for failure in (each for each in failures if each.index not in known):
        trouble = Trouble(f"it cannot be read: {failure.why}", "see dmesg")
        gpus.append(GpuSummary("", failure.index, "GPU", "off", "", Status.UNKNOWN, trouble))
    missing = {pci_address(card.gpu.pci_bus_id) for card in observed.cards if card.missing}
    for address, problem in count_problems(observed, config).items():
        if pci_address(address) not in missing:  # or its slot would be counted twice
            trouble = Trouble(problem.cause, problem.fix)
            gpus.append(GpuSummary("", None, "GPU", "off", address, Status.UNKNOWN, trouble))
    plugin = FORMAT, __version__, config.remote_control
    more = observed.idle, REVISION, observed.reports_held
    summary = NodeSummary(*plugin, tuple(gpus), config.has_on_demand, *more, keeps_limits=has_api)
    return msgspec.json.encode(summary).decode()


def summary_of(
    card: KnownGpu,
    observed: Observed,
    intent: Intent,
    inventory: Inventory,
    config: Config,
    clock_step: float,
) -> GpuSummary:
    """One card's part of the summary."""
    gpu, status = card.gpu, status_of(card, observed, intent, inventory)
    if gpu.uuid in config.ignored_gpu_ids:
        status = Status.IGNORED
    trouble = _trouble(card, observed, intent, inventory, clock_step) if status.is_trouble else None
    index, bus = None if card.unlisted else gpu.index, (gpu.pci_bus_id or "").lower()
    layout = "off"
    if gpu.mig_enabled:  # by its devices, since only root may list the instances
        layout = describe_devices(Counter(mig.profile or "?" for mig in gpu.mig_devices))
    names, activity = (gpu.uuid, index, Device(gpu).name), activity_of(gpu, observed, intent)
    is_changing = intent.is_changing(gpu.uuid)
    shared = _shared_sizes(gpu, config)
    is_ours = any(may_be_named(each, observed.on_demand.gpus, config) for each in gpu.devices)
    is_strict = config.queue_only and is_ours
    places = {uuid[-_UUID_END:]: span for uuid, span in spans(gpu).items() if uuid != gpu.uuid}
    state = status, trouble, is_changing
    return GpuSummary(*names, layout, bus, *state, gpu.slices, activity, shared, is_strict, places)


def _shared_sizes(gpu: Gpu, config: Config) -> tuple[SharedSize, ...]:
    sizes = (
        SharedSize(device.profile or "", device.memory_mib, usable_mib(device) or 0)
        for device in (Device(gpu), *gpu.devices)
        if device.memory_mib and rule_for(device, config) and (device.profile or not device.mig)
    )
    return tuple(dict.fromkeys(sizes))


def _trouble(
    card: KnownGpu, observed: Observed, intent: Intent, inventory: Inventory, clock_step: float
) -> Trouble:
    gpu, faults = card.gpu, observed.health.of(card.gpu)
    cordon = intent.cordons.get(gpu.uuid)
    out = {o.device.uuid: o.unavailable for o in inventory.offers_of(gpu) if o.is_in_trouble}
    # With on_fault = "report", or with no device to offer, a fault takes nothing out of service.
    struck = [each.uuid for each in gpu.devices if any(fault.covers(each) for fault in faults)]
    reasons = list(dict.fromkeys(filter(None, out.values())))
    if not (struck and out.keys() >= set(struck)):
        reasons = [*(f"fault: {fault}" for fault in faults), *reasons]
    if not reasons:
        reasons = [card.problem or (cordon and cordon.why) or "MIG is on, with no instances"]
    since = None
    if faults:
        since = round(min(fault.since for fault in faults) + clock_step)
    elif cordon and not card.problem:
        since = round(cordon.since)
    devices = tuple(dict.fromkeys([*struck, *out]))
    return Trouble("; ".join(reasons), _remedy(card, faults, intent), since, devices)


def _remedy(card: KnownGpu, faults: Sequence[Fault], intent: Intent) -> str:
    gpu, cordon = card.gpu, intent.cordons.get(card.gpu.uuid)
    if faults:
        return _remedy_for_faults(gpu, faults)
    if card.problem:
        return "run `nomad-gpu doctor` on the node"
    if gpu.mig_pending or (cordon and cordon.reset and cordon.reset.failed):
        return f"nomad-gpu reset {gpu.index}"
    if cordon and cordon.reset:
        return "wait for the reset or, if it was interrupted, run it again"
    if cordon and cordon.drain:
        return "wait for the drain or, if it was interrupted, run it again"
    if cordon and len(cordon.reasons) > 1:
        return f"nomad-gpu uncordon {gpu.index} --reason TEXT, for each reason that is over"
    if cordon:
        return f"nomad-gpu uncordon {gpu.index}"
    if gpu.uuid in intent.changes and intent.changes[gpu.uuid].stalled:
        return f"run the `mig apply` again, or give it up with `nomad-gpu uncordon {gpu.index}`"
    if intent.lost:
        return "nomad-gpu uncordon all"
    if not gpu.devices and gpu.uuid not in intent.changes:
        return f"nomad-gpu mig apply --gpu {gpu.index} --layout off"
    return ""


def _remedy_for_faults(gpu: Gpu, faults: Sequence[Fault]) -> str:
    present = [fault for fault in faults if not fault.probation_until]
    if not present:
        return "wait: it is well now, but has flapped"
    actions = dict.fromkeys(fault.advice(gpu).action for fault in present)
    return "; ".join(actions)
