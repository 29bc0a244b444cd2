"""Makes the last applied layouts again after a reboot or driver reload, once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.layout import describe
from nomad_gpu.core.records import State
from nomad_gpu.core.restore import Verdict, judge
from nomad_gpu.core.survey import Card
from nomad_gpu.errors import BusyError, DriverError
from nomad_gpu.model import Epoch
from nomad_gpu.nvidia.reshape import reshape
from nomad_gpu.ops.cordons import cordon
from nomad_gpu.state.store import Store


class Restorer:
    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store = config, store
        self._tried: set[tuple[str, Epoch]] = set()

    def run(self, cards: Sequence[Card], state: State, let_go: Callable[[], None]) -> bool:
        """Whether it touched a GPU, after calling `let_go`."""
        verdicts = [(card, judge(card, state, self._config)) for card in cards]
        due = [
            card
            for card, verdict in verdicts
            if verdict is Verdict.RESTORE and (card.gpu.uuid, card.epoch) not in self._tried
        ]
        if due:
            with suppress(BusyError), self._store.repartitioning():
                let_go()
                for card in due:
                    self._restore(card, state)
                return True
        for card, verdict in verdicts:
            if verdict in (Verdict.CONFIRM, Verdict.FORGET):
                self._update(card, verdict, state.revision)
        return False

    def _restore(self, card: Card, state: State) -> None:
        gpu, layout = card.gpu, state.layouts[card.gpu.uuid].layout
        self._tried.add((gpu.uuid, card.epoch))
        try:
            reshape(gpu, layout, (), report=lambda step: None)
        except DriverError as error:
            cordon(self._store, [gpu], f"could not restore {describe(layout)}: {error}")
            with self._store.edit() as edited:
                edited.layouts.pop(gpu.uuid, None)
        else:
            reason = f"made {describe(layout)} again after a reboot or driver reload"
            self._store.history.record("restore", f"GPU {gpu.index}", reason, gpu=gpu.uuid)

    def _update(self, card: Card, verdict: Verdict, revision: int) -> None:
        gpu = card.gpu
        with self._store.edit() as state:
            if state.revision != revision:
                return  # the verdict is about an older state; it is made again at the next change
            if verdict is Verdict.CONFIRM:
                state.layouts[gpu.uuid] = replace(state.layouts[gpu.uuid], epoch=card.epoch)
                return
            applied = describe(state.layouts.pop(gpu.uuid).layout)
        reason = f"it was {applied}, and is now {describe(gpu.layout)}"
        self._store.history.record("forget-layout", f"GPU {gpu.index}", reason, gpu=gpu.uuid)
