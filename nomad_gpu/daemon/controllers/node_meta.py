"""Re-partitions when the node's meta asks for another layout, with nobody watching."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from nomad_gpu.core.mig.layout import LayoutRequest, parse_request
from nomad_gpu.core.selection import ALL
from nomad_gpu.daemon.allocation_watch import AllocationWatch
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.errors import BusyError, NomadError, NomadGpuError, RefusedError
from nomad_gpu.model import Epoch, Gpu
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.text import printable
from nomad_gpu.workflows.drain import Pace
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.mig_apply import repartition
from nomad_gpu.workflows.mig_plan import by_selection

LAYOUT_KEY = "gpu.mig.layout"
STATE_KEY = "gpu.mig.state"


def _layouts_in(meta: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in meta.items() if f"{k}.".startswith(f"{LAYOUT_KEY}.") and v.strip()}


class NodeMetaController:
    def __init__(self, local: LocalNode, monitor: Monitor, link: AllocationWatch) -> None:
        self._local, self._monitor, self._link = local, monitor, link
        self._unreported: str | None = None
        self._resumed: set[tuple[str, Epoch]] = set()

    def step(self) -> None:
        node, cards = self._link.node, self._monitor.snapshot.observed.cards
        if node is None or all(card.problem for card in cards):
            return
        if self._unreported:
            node.set_meta({STATE_KEY: self._unreported})
            self._unreported = None
        meta, intent = node.meta(), self._local.store.read_intent()
        wanted = _layouts_in(meta)
        # A run that was killed, or that has had the reset which it asked for.
        unfinished = {
            (card.gpu.uuid, card.epoch)
            for card in cards
            if (change := intent.changes.get(card.gpu.uuid))
            and change.unattended
            and change.stalled
            if not (card.problem or (change.note and card.gpu.mig_pending))
        } - self._resumed
        due = wanted != intent.meta_layouts or unfinished or meta.get(STATE_KEY) == "pending"
        if not due or intent.lost:
            return
        # Without the right to report, nothing is changed.
        node.set_meta({STATE_KEY: "pending" if wanted else None})
        try:
            outcome = self._apply(node, wanted) if wanted else None
        except BusyError:
            return
        self._resumed |= unfinished
        # Stored last, so that a run which is killed starts again.
        with self._local.store.edit_intent() as edited:
            edited.meta_layouts = wanted
            if outcome in (None, "applied"):  # what is left is for a GPU that no key names now
                edited.changes = {k: c for k, c in edited.changes.items() if not c.unattended}
        self._unreported = outcome

    def _apply(self, node: NomadNode, wanted: Mapping[str, str]) -> str:
        local = self._local

        def still_wanted() -> bool:
            with suppress(NomadError):
                return _layouts_in(node.meta()) == wanted
            return True

        try:
            requests = self._requests(self._monitor.snapshot.observed.listed, wanted)
            if requests:
                pace = Pace(local.config.drain_deadline, unattended=True, still_wanted=still_wanted)
                repartition(local, lambda gpus: requests, pace, show=lambda plan: None)
        except BusyError:
            raise
        except NomadGpuError as error:
            reason = printable(str(error).replace("\n", "; "))[:500]
            local.store.history.record("layout-failed", "node meta", reason, **wanted)
            return f"failed: {reason}"
        return "applied"

    def _requests(self, gpus: Sequence[Gpu], wanted: Mapping[str, str]) -> dict[str, LayoutRequest]:
        keys = {f"{LAYOUT_KEY}.gpu{gpu.index}": gpu for gpu in gpus}
        if unknown := sorted(wanted.keys() - keys.keys() - {LAYOUT_KEY}):
            raise RefusedError(f"{unknown[0]} names no GPU here; the keys are {', '.join(keys)}")
        general = by_selection(self._local, [ALL], None)(gpus)
        requests = {}  # for every GPU, not only the changed keys, so that "applied" is true of all
        for key, gpu in keys.items():
            if text := wanted.get(key) or (gpu.uuid in general and wanted.get(LAYOUT_KEY)):
                requests[gpu.uuid] = parse_request(text)
        return requests
