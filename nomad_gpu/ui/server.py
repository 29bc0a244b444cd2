"""Listens for browsers."""

import logging
import socket
from collections.abc import Callable
from ipaddress import ip_address

import waitress

from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.ui.app import make_app

_LONGEST_HEADERS = 64 * 1024


def serve(http: NomadHttp, host: str, port: int, announce: Callable[[str, bool], None]) -> None:
    """Serves the page until Ctrl-C. `announce` is given its URL, and whether that is loopback."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = f"cannot listen on {host}:{port}: {getattr(error, 'strerror', None) or error}"
        raise RefusedError(cause, fix="give another address with --listen HOST:PORT") from None
    bound, port = listener.getsockname()[:2]
    is_loopback, name = ip_address(bound).is_loopback, f"[{host}]" if ":" in host else host
    app = make_app(http, name.lower() if is_loopback else None)
    logging.basicConfig(level=logging.ERROR)  # a retry or a short wait is no problem
    if ip_address(bound).is_unspecified:
        name = socket.gethostname()
    announce(f"http://{name}:{port}/", is_loopback)
    waitress.serve(
        app,
        sockets=[listener],
        ident="nomad-gpu",
        clear_untrusted_proxy_headers=False,  # by which a visitor from elsewhere is known
        max_request_header_size=_LONGEST_HEADERS,
        max_request_body_size=1,
    )
