"""The table of every gRPC method that the plugin answers, and the code that answers it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import Message

from nomad_gpu import installation
from nomad_gpu.config import Config
from nomad_gpu.plugin.base_services import BaseServices, Context
from nomad_gpu.plugin.wire import base_pb2, device_pb2, go_plugin_pb2, health_pb2

if TYPE_CHECKING:
    from nomad_gpu.plugin.device_service import DeviceService

_Request = TypeVar("_Request", bound=Message)


def routes(
    on_shutdown: Callable[[], None], on_failure: Callable[[], NoReturn]
) -> list[grpc.GenericRpcHandler]:
    """A handler for each service in proto/."""
    base = BaseServices(on_shutdown)
    device = _LateDeviceService(lambda: base.config, on_failure)
    services: dict[str, dict[str, grpc.RpcMethodHandler[Any, Any]]] = {
        "grpc.health.v1.Health": {
            "Check": _unary(base.Check, health_pb2.HealthCheckRequest),
        },
        "plugin.GRPCController": {
            "Shutdown": _unary(base.Shutdown, go_plugin_pb2.Empty),
        },
        "hashicorp.nomad.plugins.base.proto.BasePlugin": {
            "PluginInfo": _unary(base.PluginInfo, base_pb2.Empty),
            "ConfigSchema": _unary(base.ConfigSchema, base_pb2.Empty),
            "SetConfig": _unary(base.SetConfig, base_pb2.SetConfigRequest),
        },
        "hashicorp.nomad.plugins.device.DevicePlugin": {
            "Fingerprint": _stream(device.Fingerprint, device_pb2.FingerprintRequest),
            "Stats": _stream(device.Stats, device_pb2.StatsRequest),
            "Reserve": _unary(device.Reserve, device_pb2.ReserveRequest),
        },
    }
    return [grpc.method_handlers_generic_handler(name, table) for name, table in services.items()]


class _LateDeviceService:
    """A stand-in that imports the device service, and with it the daemon, at the first call.

    Nomad launches the plugin three times at each start, and only the last launch needs them.
    """

    def __init__(self, config: Callable[[], Config], on_failure: Callable[[], NoReturn]) -> None:
        self._config = config
        self._on_failure = on_failure
        self._service: DeviceService | None = None
        self._loading = threading.Lock()

    def Fingerprint(
        self, request: device_pb2.FingerprintRequest, context: Context
    ) -> Iterator[object]:
        return self._loaded().Fingerprint(request, context)

    def Stats(self, request: device_pb2.StatsRequest, context: Context) -> Iterator[object]:
        return self._loaded().Stats(request, context)

    def Reserve(self, request: device_pb2.ReserveRequest, context: Context) -> object:
        return self._loaded().Reserve(request, context)

    def _loaded(self) -> DeviceService:
        with self._loading:
            if self._service is None:
                try:
                    from nomad_gpu.plugin.device_service import DeviceService

                    installation.check_not_replaced()
                    self._service = DeviceService(self._config)
                except Exception:
                    # After an error on the Fingerprint stream, Nomad would never ask again.
                    self._on_failure()
            return self._service


def _unary(
    method: Callable[[_Request, Context], object], request: type[_Request]
) -> grpc.RpcMethodHandler[_Request, Any]:
    return grpc.unary_unary_rpc_method_handler(method, request.FromString, _serialize)


def _stream(
    method: Callable[[_Request, Context], Iterator[object]], request: type[_Request]
) -> grpc.RpcMethodHandler[_Request, Any]:
    return grpc.unary_stream_rpc_method_handler(method, request.FromString, _serialize)


def _serialize(response: Message) -> bytes:
    return response.SerializeToString()
