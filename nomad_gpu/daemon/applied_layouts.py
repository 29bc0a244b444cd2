"""Keeps the applied MIG layouts true: has those that were wiped restored, and forgets others.

This runs in the monitor's thread, so that the first fingerprint after a reboot has the instances.
"""

from collections.abc import Callable, Collection, Sequence

from nomad_gpu import installation
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.mig.restore import LayoutVerdict, applied_to, judge
from nomad_gpu.core.records import AppliedLayout, Intent, Observed
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.errors import BusyError
from nomad_gpu.model import Epoch
from nomad_gpu.workflows.local_node import LocalNode

OnGpus = Callable[[Collection[str]], None]  # given their UUIDs


class AppliedLayouts:
    """The check of the applied layouts against the GPUs, which restores or forgets each.

    `close` is called before MIG is turned on for some GPUs, and `read_back` after any restore.
    """

    def __init__(self, local: LocalNode, close: OnGpus, read_back: OnGpus) -> None:
        self._local, self._close, self._read_back = local, close, read_back
        self._given_up: set[tuple[str, Epoch]] = set()  # failures that could not be stored

    def hand_over(self, observed: Observed, intent: Intent) -> None:
        """Stores each successor's layout as its own, and forgets the old card."""
        if any(map(intent.has_records_of, observed.successors)):
            with self._local.store.edit_intent() as edited:
                for old, card in observed.successors.items():
                    if applied := applied_to(card, edited):
                        edited.layouts[card.gpu.uuid] = applied
                    edited.forget(old)

    def check(self, observed: Observed, intent: Intent) -> None:
        cards = [card for card in observed.cards if not card.closed]
        verdicts = [(card, judge(card, intent, self._local.config)) for card in cards]
        due = [
            card
            for card, verdict in verdicts
            if verdict is LayoutVerdict.RESTORE
            and (card.gpu.uuid, card.epoch) not in self._given_up
        ]
        if due and self._restore(observed, due):
            return  # the other verdicts are about an older scan now
        for card, verdict in verdicts:
            is_own = card.gpu.uuid in intent.layouts
            if is_own and verdict in (LayoutVerdict.CONFIRM, LayoutVerdict.FORGET):
                self._update(card, verdict, intent.revision)

    def _restore(self, observed: Observed, due: Sequence[KnownGpu]) -> bool:
        """Restores the cards' layouts. Returns False if it has to wait for another run to end."""
        installation.check_not_replaced()
        from nomad_gpu.workflows import runner
        from nomad_gpu.workflows.execution import Hooks

        uuids = tuple(card.gpu.uuid for card in due)

        def close_those_that_switch() -> None:
            if switching := [card.gpu.uuid for card in due if not card.gpu.mig_enabled]:
                self._close(switching)

        request = Request(Operation.RESTORE, uuids, Source.RESTORE, may_stop=False)
        hooks = Hooks(
            before_touching=close_those_that_switch, after_restoring=lambda: self._read_back(uuids)
        )
        try:
            runner.run(self._local, request, observed, hooks)
        except BusyError:
            return False
        except runner.GpusFailedError:
            self._given_up |= {(card.gpu.uuid, card.epoch) for card in due}
            raise
        return True

    def _update(self, card: KnownGpu, verdict: LayoutVerdict, revision: int) -> None:
        gpu, store = card.gpu, self._local.store
        with store.edit_intent() as intent:
            if intent.revision != revision:
                return  # the verdict is about an older intent; it is made again at the next change
            if verdict is LayoutVerdict.CONFIRM:
                intent.layouts[gpu.uuid] = AppliedLayout(
                    intent.applied_layout(gpu.uuid), card.epoch
                )
                return
            applied = describe(intent.layouts.pop(gpu.uuid).layout)
        reason = f"it was {applied}, and is now {describe(gpu.layout)}"
        store.history.record("forget-layout", f"GPU {gpu.index}", reason, gpu=gpu.uuid)
