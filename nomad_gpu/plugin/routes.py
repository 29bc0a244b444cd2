"""Finds the code for each gRPC method, and loads it only when Nomad first calls it.

Nomad launches the plugin three times at each start, and only the last needs the device service.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

import grpc

from nomad_gpu import installation

# By service: the modules of its messages and of its methods.
_SERVICES = {
    "grpc.health.v1.Health": ("health_pb2", "base_services"),
    "plugin.GRPCController": ("go_plugin_pb2", "base_services"),
    "hashicorp.nomad.plugins.base.proto.BasePlugin": ("base_pb2", "base_services"),
    "hashicorp.nomad.plugins.device.DevicePlugin": ("device_pb2", "device_service"),
}


class Routes(grpc.GenericRpcHandler):
    def __init__(self, on_shutdown: Callable[[], None], on_failure: Callable[[], NoReturn]) -> None:
        self._on_shutdown, self._on_failure = on_shutdown, on_failure
        self._servers: dict[str, Any] = {}

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler[Any, Any] | None:
        """gRPC calls this from one thread only."""
        service, _, name = details.method.lstrip("/").partition("/")
        if service not in _SERVICES:
            return None
        try:
            messages = import_module(f"nomad_gpu.plugin.wire.{_SERVICES[service][0]}")
            server = self._server(_SERVICES[service][1])
        except Exception:
            self._on_failure()  # an error on the Fingerprint stream would be for good
        declared = messages.DESCRIPTOR.services_by_name[service.rpartition(".")[2]]
        if (method := declared.methods_by_name.get(name)) is None:
            return None
        read = getattr(messages, method.input_type.name).FromString
        write = getattr(messages, method.output_type.name).SerializeToString
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(getattr(server, name), read, write)
        return grpc.unary_unary_rpc_method_handler(getattr(server, name), read, write)

    def _server(self, name: str) -> Any:
        if name not in self._servers:
            if name == "base_services":
                from nomad_gpu.plugin.base_services import BaseServices

                self._servers[name] = BaseServices(self._on_shutdown)
            else:
                from nomad_gpu.plugin.device_service import DeviceService

                base = self._server("base_services")
                self._servers[name] = DeviceService(lambda: base.config)
            if installation.is_replaced():
                raise ImportError("nomad-gpu was upgraded while it was starting")
        return self._servers[name]
