"""Follows the planner's orders for this node by blocking query, in a thread of its own."""

import threading
import time
from typing import NoReturn

from nomad_gpu.core.on_demand.messages import FORMAT, ORDERS, ORDERS_LAST, Orders
from nomad_gpu.daemon.controller import Tools, retry_pause
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import LONGEST_WAIT, NomadHttp
from nomad_gpu.nomad.variables import Variables, decoded

_SHORTEST_PAUSE = 0.1
_FAILURE = "cannot read the planner's orders"


class OrderWatch:
    """The latest orders. They lapse unless the planner keeps writing them."""

    def __init__(self, tools: Tools) -> None:
        self._node_id = ""
        self._tools = tools
        self._variables = Variables(NomadHttp(tools.local.config.nomad))
        self._latest, self._index = (Orders(), 0.0), 0
        self._thread = threading.Thread(target=self._run, name="order-watch", daemon=True)

    def follow(self, node_id: str) -> None:
        self._node_id = node_id
        if not self._thread.is_alive():
            self._thread.start()

    def in_force(self, edition: str) -> Orders:
        """No orders, unless they are recent and answer the report of that edition."""
        orders, heard_at = self._latest
        is_recent = self._tools.monotonic() < heard_at + ORDERS_LAST
        is_answer = (orders.format, orders.edition) == (FORMAT, edition)
        return orders if is_recent and is_answer else Orders()

    def _run(self) -> NoReturn:
        warning_log = WarningLog()
        while True:
            try:
                self._listen()
                warning_log.update(_FAILURE)
                time.sleep(_SHORTEST_PAUSE)
            except NomadError as error:
                time.sleep(retry_pause(error, _FAILURE, warning_log))

    def _listen(self) -> None:
        path = ORDERS + self._node_id
        document = self._variables.watch(path, self._index, LONGEST_WAIT)
        if document is None:  # a read of a missing variable wakes for every other one
            self._variables.create(path, Orders())
            self._index = 0
        elif document.index != self._index:
            self._index = document.index
            self._latest = decoded(document, Orders) or Orders(), self._tools.monotonic()
            self._tools.wake()
