"""The gRPC methods that every Nomad plugin has: health, shutdown, identity and configuration."""

from collections.abc import Callable

import grpc
import msgspec

from nomad_gpu import __version__
from nomad_gpu.config import Config, parse_config, schema
from nomad_gpu.errors import ConfigError
from nomad_gpu.plugin.wire import base_pb2, go_plugin_pb2, hclspec_pb2, health_pb2

Context = grpc.ServicerContext


class BaseServices:
    """The gRPC methods that need no GPU. `config` is what Nomad last set."""

    def __init__(self, on_shutdown: Callable[[], None]) -> None:
        self.config = Config()
        self._on_shutdown = on_shutdown

    def Check(
        self, request: health_pb2.HealthCheckRequest, context: Context
    ) -> health_pb2.HealthCheckResponse:
        if request.service not in ("", "plugin"):
            context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)

    def Shutdown(self, request: go_plugin_pb2.Empty, context: Context) -> go_plugin_pb2.Empty:
        context.add_callback(self._on_shutdown)
        return go_plugin_pb2.Empty()

    def PluginInfo(self, request: base_pb2.Empty, context: Context) -> base_pb2.PluginInfoResponse:
        return base_pb2.PluginInfoResponse(
            type=base_pb2.PluginInfoResponse.DEVICE,
            plugin_api_versions=["v0.1.0"],
            plugin_version=__version__,
            name="nomad-gpu",
        )

    def ConfigSchema(
        self, request: base_pb2.Empty, context: Context
    ) -> base_pb2.ConfigSchemaResponse:
        return base_pb2.ConfigSchemaResponse(spec=_config_spec(Config))

    def SetConfig(self, request: base_pb2.SetConfigRequest, context: Context) -> base_pb2.Empty:
        """Checks and keeps the config, and no more: Nomad also launches us only to validate it."""
        try:
            self.config = parse_config(_decode(request.msgpack_config))
        except ConfigError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"nomad-gpu config: {error}")
        return base_pb2.Empty()


def _decode(packed: bytes) -> dict[str, object]:
    """The keys of a config block. With no block, Nomad sends nothing or nil."""
    if not packed:
        return {}
    try:
        return msgspec.msgpack.decode(packed, type=dict[str, object] | None) or {}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = f"it is not a MessagePack map: {error}"
        raise ConfigError(cause, fix="check that each string in it is UTF-8 text") from None


def _config_spec(settings: type) -> hclspec_pb2.Spec:
    """The HCL spec of a block. It has no defaults: an unset key arrives as nil."""
    specs = {}
    for name, kind in schema.kinds(settings).items():
        if isinstance(kind, schema.ValueKind):
            specs[name] = hclspec_pb2.Spec(attr=hclspec_pb2.Attr(name=name, type=kind.hcl_type))
        elif kind.repeatable:
            blocks = hclspec_pb2.BlockList(name=name, nested=_config_spec(kind.settings))
            specs[name] = hclspec_pb2.Spec(block_list=blocks)
        else:
            block = hclspec_pb2.Block(name=name, nested=_config_spec(kind.settings))
            specs[name] = hclspec_pb2.Spec(block_value=block)
    return hclspec_pb2.Spec(object=hclspec_pb2.Object(attributes=specs))
