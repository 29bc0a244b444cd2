"""What every Nomad plugin answers: health, shutdown, identity and configuration."""

from collections.abc import Callable

import grpc
import msgpack

from nomad_gpu import __version__
from nomad_gpu.config import Config, parse_config, schema
from nomad_gpu.errors import ConfigError
from nomad_gpu.plugin.wire import base_pb2, go_plugin_pb2, hclspec_pb2, health_pb2

Context = grpc.ServicerContext


class BaseServices:
    def __init__(self, on_shutdown: Callable[[], None]) -> None:
        self.config = Config()
        self._on_shutdown = on_shutdown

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
        return base_pb2.ConfigSchemaResponse(spec=_config_spec(Config))

    def SetConfig(self, request: base_pb2.SetConfigRequest, context: Context) -> object:
        """Has no side effects: Nomad also launches the plugin only to validate the config."""
        try:
            given = msgpack.unpackb(request.msgpack_config) if request.msgpack_config else None
            self.config = parse_config(given or {})
        except (ConfigError, ValueError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"nomad-gpu config: {error}")
        return base_pb2.Empty()


def _config_spec(settings: type) -> hclspec_pb2.Spec:
    """No defaults go in the spec: an unset key arrives as nil, and Config fills it."""
    specs = {}
    for name, kind in schema.kinds(settings).items():
        if isinstance(kind, schema.Value):
            specs[name] = hclspec_pb2.Spec(attr=hclspec_pb2.Attr(name=name, type=kind.hcl_type))
        elif kind.repeatable:
            blocks = hclspec_pb2.BlockList(name=name, nested=_config_spec(kind.settings))
            specs[name] = hclspec_pb2.Spec(block_list=blocks)
        else:
            block = hclspec_pb2.Block(name=name, nested=_config_spec(kind.settings))
            specs[name] = hclspec_pb2.Spec(block_value=block)
    return hclspec_pb2.Spec(object=hclspec_pb2.Object(attributes=specs))
