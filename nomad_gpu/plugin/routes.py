"""Routes each gRPC method in proto/ to the Python method of the same name."""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from nomad_gpu import installation
from nomad_gpu.plugin.base_services import BaseServices, Context
from nomad_gpu.plugin.wire import base_pb2, device_pb2, go_plugin_pb2, health_pb2

_Servicer = Callable[[], object]  # returns the object that has a service's methods


def routes(
    on_shutdown: Callable[[], None], on_failure: Callable[[], NoReturn]
) -> list[grpc.GenericRpcHandler]:
    """A handler for each service."""
    base, loading = BaseServices(on_shutdown), threading.Lock()
    device: object = None

    def device_service() -> object:
        """The device service, which is imported at its first call, and with it the daemon.

        Nomad launches the plugin three times at each start, and only the last launch needs them.
        """
        nonlocal device
        with loading:
            if device is None:
                try:
                    from nomad_gpu.plugin.device_service import DeviceService

                    installation.check_not_replaced()
                    device = DeviceService(lambda: base.config)
                except Exception:
                    # After an error on the Fingerprint stream, Nomad would never ask again.
                    on_failure()
            return device

    handlers = [_service(proto, lambda: base) for proto in (health_pb2, go_plugin_pb2, base_pb2)]
    return [*handlers, _service(device_pb2, device_service)]


def _service(proto: ModuleType, servicer: _Servicer) -> grpc.GenericRpcHandler:
    (service,) = proto.DESCRIPTOR.services_by_name.values()
    methods = {method.name: _method(method, servicer) for method in service.methods}
    return grpc.method_handlers_generic_handler(service.full_name, methods)


def _method(method: MethodDescriptor, servicer: _Servicer) -> Any:
    def answer(request: object, context: Context) -> Any:
        return getattr(servicer(), method.name)(request, context)

    decode = GetMessageClass(method.input_type).FromString
    encode = GetMessageClass(method.output_type).SerializeToString
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(answer, decode, encode)
    return grpc.unary_unary_rpc_method_handler(answer, decode, encode)
