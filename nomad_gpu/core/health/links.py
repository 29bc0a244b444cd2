"""The conditions of a card's NVLinks and of its fabric. None of them stops a job.

A job that uses one GPU needs no link, and a job whose link has died ends by itself.
"""

from collections.abc import Iterator

from nomad_gpu.core.health import faults
from nomad_gpu.core.health.conditions import Condition
from nomad_gpu.core.health.faults import Remedy
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Observed
from nomad_gpu.core.topology.wiring import TRAINING_WAIT, tells_links
from nomad_gpu.model import CUDA_NOT_READY, CUDA_STARTS, SWITCH, Vitals

FABRIC_WAIT = 30.0  # Fabric Manager takes a while after a boot or a reset


def shows_links(card: KnownGpu) -> bool:
    """Whether the card has just been seen with a link that is up or asleep."""
    return tells_links(card) and bool(card.gpu.links)


def of_links(
    card: KnownGpu, observed: Observed, had_links: bool, now: float
) -> Iterator[Condition]:
    """Whether the card alone is cut off. `had_links` is what `shows_links` said the last time."""
    if card.gpu.mig_enabled or shows_links(card):
        yield _condition(faults.LINKS, "")
    elif tells_links(card):
        since = _cut_off_since(card, observed)
        if since is not None and (had_links or now >= since + TRAINING_WAIT):
            yield _condition(faults.LINKS, "all of its NVLinks are down, unlike the other GPUs'")
        elif not any(card.gpu.uuid in wire.ends for wire in observed.wires):
            yield _condition(faults.LINKS, "")  # its bridges have been taken off


def _cut_off_since(card: KnownGpu, observed: Observed) -> float | None:
    """From when a card with no link up has lacked those to GPUs that are linked to others.

    None if there are no such GPUs: NVLink is then off for the node, or a pair's bridge is dead.
    """
    linked = [other.gpu.uuid for other in observed.cards if shows_links(other)]
    paths = (observed.topology.path(card.gpu.uuid, uuid) for uuid in linked)
    own = [wire for path in paths for wire in path if card.gpu.uuid in wire.ends]
    if len(own) < 2 and not any(SWITCH in wire.ends for wire in own):
        return None  # the one card at the other end could as well be the cause
    return max((wire.down_since for wire in own if wire.down_since is not None), default=None)


def is_registered(vitals: Vitals) -> bool:
    """Whether the GPU has a fabric, and is registered with it."""
    return vitals.fabric_error == 0


def of_fabric(vitals: Vitals, unregistered_for: float, ever_worked: bool) -> Iterator[Condition]:
    """`ever_worked` is whether any GPU of this node has ever been registered.

    In some virtual machines none ever is, and jobs run all the same.
    """
    if vitals.fabric_pending:
        if vitals.cuda_start is None:
            return
        is_sure = ever_worked or vitals.cuda_start == CUDA_NOT_READY
        if vitals.cuda_start == CUDA_STARTS or not is_sure:
            yield _condition(faults.FABRIC, "")
        elif unregistered_for >= FABRIC_WAIT:
            reason = "it is not registered with its NVLink fabric, so CUDA cannot start"
            yield _condition(faults.FABRIC, reason)
    elif vitals.fabric_error:  # with which CUDA starts
        reason = f"NVLink fabric registration failed with NVML error {vitals.fabric_error}"
        yield _condition(faults.FABRIC, reason if ever_worked else "")
    elif vitals.fabric_pending is not None or vitals.fabric_error is not None:
        yield _condition(faults.FABRIC, _fabric_trouble(vitals))


def _fabric_trouble(vitals: Vitals) -> str:
    if vitals.fabric_misconfigured:
        return "its NVLink fabric is configured wrongly"
    return "its NVLink fabric is unhealthy" if vitals.fabric_unhealthy else ""


def _condition(signal: str, reason: str) -> Condition:
    """A condition that is present if it has a reason."""
    return Condition(signal, Remedy.FABRIC, bool(reason), reason, spares_jobs=True)
