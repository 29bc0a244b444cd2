"""Chooses the proxy for a request, by the rules of Go, and so of Nomad's CLI.

Python's own rules differ: they send loopback to the proxy, and know no address ranges.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from nomad_gpu.config.address import is_address
from nomad_gpu.errors import ConfigError
from nomad_gpu.nomad.settings import login_of, shown_address, variable
from nomad_gpu.text import hide_password


@dataclass(frozen=True)
class Proxy:
    """An HTTP or HTTPS proxy, and the variable that named it."""

    url: str
    variable: str
    authorization: str = field(repr=False)


def proxy_for(address: str, environ: Mapping[str, str]) -> Proxy | None:
    """The proxy for an http or https address, or None to connect directly."""
    url = urlsplit(address)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    ip = as_ip(host)
    if host == "localhost" or (ip and ip.is_loopback):
        return None
    exceptions = environ.get("NO_PROXY") or environ.get("no_proxy", "")
    if any(_covers(entry.strip(), host, port) for entry in exceptions.lower().split(",")):
        return None
    for name in (f"{url.scheme.upper()}_PROXY", f"{url.scheme}_proxy"):
        if value := variable(environ, name):
            return _parse(name, value)
    return None


def as_ip(host: str) -> IPv4Address | IPv6Address | None:
    try:
        ip = ip_address(host)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip


def _parse(name: str, value: str) -> Proxy:
    address = value if "://" in value else f"http://{value}"
    if not address.lower().startswith("http") or not is_address(address):
        raise ConfigError(
            f'{name} is "{hide_password(value)[:200]}", which is no http or https proxy',
            fix="correct it, or add Nomad's host to NO_PROXY",
        )
    return Proxy(shown_address(address), name, login_of(urlsplit(address)))


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY is `*`, or a range, address or domain that has the host."""
    ip = as_ip(host)
    if entry == "*":
        return True
    if "/" in entry:
        try:
            return ip is not None and ip in ip_network(entry, strict=False)
        except ValueError:
            return False
    if ":" in entry and not as_ip(entry):
        entry, _, wanted_port = entry.rpartition(":")
        if wanted_port not in ("", str(port)):
            return False
    if ip:
        return ip == as_ip(entry.strip("[]"))
    if entry.startswith((".", "*.")):  # only what is under the domain
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and (host == entry or host.endswith(f".{entry}"))
