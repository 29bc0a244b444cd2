"""`mig_from_meta`: re-partitions when the node's meta asks for another layout."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from nomad_gpu.core.mig.layout import LayoutRequest, parse_request
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.core.selection import ALL
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import BusyError, NomadError, NomadGpuError, RefusedError
from nomad_gpu.model import Epoch, Gpu
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.text import printable
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import Hooks
from nomad_gpu.workflows.mig_plan import by_selection

LAYOUT_KEY = "gpu.mig.layout"
STATE_KEY = "gpu.mig.state"
_PENDING, _APPLIED = "pending", "applied"  # the values of STATE_KEY, beside "failed: REASON"
_POLL_PERIOD = 2.0  # Nomad has no blocking query for a client's own meta


def _layouts_in(meta: Mapping[str, str]) -> dict[str, str]:
    return {
        key: text
        for key, text in meta.items()
        if (key == LAYOUT_KEY or key.startswith(f"{LAYOUT_KEY}.")) and text.strip()
    }


class NodeMetaController:
    """Polls the meta, runs the re-partition with nobody watching, and reports in the meta."""

    name = "node-meta"
    failure = "cannot follow the node's meta"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._local = tools, tools.local
        self._poll_at = 0.0
        self._unreported: str | None = None
        self._resumed: set[tuple[str, Epoch]] = set()

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None or all(card.problem for card in snapshot.observed.cards):
            return None
        if self._tools.monotonic() >= self._poll_at:
            with self._tools.warning_log.attempt(self.failure):
                self._poll(nomad.node, snapshot.observed)
            self._poll_at = self._tools.monotonic() + _POLL_PERIOD
        return self._poll_at - self._tools.monotonic()

    def _poll(self, node: NomadNode, observed: Observed) -> None:
        if self._unreported:
            node.set_meta({STATE_KEY: self._unreported})
            self._unreported = None
        meta, intent = node.meta(), self._local.store.read_intent()
        wanted, unfinished = _layouts_in(meta), _unfinished(observed, intent) - self._resumed
        is_due = wanted != intent.meta_layouts or unfinished or meta.get(STATE_KEY) == _PENDING
        if not is_due or intent.lost:
            return
        # Without the right to report, nothing is changed.
        node.set_meta({STATE_KEY: _PENDING if wanted else None})
        try:
            outcome = self._apply(node, observed, wanted) if wanted else None
        except BusyError:
            return
        self._resumed |= unfinished
        # Stored last, so that a run which is killed starts again.
        with self._local.store.edit_intent() as edited:
            edited.meta_layouts = wanted
            if outcome in (None, _APPLIED):  # what is left is for a GPU that no key names now
                for uuid, change in list(edited.changes.items()):
                    if change.unattended and change.stalled:
                        del edited.changes[uuid]
        self._unreported = outcome

    def _apply(self, node: NomadNode, observed: Observed, wanted: Mapping[str, str]) -> str:
        """Makes the layouts, and returns what to report."""

        def still_wanted() -> bool:
            with suppress(NomadError):
                return _layouts_in(node.meta()) == wanted
            return True

        try:
            if layouts := self._layouts_for(observed.listed, wanted):
                request = Request(
                    Operation.REPARTITION,
                    tuple(layouts),
                    Source.NODE_META,
                    may_stop=True,
                    seconds=self._local.config.drain_deadline,
                    layouts=layouts,
                )
                runner.run(self._local, request, observed, Hooks(still_wanted=still_wanted))
        except BusyError:
            raise
        except NomadGpuError as error:
            reason = printable("; ".join(str(error).splitlines()))[:500]
            self._local.store.history.record("layout-failed", "node meta", reason, **wanted)
            return f"failed: {reason}"
        return _APPLIED

    def _layouts_for(
        self, gpus: Sequence[Gpu], wanted: Mapping[str, str]
    ) -> dict[str, LayoutRequest]:
        """The layout of every GPU that a key covers, so that "applied" is true of them all."""
        keys = {f"{LAYOUT_KEY}.gpu{gpu.index}": gpu for gpu in gpus}
        if unknown := sorted(wanted.keys() - keys.keys() - {LAYOUT_KEY}):
            cause = f"{unknown[0]} names no GPU here"
            raise RefusedError(cause, fix=f"the keys are {', '.join(keys)}")
        covered = by_selection(self._local, [ALL], None)(gpus)  # by the key for all of them
        layouts = {}
        for key, gpu in keys.items():
            if key in wanted:
                layouts[gpu.uuid] = parse_request(wanted[key])
            elif gpu.uuid in covered and LAYOUT_KEY in wanted:
                layouts[gpu.uuid] = parse_request(wanted[LAYOUT_KEY])
        return layouts


def _unfinished(observed: Observed, intent: Intent) -> set[tuple[str, Epoch]]:
    """The GPUs on which our run was killed, or has had the reset that it asked for."""
    return {
        (card.gpu.uuid, card.epoch)
        for card in observed.cards
        if (change := intent.changes.get(card.gpu.uuid)) and change.unattended and change.stalled
        if not (card.problem or (change.note and card.gpu.mig_pending))
    }
