"""The check for a change in a GPU's vitals, its links or its MIG mode."""

import time

import pynvml

from nomad_gpu.model import Event, Gpu
from nomad_gpu.nvidia.child.calls import Handle, Queries
from nomad_gpu.nvidia.child.links import live_links
from nomad_gpu.nvidia.child.vitals import RECOVERY_ACTION, WITNESSES, read_fields, read_vitals

_SLOW_PERIOD = 5.0  # most vitals come with an event, which has them read at once
_QUICK_PERIOD = 0.9  # of the one query that shows whether the GPU is in trouble


class ChangeDetector:
    """A check of one GPU against its last reading, cheap enough to make twice a second."""

    def __init__(self, gpu: Gpu, handle: Handle) -> None:
        self._gpu, self._card = gpu, Queries(handle)
        self._slow_due = time.monotonic() + _SLOW_PERIOD
        self._quick_due = 0.0

    def hurry(self, event: Event) -> None:
        """Has the next check read all the vitals, if the event is this GPU's."""
        if event.gpu == self._gpu.uuid:
            self._slow_due = 0.0

    def has_changed(self) -> bool:
        """Whether the GPU has changed. Raises NVMLError if a query that worked now fails."""
        gpu, card = self._gpu, self._card
        if self._have_vitals_changed():
            return True
        mode = card.get("MigMode") if gpu.mig_capable else None
        if not mode:
            return False
        pending_mode = not gpu.mig_enabled if gpu.mig_pending else gpu.mig_enabled
        return bool(mode != [gpu.mig_enabled, pending_mode])

    def _have_vitals_changed(self) -> bool:
        card, known = self._card, self._gpu.vitals
        if (now := time.monotonic()) >= self._slow_due:
            self._slow_due = now + _SLOW_PERIOD
            if card.get("UUID") not in (None, self._gpu.uuid):
                return True
            fresh = vars(read_vitals(card, self._gpu.mig_enabled))
            differs = any(fresh[name] not in (None, value) for name, value in vars(known).items())
            return differs or self._have_links_changed()
        if now < self._quick_due:
            return False
        self._quick_due = now + _QUICK_PERIOD
        if known.recovery_action is not None:
            action = read_fields(card, RECOVERY_ACTION).get(RECOVERY_ACTION)
            if action is not None:
                return action != known.recovery_action
        witness = next(iter(known.answering or WITNESSES))
        card.get(witness, *WITNESSES[witness])
        if card.error and known.answering:
            raise pynvml.NVMLError(card.error)
        return False

    def _have_links_changed(self) -> bool:
        if self._gpu.links is None:
            return False
        live = live_links(self._card)
        return live is not None and len(live) != len(self._gpu.links)
