"""`remote_control`: listens for requests from other machines, and has each one answered."""

import threading

from nomad_gpu.cluster.remote import paths
from nomad_gpu.daemon.controller import Tools, retry_pause
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import LONGEST_WAIT
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.workflows.remote.responder import Responder

_SHORTEST_PAUSE = 0.2  # however often the bell is rung
_WHILE_FULL, _AFTER_REFUSAL = 3.0, 60.0
_MOST_AT_ONCE = 16


class RemoteControlController:
    """Blocks on the node's doorbell, and gives each request that it then finds a thread."""

    name = "remote-control"
    failure = "cannot take commands from other machines"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._variables = tools, Variables(tools.local.http)
        self._responder: Responder | None = None
        self._bell_index: int | None = None  # at the latest look at the requests
        self._seen: dict[str, int] = {}  # the index of each request, by its exchange
        self._threads: list[threading.Thread] = []
        self._due = 0.0

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node and (self._responder is None or self._responder.node_id != nomad.node.id):
            self._responder, self._bell_index = Responder(self._tools.local, nomad.node.id), None
        if self._responder is None:
            return None
        if self._tools.monotonic() >= self._due:
            pause = self._listen(self._responder)
            self._due = self._tools.monotonic() + pause
        return self._due - self._tools.monotonic()

    def _listen(self, responder: Responder) -> float:
        """Waits for the doorbell, and takes new requests. Returns the seconds to pause."""
        bell = paths.doorbell(responder.node_id)
        try:
            rung = self._variables.watch(bell, self._bell_index or 0, LONGEST_WAIT)
            index = rung.index if rung else None
            if index is None:
                self._variables.write(bell, {})
            if index is None or index != self._bell_index:
                took_all = self._take_requests(responder)
                self._bell_index = index if took_all else None
                if not took_all:
                    return _WHILE_FULL
        except NomadError as error:
            self._bell_index = None
            return retry_pause(error, self.failure, self._tools.warning_log, _AFTER_REFUSAL)
        self._tools.warning_log.update(self.failure)
        return _SHORTEST_PAUSE

    def _take_requests(self, responder: Responder) -> bool:
        """Starts a thread for each new request. Returns False if some have to wait their turn."""
        listed = self._variables.under(paths.request(responder.node_id))
        self._seen = {name: index for name, index in self._seen.items() if name in listed}
        responder.forget_all_but(listed)
        for exchange, variable in listed.items():
            if self._seen.get(exchange) == variable.ModifyIndex:
                continue
            self._threads = [each for each in self._threads if each.is_alive()]
            if len(self._threads) >= _MOST_AT_ONCE:
                return False
            if work := responder.take(exchange):
                self._threads.append(threading.Thread(target=work, name="remote", daemon=True))
                self._threads[-1].start()
            self._seen[exchange] = variable.ModifyIndex
        return True
