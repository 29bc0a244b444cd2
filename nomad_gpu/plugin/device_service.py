"""Nomad's device methods. They read the monitor's snapshot, and never wait for NVML after that."""

import logging
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from nomad_gpu.config import Config
from nomad_gpu.daemon.background import Background
from nomad_gpu.daemon.facts import ReadingsWanted
from nomad_gpu.daemon.signal import Signal
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import RefusedError
from nomad_gpu.plugin import messages
from nomad_gpu.plugin.reserve import TurnedAwayError, reserve
from nomad_gpu.plugin.stats_message import StatsMessage
from nomad_gpu.plugin.wire import device_pb2

log = logging.getLogger(__name__)

Context = grpc.ServicerContext
_FIRST_SCAN_WAIT = 47.0  # Nomad waits 50 s, and restores tasks without devices it has not heard of
_RESERVE_WAIT = 200.0  # after a relaunch the servers still offer what the last process did
_SHORTEST_STATS_INTERVAL = 0.25


class DeviceService:
    """The handlers of Fingerprint, Stats and Reserve."""

    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._background: Background | None = None
        self._starting = threading.Lock()

    def Fingerprint(self, request: object, context: Context) -> Iterator[object]:
        def fingerprints() -> Iterator[object]:
            inventory = sent = None
            for snapshot in self._snapshots(context, self._started().changed):
                if snapshot.inventory is not inventory:
                    inventory = snapshot.inventory
                    if (fingerprint := messages.fingerprint(inventory)) != sent:
                        yield (sent := fingerprint)

        return _endless("Fingerprint", fingerprints, context)

    def Stats(self, request: device_pb2.StatsRequest, context: Context) -> Iterator[object]:
        def stats() -> Iterator[object]:
            background, message = self._started(), StatsMessage()
            interval = request.collection_interval.ToMilliseconds() / 1000 or 1.0
            background.post(ReadingsWanted(max(interval, _SHORTEST_STATS_INTERVAL)))
            for snapshot in self._snapshots(context, background.sampled):
                if snapshot.sampled_at:
                    yield message.of(snapshot)

        return _endless("Stats", stats, context)

    def Reserve(self, request: device_pb2.ReserveRequest, context: Context) -> object:
        try:
            if not self._config().enabled:
                raise RefusedError("nomad-gpu is turned off here (enabled = false)")
            if not self._started().ready.wait(_RESERVE_WAIT):
                raise RefusedError("the NVIDIA driver has not answered yet", fix="see Nomad's log")
            return reserve(list(request.device_ids), self._started(), self._config())
        except RefusedError as error:
            if not isinstance(error, TurnedAwayError):
                log.warning("refused a task: %s", error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _started(self) -> Background:
        """The plugin's threads, which start at the first call that needs them."""
        with self._starting:
            if self._background is None:
                self._background = Background(self._config())
                self._background.start()
            return self._background

    def _snapshots(self, context: Context, news: Signal) -> Iterator[Snapshot]:
        """The snapshot at each piece of news, until Nomad hangs up."""
        background = self._started()
        context.add_callback(news.fire)
        background.ready.wait(_FIRST_SCAN_WAIT)
        for _ in news.firings():
            if not context.is_active():
                return
            yield background.snapshot()


def _endless(
    name: str, stream: Callable[[], Iterator[object]], context: Context
) -> Iterator[object]:
    """A stream that outlives its errors: Nomad drops every device for good when one ends."""
    warning_log = WarningLog()
    while context.is_active():
        with warning_log.attempt(f"cannot send {name}"):
            yield from stream()
        time.sleep(1)
