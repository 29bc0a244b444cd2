"""The report of this node's faults."""

from msgspec import Struct

from nomad_gpu.core.health.cautions import cautions_of
from nomad_gpu.core.health.faults import Fault
from nomad_gpu.core.offers.status import activity_of
from nomad_gpu.core.records import Observed
from nomad_gpu.core.topology.warnings import links_down
from nomad_gpu.model import Device, Gpu
from nomad_gpu.text import Timestamp
from nomad_gpu.workflows.clock import on_the_wall
from nomad_gpu.workflows.health import present
from nomad_gpu.workflows.local_node import LocalNode


class FaultReport(Struct):
    """A fault, with what cures it and what clears it."""

    signal: str
    reason: str
    since: Timestamp
    devices: list[str]
    remedy: str
    clears: str
    held_until: Timestamp | None  # it is well now, but has flapped


class GpuHealth(Struct):
    """What is wrong with one GPU, if anything is."""

    index: int
    uuid: str
    name: str
    listed: bool
    healthy: bool
    unreadable: str | None
    activity: str | None
    faults: list[FaultReport]
    warnings: list[str]


class LocalHealth(Struct):
    """The health of this node's GPUs."""

    on_fault: str
    gpus: list[GpuHealth]
    warnings: list[str]  # of state_dir, and of GPUs that have never been read


def read_health(local: LocalNode) -> LocalHealth:
    (observed, warnings), intent, gpus = present(local), local.store.read_intent(), []
    for card in observed.cards:
        gpu = card.gpu
        names = gpu.index, gpu.uuid, Device(gpu).name, not card.unlisted
        faults = [_fault_report(fault, gpu, observed) for fault in observed.health.of(gpu)]
        state = not (faults or card.problem), None if card.silent else card.problem
        activity = activity_of(gpu, observed, intent) or None
        links = links_down(observed, local.config, uuid=gpu.uuid)
        cautions = list(map(str, [*cautions_of(card, local.config), *links]))
        gpus.append(GpuHealth(*names, *state, activity, faults, cautions))
    return LocalHealth(local.config.health.on_fault, gpus, warnings)


def _fault_report(fault: Fault, gpu: Gpu, observed: Observed) -> FaultReport:
    since, advice = Timestamp(on_the_wall(observed, fault.since)), fault.advice(gpu)
    devices = [device.selector for device in gpu.devices if fault.covers(device)]
    until = Timestamp(on_the_wall(observed, at)) if (at := fault.probation_until) else None
    return FaultReport(
        fault.signal, fault.reason, since, devices, advice.action, advice.clears, until
    )
