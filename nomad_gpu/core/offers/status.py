"""A GPU's status: the one word that says how it is."""

from enum import Enum

from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.offers.availability import SET_ASIDE, withdrawn_devices
from nomad_gpu.core.offers.inventory import Inventory
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.model import Gpu


class Status(Enum):
    """How a GPU is, from the worst to the best. The values are JSON output."""

    FAULTY = "faulty"
    UNKNOWN = "unknown"  # it cannot be read
    DRAINED = "drained"
    CORDONED = "cordoned"
    HELD = "held"  # out of service for another reason, in whole or in part
    EMPTY = "empty"  # MIG is on, with no instances
    IGNORED = "ignored"
    HEALTHY = "healthy"

    @property
    def is_fault(self) -> bool:
        return self in (Status.FAULTY, Status.UNKNOWN)

    @property
    def is_trouble(self) -> bool:
        return self not in (Status.IGNORED, Status.HEALTHY)

    def __str__(self) -> str:
        return "FAULTY" if self is Status.FAULTY else self.value


def status_of(card: KnownGpu, observed: Observed, intent: Intent, inventory: Inventory) -> Status:
    """A GPU's status. One that is being reshaped, or has devices set aside, is HEALTHY."""
    gpu, offers = card.gpu, inventory.offers_of(card.gpu)
    if observed.health.of(gpu):
        return Status.FAULTY
    if card.problem:
        return Status.UNKNOWN
    if cordon := intent.cordons.get(gpu.uuid):
        return Status.DRAINED if cordon.released else Status.CORDONED
    if gpu.devices and not offers:
        return Status.IGNORED
    is_planned = gpu.uuid in observed.on_demand.gpus and not gpu.mig_pending
    if not (offers or is_planned or intent.is_changing(gpu.uuid)):
        return Status.EMPTY
    return Status.HELD if any(offer.is_in_trouble for offer in offers) else Status.HEALTHY


def activity_of(gpu: Gpu, observed: Observed, intent: Intent) -> str:
    """What keeps new work off all or part of a GPU for now, with nothing wrong. Or nothing."""
    if intent.is_changing(gpu.uuid):
        return f"re-partitioning to {describe(intent.changes[gpu.uuid].target)}"
    return SET_ASIDE if withdrawn_devices(gpu, observed) else ""
