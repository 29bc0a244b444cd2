"""Keeps this node's newest history where other machines can read it.

A node with `remote_control` reports all of it. One that only has on-demand GPUs reports its stops.
"""

from collections import defaultdict

from nomad_gpu.cluster.remote import paths
from nomad_gpu.daemon.controller import Tools, retry_pause
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.workflows.remote.history import publish

_PERIOD = 2.0  # a command's entry is announced by nothing but the file
_AFTER_REFUSAL = 600.0


class HistoryReportController:
    """Writes the history, and each namespace's stops, whenever they have changed."""

    name = "history-report"
    failure = "cannot report the history to other machines"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._store = tools, tools.local.store
        self._variables = Variables(tools.local.http)
        self._reported: object = None  # the node, and the stamp that its history had
        self._newest: dict[str, object] = {}  # by path: the number of entries, and the last
        self._due = 0.0

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None:
            return None
        now, state = self._tools.monotonic(), (nomad.node.id, self._store.history.stamp())
        if state != self._reported and now >= self._due:
            try:
                self._report(nomad.node.id)
            except NomadError as error:
                pause = retry_pause(error, self.failure, self._tools.warning_log, _AFTER_REFUSAL)
                self._due = now + pause
            else:
                self._reported, self._due = state, now + _PERIOD
                self._tools.warning_log.update(self.failure)
        return _PERIOD

    def _report(self, node_id: str) -> None:
        entries = self._store.history.entries()
        by_path = defaultdict(list)
        if self._tools.local.config.remote_control:
            by_path[paths.history(node_id)] = entries
        for entry in entries:
            if entry.action == "stop" and (namespace := entry.evidence.get("namespace")):
                by_path[paths.stops(namespace, node_id)].append(entry)
        for path, some in by_path.items():
            newest = len(some), some[-1:]
            if self._newest.get(path) != newest:
                publish(self._variables, path, some)
                self._newest[path] = newest
