"""The rules for which GPUs our processes must keep closed, since an open one cannot be reset."""

from collections.abc import Sequence
from dataclasses import dataclass

from nomad_gpu.config import Config
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.availability import awaits_reset
from nomad_gpu.core.records import Intent, Observed


@dataclass(frozen=True)
class Closing:
    """The UUIDs of the GPUs to keep closed, by the reason.

    The first three differ only on a node that cannot close one GPU alone. There, any that is
    `needed` has every GPU closed. So has any that is `pending`, except for brief looks. One that
    is `spare` is left open.
    """

    needed: frozenset[str] = frozenset()  # closed for a drain or a change
    pending: frozenset[str] = frozenset()  # waiting for a change of MIG mode
    spare: frozenset[str] = frozenset()  # ignored or faulty
    silent: frozenset[str] = frozenset()  # lost or hung, and so not to be asked
    wants_look: bool = False  # a GPU that is not to be closed cannot serve until it is read again
    busy: bool = False  # a mode change or a reset is under way, which even a brief look would fail

    @property
    def may_look(self) -> bool:
        """Whether to open every GPU for a moment, though some are `needed`."""
        return self.wants_look and not self.busy

    @property
    def all(self) -> frozenset[str]:
        return self.needed | self.pending | self.spare


def waiting_for_others(observed: Observed, config: Config) -> dict[str, KnownGpu]:
    """The cards that someone else has to reset or partition, by UUID."""
    return {
        card.gpu.uuid: card
        for card in observed.cards
        if card.awaits_mode_change or awaits_reset(card, observed, config)
    }


def to_close(cards: Sequence[KnownGpu], intent: Intent, config: Config, boot: str) -> Closing:
    """What operators asked to have closed. Every GPU is still opened once after a reboot."""
    met = {card.gpu.uuid for card in cards if card.last_epoch.boot == boot}
    needed = frozenset(uuid for uuid in met if intent.is_released(uuid))
    ignored = frozenset(met.intersection(config.ignored_gpu_ids))
    wants_look = any(
        card.outdated or card.problem or card.withheld_until or card.gpu.uuid not in met
        for card in cards
        if not (card.missing or card.gpu.uuid in needed | ignored)
        if not intent.is_changing(card.gpu.uuid)
    )
    busy = any(intent.is_changing(uuid) or intent.is_resetting(uuid) for uuid in needed)
    return Closing(needed, spare=ignored, wants_look=wants_look, busy=busy)
