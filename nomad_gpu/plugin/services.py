"""The gRPC methods. They read the monitor's snapshot, and never wait for NVML or HTTP."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import msgpack

from nomad_gpu import __version__, installation
from nomad_gpu.config import Config, parse_config
from nomad_gpu.core import reservation
from nomad_gpu.errors import ConfigError, RefusedError
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.mps import PIPE_VARIABLE, Daemon
from nomad_gpu.ops.monitor import Monitor
from nomad_gpu.ops.notices import Notices
from nomad_gpu.ops.snapshot import Snapshot
from nomad_gpu.plugin import messages
from nomad_gpu.plugin.wire import base_pb2, device_pb2, go_plugin_pb2, health_pb2

log = logging.getLogger(__name__)

Context = grpc.ServicerContext
_FIRST_SCAN_WAIT = 40.0  # Nomad waits 50 s, and restores tasks without devices it has not heard of
_SHORTEST_STATS_INTERVAL = 0.25


class Services:
    def __init__(self, on_shutdown: Callable[[], None]) -> None:
        self._on_shutdown = on_shutdown
        self._config = Config()
        self._monitor: Monitor | None = None
        self._starting = threading.Lock()

    def handlers(self) -> "list[grpc.GenericRpcHandler]":
        """Every method that proto/ declares, served by the method of the same name here."""
        return [
            grpc.method_handlers_generic_handler(
                service.full_name,
                {method.name: self._handler(module, method) for method in service.methods},
            )
            for module in (base_pb2, device_pb2, go_plugin_pb2, health_pb2)
            for service in module.DESCRIPTOR.services_by_name.values()
        ]

    def _handler(self, module: Any, method: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        serve = getattr(self, method.name)
        read = getattr(module, method.input_type.name).FromString
        write = getattr(module, method.output_type.name).SerializeToString
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(self._endless(serve), read, write)
        return grpc.unary_unary_rpc_method_handler(serve, read, write)

    def _endless(self, stream: Callable[[Any, Context], Iterator[Any]]) -> Any:
        """Nomad drops every device for good when a stream ends."""

        def guarded(request: Any, context: Context) -> Iterator[Any]:
            notices = Notices()
            while context.is_active():
                with notices.attempt(f"cannot send {stream.__name__}"):
                    yield from stream(request, context)
                time.sleep(1)

        return guarded

    def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> object:
        if request.service not in ("", "plugin"):
            context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)

    def Shutdown(self, request: object, context: Context) -> object:
        context.add_callback(self._on_shutdown)
        return go_plugin_pb2.Empty()

    def PluginInfo(self, request: object, context: Context) -> object:
        return base_pb2.PluginInfoResponse(
            type=base_pb2.PluginInfoResponse.DEVICE,
            plugin_api_versions=["v0.1.0"],
            plugin_version=__version__,
            name="nomad-gpu",
        )

    def ConfigSchema(self, request: object, context: Context) -> object:
        return base_pb2.ConfigSchemaResponse(spec=messages.config_spec(Config))

    def SetConfig(self, request: base_pb2.SetConfigRequest, context: Context) -> object:
        """Has no side effects: Nomad also launches the plugin only to validate the config."""
        try:
            given = msgpack.unpackb(request.msgpack_config) if request.msgpack_config else None
            self._config = parse_config(given or {})
        except (ConfigError, ValueError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"nomad-gpu config: {error}")
        return base_pb2.Empty()

    def Fingerprint(self, request: object, context: Context) -> Iterator[object]:
        inventory = sent = None
        for snapshot in self._snapshots(context):
            if snapshot.inventory is not inventory:
                inventory = snapshot.inventory
                if (fingerprint := messages.fingerprint(inventory)) != sent:
                    yield (sent := fingerprint)

    def Stats(self, request: device_pb2.StatsRequest, context: Context) -> Iterator[object]:
        interval = request.collection_interval.ToMilliseconds() / 1000 or 1.0
        self._started().stats_interval = max(interval, _SHORTEST_STATS_INTERVAL)
        for snapshot in self._snapshots(context):
            if snapshot.sampled_at:
                yield messages.stats(snapshot)

    def Reserve(self, request: device_pb2.ReserveRequest, context: Context) -> object:
        config = self._config
        try:
            if not config.enabled:
                raise RefusedError("nomad-gpu is turned off here (enabled = false)")
            offers = reservation.claim(request.device_ids, self._started().snapshot.inventory)
            wants_nodes = offers and config.device_delivery != "runtime"
            nodes = host.device_nodes(reservation.devices_of(offers)) if wants_nodes else []
            env, mounts = reservation.variables(offers, config), {}
            if offers and offers[0].scheme.mps:
                daemon = Daemon(config.state_dir, offers[0].device.uuid)
                env[PIPE_VARIABLE], mounts = str(daemon.pipes), daemon.mounts()
        except RefusedError as error:
            log.warning("refused a task: %s", error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self._started().keeper.note_handover(offers)
        return messages.reservation(env, nodes, mounts)

    def _started(self) -> Monitor:
        with self._starting:
            if self._monitor is None:
                self._monitor = Monitor(self._config)
                if self._config.enabled:
                    threading.Thread(target=self._monitor.run, name="monitor").start()
                    threading.Thread(target=_steward, args=[self._monitor], name="steward").start()
                else:
                    log.info("offering no devices, because enabled = false")
                    self._monitor.ready.set()
            return self._monitor

    def _snapshots(self, context: Context) -> Iterator[Snapshot]:
        """Each new snapshot, until Nomad hangs up."""
        monitor = self._started()

        def wake() -> None:
            with monitor.changed:
                monitor.changed.notify_all()

        context.add_callback(wake)
        monitor.ready.wait(_FIRST_SCAN_WAIT)
        while context.is_active():
            yield (latest := monitor.snapshot)
            with monitor.changed:
                while monitor.snapshot is latest and context.is_active():
                    monitor.changed.wait()


def _steward(monitor: Monitor) -> None:
    # Imported late, so that the first fingerprint does not wait. The API is down until then.
    monitor.ready.wait()
    try:
        from nomad_gpu.ops.steward import duties, run_duties

        chosen = duties(monitor)
    except Exception:
        if not installation.is_replaced():
            raise
    if not installation.is_replaced():  # or some of those modules are another version's
        run_duties(chosen, monitor.notices)
