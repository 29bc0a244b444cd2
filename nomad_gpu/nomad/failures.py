"""Turns a request that failed into a NomadError: its cause, its fix, and whether it may pass."""

import re
import ssl

import urllib3

from nomad_gpu.errors import ForbiddenError, NomadError, NotFoundError, Problem
from nomad_gpu.nomad.settings import Token
from nomad_gpu.nomad.transport import Route
from nomad_gpu.text import hide_password, printable

# Nomad's words for a token that can never work. It sends most of them with status 500.
_EXPIRED = "ACL token expired"
_NODE_WRITES = ("POST /v1/client/metadata", "POST /v1/node/")
_BAD_TOKEN = (
    _EXPIRED,
    "acl token lookup failed: index error",  # Nomad 1.7, for one that is not a UUID
    "acl token lookup failed: missing secret id",  # likewise, for none
    "ACL token not found",
    "ACL token is invalid",
    "failed to parse signed token",  # it takes what is no UUID for a workload identity
    "invalid signature",
    "invalid claims",
)

_HTTPS_FIX = "set nomad.address to https; `nomad-gpu install` prints the block"
_LOGIN_FIX = "set NOMAD_HTTP_AUTH to the right user:password"
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a certificate of another host name or IP address
_OUT_OF_DATE = (9, 10)  # and for one that is not yet, or no longer, valid
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")
_TUNNEL_REFUSED = re.compile(r"Tunnel connection failed: (\d+)")  # as http.client words it


def refusal(
    request: str,
    response: urllib3.BaseHTTPResponse,
    route: Route,
    region: str,
    token: Token,
    token_fix: str,
) -> NomadError:
    """The error for an answer with a status of 300 or more."""
    status, answer = response.status, _answer_of(response)
    who, said, fix = "Nomad", answer or f"status {status}", ""
    if status in (403, 500) and any(words in answer for words in _BAD_TOKEN):
        status, fix = 403, token_fix
        said = f"{token} has expired" if says_expired(answer) else f"{token} is not a valid one"
    elif status == 403:
        said, fix = f"{said} for {token}" if token.file else said, token_fix
        if request.startswith(_NODE_WRITES):
            fix += "; to change a node, the policy needs --node-write"
    elif status == 401:
        who, said, fix = "a server in front of Nomad", "it wants a login", _LOGIN_FIX
    elif status == 407 and route.proxy:
        who, said = f"the proxy {route.proxy.url}", "it wants a login"
        fix = f"put the right user:password@ in {route.proxy.variable}"
    elif location := response.get_redirect_location():
        said = f"it redirects to {hide_password(location)[:200]}"
        fix = "set nomad.address or NOMAD_ADDR to the agent's own address"
    elif "HTTPS server" in answer:
        said, fix = answer.removesuffix("."), _HTTPS_FIX  # the fix continues the sentence
    elif says_no_such_region(answer):
        fix = f'check that `nomad server members` lists a region "{region}"'
    elif status in (502, 503, 504) and route.proxy:
        who, fix = f"Nomad or the proxy {route.proxy.url}", _proxy_fix(route.proxy.variable)
    cause = f"{who} refused {request}: {said}"
    kind = {403: ForbiddenError, 404: NotFoundError}.get(status, NomadError)
    return kind(cause, status, fix=fix, answer=answer, is_transient=_may_pass(status))


def says_expired(answer: str) -> bool:
    return _EXPIRED in answer


def says_no_such_region(answer: str) -> bool:
    return "No path to region" in answer


def was_accepted(error: Exception) -> bool:
    """Whether a request that got no answer did get a connection, and then timed out."""
    return isinstance(getattr(error, "reason", error), urllib3.exceptions.ReadTimeoutError)


def _answer_of(response: urllib3.BaseHTTPResponse) -> str:
    return response.data.decode(errors="replace").strip()[:500].replace("\t", "")


def unreachable(address: str, route: Route, error: Exception) -> NomadError:
    """The error for a request that got no whole answer."""
    root = root_cause(error)
    reason = getattr(root, "strerror", None) or str(root)
    problem, is_transient = Problem(reason), True
    if isinstance(root, ssl.SSLError) and (lasting := _tls_problem(root)):
        problem, is_transient = lasting, False
    elif isinstance(root, ValueError):  # a name that cannot be encoded
        fix = "check the host's name, and any TLS server name"
        problem, is_transient = Problem(reason, fix), False
    elif route.endpoint.socket and isinstance(root, PermissionError):
        problem, is_transient = Problem(reason, "run as a user who may write to the socket"), False
    elif tunnel := _TUNNEL_REFUSED.match(reason):
        is_transient = _may_pass(int(tunnel[1]))
    where, fix = address, problem.fix
    if route.proxy:
        where += f" through the proxy {route.proxy.url}"
        fix = fix or _proxy_fix(route.proxy.variable)
    nothing_listens = isinstance(root, ConnectionRefusedError | FileNotFoundError)
    return NomadError(
        printable(f"cannot reach Nomad at {where}: {problem.cause}"),
        fix=fix,
        connection_refused=nothing_listens and not route.proxy,
        is_transient=is_transient,
    )


def _may_pass(status: int) -> bool:
    return status >= 500 or status == 429


def _proxy_fix(variable: str) -> str:
    return f"check {variable}, or add Nomad's host to NO_PROXY"


def _tls_problem(error: ssl.SSLError) -> Problem | None:
    """What is wrong with the TLS settings, or None if the connection only broke."""
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = "set nomad.ca_file or NOMAD_CACERT to the CA that signed it"
        if error.verify_code in _WRONG_NAME:
            fix = "set nomad.tls_server_name or NOMAD_TLS_SERVER_NAME to a name in it, "
            fix += "such as client.global.nomad"
        elif error.verify_code in _OUT_OF_DATE:
            fix = "check this machine's clock, and renew the certificate or its CA"
        return Problem(f"its certificate is not trusted ({error.verify_message.rstrip('.')})", fix)
    reason = getattr(error, "reason", None) or ""
    if reason in _NOT_TLS:
        return Problem("it does not speak TLS", "begin the address with http://")
    _, _, alert = reason.lower().replace("_", " ").partition(" alert ")
    if alert and alert != "internal error":
        return Problem(
            f"it refused the TLS handshake ({alert})",
            "set nomad.cert_file and key_file, or NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY, "
            "to a valid certificate from the cluster's CA",
        )
    return None


def root_cause(error: BaseException) -> BaseException:
    """The error at the bottom of urllib3's wrappers, which is usually the operating system's."""
    while isinstance(error, urllib3.exceptions.HTTPError):
        wrapped = (getattr(error, "reason", None), *error.args, error.__cause__)
        deeper = next((each for each in wrapped if isinstance(each, BaseException)), None)
        if deeper is None:
            break
        error = deeper
    return error
