"""Makes the last applied layouts again after a reboot, a driver reload or a reset by hand."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.mig.restore import Verdict, judge
from nomad_gpu.core.records import Intent
from nomad_gpu.errors import BusyError, DriverError
from nomad_gpu.model import Epoch, Layout
from nomad_gpu.nvidia.reshape import rebuild, reshape
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.nvidia.session import Session
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.cordon import cordon

Step = Callable[[Collection[str]], None]  # given the UUIDs of some GPUs


class MigRestore:
    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store = config, store
        self._failed: set[tuple[str, Epoch]] = set()  # in case that could not be stored

    def run(self, cards: Sequence[KnownGpu], intent: Intent, let_go: Step, read_back: Step) -> None:
        """`let_go` is called before MIG is turned on, and `read_back` after any restore."""
        verdicts = [(card, judge(card, intent, self._config)) for card in cards]
        due = [
            card
            for card, verdict in verdicts
            if verdict is Verdict.RESTORE and (card.gpu.uuid, card.epoch) not in self._failed
        ]
        if due:
            with suppress(BusyError), self._store.repartitioning():
                self._restore_all(due, intent, let_go, read_back)
                return
        for card, verdict in verdicts:
            if verdict in (Verdict.CONFIRM, Verdict.FORGET):
                self._update(card, verdict, intent.revision)

    def _restore_all(
        self, due: Sequence[KnownGpu], intent: Intent, let_go: Step, read_back: Step
    ) -> None:
        """One session does it all, and stays open to the end, so that no GPU is woken twice."""
        with ExitStack() as stack:
            session = None
            with suppress(DriverError):  # each GPU then fails by itself, with its own reason
                session = stack.enter_context(open_only([card.gpu for card in due]))
            if switching := [card.gpu.uuid for card in due if not card.gpu.mig_enabled]:
                let_go(switching)
            for card in due:
                self._restore(session, card, intent.layouts[card.gpu.uuid].layout)
            read_back([card.gpu.uuid for card in due])

    def _restore(self, session: Session | None, card: KnownGpu, layout: Layout) -> None:
        gpu = card.gpu
        try:
            if session is None or session.is_closed or not rebuild(session, gpu, layout, _quietly):
                reshape(gpu, layout, (), _quietly)
        except DriverError as error:
            self._failed.add((gpu.uuid, card.epoch))
            cordon(self._store, [gpu], f"could not restore {describe(layout)}: {error}")
            with self._store.edit_intent() as edited:
                edited.layouts.pop(gpu.uuid, None)
            self._failed.discard((gpu.uuid, card.epoch))
        else:
            cause = "a reset" if card.emptied else "a reboot or driver reload"
            reason = f"made {describe(layout)} again after {cause}"
            self._store.history.record("restore", f"GPU {gpu.index}", reason, gpu=gpu.uuid)

    def _update(self, card: KnownGpu, verdict: Verdict, revision: int) -> None:
        gpu = card.gpu
        with self._store.edit_intent() as intent:
            if intent.revision != revision:
                return  # the verdict is about an older state; it is made again at the next change
            if verdict is Verdict.CONFIRM:
                intent.layouts[gpu.uuid] = replace(intent.layouts[gpu.uuid], epoch=card.epoch)
                return
            applied = describe(intent.layouts.pop(gpu.uuid).layout)
        reason = f"it was {applied}, and is now {describe(gpu.layout)}"
        self._store.history.record("forget-layout", f"GPU {gpu.index}", reason, gpu=gpu.uuid)


def _quietly(step: str) -> None:
    """The history gets one entry for the whole restore, and none for its steps."""
