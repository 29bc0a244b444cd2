"""`mig_from_meta`: re-partitions when the node's meta asks for another layout."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from nomad_gpu.backoff import Backoff
from nomad_gpu.core.advance import needs_new_scan
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig import meta
from nomad_gpu.core.mig.meta import LayoutState, Wanted
from nomad_gpu.core.records import Intent, MetaResult, Observed
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.facts import MetaJudged
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import BusyError, CalledOffError, NomadError, RefusedError
from nomad_gpu.model import Epoch
from nomad_gpu.nomad.acl import acls_are_on
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows import meta_layouts
from nomad_gpu.workflows.execution import Hooks, names_of

_POLL_PERIOD = 2.0  # Nomad has no blocking query for a client's own meta
_BACKOFF = Backoff(5.0, 60.0)  # after a run that had to wait


class NodeMetaController:
    """Polls the meta, re-partitions each GPU that has no result, and reports in the meta.

    The report is worked out afresh at every poll, from the GPUs as they are.
    """

    name = "node-meta"
    failure = "cannot follow the node's meta"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._local, self._config = tools, tools.local, tools.local.config
        self._poll_at = self._retry_at = self._retry_pause = 0.0
        self._meta: dict[str, str] = {}  # as last read, with our own writes since
        self._resumed: set[tuple[str, Epoch]] = set()

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None:
            return None
        if self._tools.monotonic() >= self._poll_at:
            pause = _POLL_PERIOD
            with self._tools.warning_log.attempt(self.failure):
                pause = self._poll(nomad.node, snapshot)
            self._poll_at = self._tools.monotonic() + pause
        return self._poll_at - self._tools.monotonic()

    def _poll(self, node: NomadNode, snapshot: Snapshot) -> float:
        """Reads the meta, acts on it and reports. Returns the seconds until the next poll."""
        self._meta, intent = node.meta(), self._local.store.read_intent()
        wanted, observed = meta.wanted_in(self._meta), snapshot.observed
        if needs_new_scan(snapshot.intent, intent):
            return _POLL_PERIOD
        if intent.lost:
            self._report(node, wanted, LayoutState(waiting_for=f"an operator, since {intent.lost}"))
            return _POLL_PERIOD
        try:
            meta.check(wanted, observed.listed)
        except RefusedError as error:
            self._report(node, wanted, LayoutState(failure=str(error)))
            return _POLL_PERIOD
        results = self._take_up(observed, intent, wanted)
        texts = self._texts(observed, wanted)
        unfinished = _unfinished(observed, intent) - self._resumed
        due = [
            card
            for card in texts
            if not card.problem
            if card.gpu.uuid not in results or (card.gpu.uuid, card.epoch) in unfinished
        ]
        if due and self._tools.monotonic() < self._retry_at and wanted == intent.meta_layouts:
            return _POLL_PERIOD
        if due:
            return self._run(node, observed, wanted, due, unfinished)
        states = [
            meta.state_of(card, results.get(card.gpu.uuid), text, intent, self._config)
            for card, text in texts.items()
        ]
        if meta.LAYOUT_KEY in wanted and _has_unknown_gpu(snapshot):
            states.append(LayoutState(waiting_for="a GPU that has never answered"))
        self._report(node, wanted, meta.together(states))
        return _POLL_PERIOD

    def _texts(self, observed: Observed, wanted: Wanted) -> dict[KnownGpu, str]:
        """The value for each GPU that has one."""
        cards = (card for card in observed.cards if not card.missing)
        return {c: text for c in cards if (text := meta.text_for(c.gpu, wanted, self._config))}

    def _take_up(self, observed: Observed, intent: Intent, wanted: Wanted) -> dict[str, MetaResult]:
        """Stores the meta that is now followed, with the results that still count under it."""
        before = intent.meta_layouts, intent.meta_results
        if intent.meta_results is None:
            intent = replace(intent, meta_results=self._adopted(observed, intent))
        retry = meta.asks_for_retry(self._meta)
        results = meta.results_kept(observed.cards, intent, wanted, self._config, retry)
        texts = self._texts(observed, wanted)
        for card, text in texts.items():
            result = results.get(card.gpu.uuid)
            if result and meta.changed_since_failure(card, result, intent):
                now = meta_layouts.adopt(self._local, card, text)
                results[card.gpu.uuid] = replace(result, layout=now.layout) if now.failure else now
        covered = {card.gpu.uuid for card in texts}
        if before != (wanted, results) or _abandoned(intent, covered):
            with self._local.store.edit_intent() as edited:
                edited.meta_layouts, edited.meta_results = dict(wanted), results
                for uuid in _abandoned(edited, covered):
                    del edited.changes[uuid]
        return results

    def _adopted(self, observed: Observed, intent: Intent) -> dict[str, MetaResult]:
        return {
            card.gpu.uuid: meta_layouts.adopt(self._local, card, text)
            for card, text in self._texts(observed, intent.meta_layouts).items()
            if not card.problem
        }

    def _run(
        self,
        node: NomadNode,
        observed: Observed,
        wanted: Wanted,
        due: list[KnownGpu],
        unfinished: set[tuple[str, Epoch]],
    ) -> float:
        """Re-partitions the GPUs and stores the results. Returns the seconds to the next poll."""

        def texts_in(layouts: Wanted) -> dict[str, str]:
            return {c.gpu.uuid: meta.text_for(c.gpu, layouts, self._config) or "" for c in due}

        def still_wanted() -> bool:
            self._meta = node.meta()
            return texts_in(meta.wanted_in(self._meta)) == texts_in(wanted)

        def on_waiting(what: str) -> None:
            with suppress(NomadError):
                self._report(node, meta.wanted_in(self._meta), LayoutState(waiting_for=what))

        first = LayoutState(waiting_for=f"the re-partition of {names_of([c.gpu for c in due])}")
        state_for = meta.report(wanted, first)[meta.STATE_FOR_KEY]
        if not self._meta.get(meta.WAITING_KEY) or self._meta.get(meta.STATE_FOR_KEY) != state_for:
            self._report(node, wanted, first)  # without the right to report, nothing is changed
        hooks = Hooks(still_wanted=still_wanted, on_waiting=on_waiting)
        try:
            results = meta_layouts.apply(self._local, observed, texts_in(wanted), hooks)
        except CalledOffError:
            return 0.0
        except BusyError as error:
            on_waiting(f"this to pass: {error.cause}")
            self._retry_pause = _BACKOFF.after(self._retry_pause)
            spread = random.uniform(0.5, 1.0)  # so that a fleet does not ask all at once
            self._retry_at = self._tools.monotonic() + self._retry_pause * spread
            return _POLL_PERIOD
        self._retry_pause = 0.0
        self._resumed |= unfinished
        with self._local.store.edit_intent() as intent:
            intent.meta_results = (intent.meta_results or {}) | results
        return _POLL_PERIOD

    @cached_property
    def _has_acls(self) -> bool:
        return acls_are_on(self._local.http)

    def _report(self, node: NomadNode, wanted: Wanted, state: LayoutState) -> None:
        """Writes the plugin's keys, if they differ. Each write reaches the servers."""
        self._tools.post(MetaJudged(bool(state.failure)))
        nameless = meta.without_job_names(state)
        values = meta.report(wanted, nameless if nameless != state and self._has_acls else state)
        if all(self._meta.get(key) == value for key, value in values.items()):
            return
        node.set_meta(values)
        self._meta = {key: text for key, text in (self._meta | values).items() if text is not None}
        if state.failure:
            reason = meta.one_line(state.failure)
            self._local.store.history.record("layout-failed", "node meta", reason, **wanted)


def _has_unknown_gpu(snapshot: Snapshot) -> bool:
    """Whether there may be a GPU with MIG that the key for all of them has not reached."""
    cards = [card for card in snapshot.observed.cards if not card.missing]
    is_nameless = not snapshot.complete and not any(card.problem for card in cards)
    return is_nameless or not all(card.gpu.described for card in cards)


def _abandoned(intent: Intent, covered: set[str]) -> list[str]:
    """The GPUs on which our run ended early, and that no key names now."""
    stalled = (uuid for uuid, each in intent.changes.items() if each.unattended and each.stalled)
    return [uuid for uuid in stalled if uuid not in covered]


def _unfinished(observed: Observed, intent: Intent) -> set[tuple[str, Epoch]]:
    """The GPUs on which our run was killed, or has had the reset that it asked for."""
    return {
        (card.gpu.uuid, card.epoch)
        for card in observed.cards
        if (change := intent.changes.get(card.gpu.uuid)) and change.unattended and change.stalled
        if not (card.problem or (change.note and card.gpu.mig_pending))
    }
