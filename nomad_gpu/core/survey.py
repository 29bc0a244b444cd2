"""Folds each scan into what is known of the node's GPUs.

A GPU that stops answering stays known, with the reason. Dropping or renaming it would hide its
allocations from Nomad, which would then hand the same hardware out twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from nomad_gpu.model import Gpu, MigDevice, Scan

_Record = TypeVar("_Record", Gpu, MigDevice)


@dataclass(frozen=True)
class Card:
    """A GPU as it was last seen."""

    gpu: Gpu
    problem: str | None = None  # why the latest scan could not read it


def survey(known: Sequence[Card], scan: Scan) -> tuple[Card, ...]:
    earlier = {card.gpu.uuid: card.gpu for card in known}
    cards = [Card(_completed(gpu, earlier.pop(gpu.uuid, None))) for gpu in scan.gpus]
    for gpu in earlier.values():
        problem = scan.outage or scan.failures.get(gpu.index) or "the driver no longer lists it"
        cards.append(Card(gpu, problem))
    return tuple(sorted(cards, key=lambda card: (card.gpu.index, card.gpu.uuid)))


def _completed(gpu: Gpu, earlier: Gpu | None) -> Gpu:
    """Keep earlier answers to the queries that failed this time."""
    if earlier is None:
        return gpu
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
