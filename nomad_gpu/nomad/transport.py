"""The open connections to an agent: direct, through a proxy, or over a unix socket."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import urllib3
from urllib3.connection import HTTPConnection

from nomad_gpu.config import NomadAccess
from nomad_gpu.nomad.proxy import Proxy, as_ip, proxy_for
from nomad_gpu.nomad.settings import Endpoint, endpoint_of
from nomad_gpu.nomad.tls import Tls, context_for, read_tls

KEPT_OPEN = 4


@dataclass(frozen=True)
class Route:
    """Everything that decides how a connection is made."""

    endpoint: Endpoint
    proxy: Proxy | None
    tls: Tls | None


def read_route(access: NomadAccess, environ: Mapping[str, str]) -> Route:
    endpoint = endpoint_of(access, environ)
    # An IP address in the block is this machine's own, whatever proxy the agent has for downloads.
    is_this_machine = access.address and as_ip(urlsplit(endpoint.url).hostname or "")
    proxy = None if is_this_machine else proxy_for(endpoint.url, environ)
    is_secure = endpoint.url.startswith("https") or (proxy and proxy.url.startswith("https"))
    return Route(endpoint, proxy, read_tls(access, environ) if is_secure else None)


class Connections:
    """A pool of connections, which is replaced when the route or a file that it uses changes."""

    def __init__(self) -> None:
        self._latest: tuple[Route, urllib3.PoolManager] | None = None

    def along(self, route: Route) -> urllib3.PoolManager:
        latest = self._latest
        if latest is None or latest[0] != route:
            latest = self._latest = route, _pool_for(route)
        return latest[1]


def _pool_for(route: Route) -> urllib3.PoolManager:
    if route.endpoint.socket:
        return _UnixPoolManager(route.endpoint.socket)
    options: dict[str, Any] = {"maxsize": KEPT_OPEN}
    context = context_for(route.tls) if route.tls else None
    if route.tls and context and route.endpoint.url.startswith("https"):
        options["ssl_context"] = context
        options["cert_reqs"] = context.verify_mode
        options["server_hostname"] = route.tls.server_name or None
    if route.tls and route.tls.skip_verify:  # it was asked for, and Nomad's CLI is silent too
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    if route.proxy is None:
        return urllib3.PoolManager(**options)
    login = route.proxy.authorization
    headers = {"Proxy-Authorization": login} if login else {}
    return urllib3.ProxyManager(
        route.proxy.url, proxy_headers=headers, proxy_ssl_context=context, **options
    )


class _UnixConnection(HTTPConnection):
    """An HTTP connection to a socket file."""

    def __init__(self, *arguments: Any, socket_path: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._socket_path = socket_path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(urllib3.Timeout.resolve_default_timeout(self.timeout))
        self.sock.connect(self._socket_path)


class _UnixPool(urllib3.HTTPConnectionPool):
    """A pool of connections to a socket file."""

    ConnectionCls = _UnixConnection


class _UnixPoolManager(urllib3.PoolManager):
    """Sends every request to one socket file, whatever host its URL has."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._pool = _UnixPool("127.0.0.1", maxsize=KEPT_OPEN, socket_path=path)

    def connection_from_host(self, *_: Any, **__: Any) -> urllib3.HTTPConnectionPool:
        return self._pool
