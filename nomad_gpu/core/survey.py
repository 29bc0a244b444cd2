"""Folds each scan into what is known of the node's GPUs.

A GPU that stops answering stays known, with the reason. Dropping or renaming it would hide its
allocations from Nomad, which would then hand the same hardware out twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from nomad_gpu.model import Epoch, Gpu, MigDevice, Scan

WITHHOLD_SECONDS = 120.0

_Record = TypeVar("_Record", Gpu, MigDevice)


@dataclass(frozen=True)
class Card:
    """A GPU as it was last seen."""

    gpu: Gpu
    problem: str | None = None  # why the latest scan could not read it
    epoch: Epoch = Epoch()
    # After a reboot took its MIG instances: until when another tool may have it to itself.
    withheld_until: float | None = None
    silent: bool = False  # the problem is the card's own: it is lost or hung


def survey(known: Sequence[Card], scan: Scan, now: float = 0.0) -> tuple[Card, ...]:
    earlier = {card.gpu.uuid: card for card in known}
    cards = [_seen(gpu, earlier.pop(gpu.uuid, None), scan.epoch, now) for gpu in scan.gpus]
    for card in earlier.values():
        index = card.gpu.index
        if index in scan.left:
            cards.append(card)
        elif problem := scan.outage or scan.failures.get(index):
            cards.append(replace(card, problem=problem, silent=index in scan.silent))
        elif card.epoch.boot == scan.epoch.boot:  # across a reboot, it was taken out
            cards.append(replace(card, problem="the driver no longer lists it", silent=True))
    return tuple(sorted(cards, key=lambda card: (card.gpu.index, card.gpu.uuid)))


def _seen(gpu: Gpu, earlier: Card | None, epoch: Epoch, now: float) -> Card:
    if earlier is None:
        return Card(gpu, epoch=epoch)
    until = earlier.withheld_until
    if earlier.epoch != epoch and (earlier.gpu.mig_enabled or until):
        until = now + WITHHOLD_SECONDS
    if gpu.mig_devices or (until and now >= until):
        until = None
    return Card(_completed(gpu, earlier.gpu), None, epoch, until)


def _completed(gpu: Gpu, earlier: Gpu) -> Gpu:
    """Keep earlier answers to the queries that failed this time."""
    before = {mig.uuid: mig for mig in earlier.mig_devices}
    migs = tuple(
        _fill(mig, before[mig.uuid])
        if mig.uuid in before and mig.profile in (None, before[mig.uuid].profile)
        else mig
        for mig in gpu.mig_devices
    )
    return replace(_fill(gpu, earlier), mig_devices=migs)


def _fill(record: _Record, earlier: _Record) -> _Record:
    missing = (field.name for field in fields(record) if getattr(record, field.name) is None)
    return replace(record, **{name: getattr(earlier, name) for name in missing})
