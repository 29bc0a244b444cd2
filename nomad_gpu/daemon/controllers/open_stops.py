"""Follows every stop to its end, whichever process sent it. No config key turns this off."""

import time

from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.facts import SystemJobEnded
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.state.stops import OpenStop
from nomad_gpu.workflows import stops

_PERIOD = 2.0
_IDLE_PERIOD = 5.0  # a command's stop is announced by nothing but its file
_USUAL_EXIT = 60.0  # assumed of an allocation that the token may not see


class OpenStopsController:
    """Settles stops whose answer was lost, and has Nomad replace system jobs once they end."""

    name = "open-stops"
    failure = "cannot find out what became of a stop"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._store = tools, tools.local.store

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None:
            return None
        if not self._store.stops.all():
            return _IDLE_PERIOD
        stops.settle(self._store, nomad.node)
        for record in self._store.stops.all():
            if record.confirmed and _has_ended(nomad.node, record):
                self._tools.post(SystemJobEnded(time.time()))
                self._store.stops.remove(record)
        return _PERIOD


def _has_ended(node: NomadNode, record: OpenStop) -> bool:
    try:
        status = node.status_of(record.allocation, record.namespace, stale=True)
    except ForbiddenError:
        return time.time() > record.sent_at + _USUAL_EXIT
    return status is None or not status.alive
