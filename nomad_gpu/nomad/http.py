"""The connection to a Nomad agent: address, token, TLS, timeouts and retries."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import msgspec
import urllib3

from nomad_gpu.config import NomadAccess, is_http_address
from nomad_gpu.errors import NomadError

T = TypeVar("T")

DEFAULT_ADDRESS = "http://127.0.0.1:4646"
_VARIABLES = {
    "address": "NOMAD_ADDR",
    "ca_file": "NOMAD_CACERT",
    "cert_file": "NOMAD_CLIENT_CERT",
    "key_file": "NOMAD_CLIENT_KEY",
    "tls_server_name": "NOMAD_TLS_SERVER_NAME",
}
_TOKEN_FIX = "set nomad.token_file to a token with the policy from `nomad-gpu policy`"
_HTTPS_FIX = "set nomad.address to https; `nomad-gpu install` prints the block"
_TIMEOUT = 10.0
# Only reads are repeated: a write that timed out may still have happened.
_RETRY = urllib3.Retry(total=2, backoff_factor=0.2, allowed_methods=["GET"], redirect=False)


@dataclass(frozen=True)
class Watched(Generic[T]):
    """The answer to a blocking query."""

    value: T
    index: int  # for the next query
    size: int  # in bytes


class NomadHttp:
    """An HTTP client for one Nomad agent, which decodes each answer into the type asked for.

    The token and certificate files are read again whenever they change.
    """

    def __init__(
        self,
        access: NomadAccess,
        environ: Mapping[str, str] = os.environ,
        token_fix: str = _TOKEN_FIX,
    ) -> None:
        self._token_fix = token_fix
        settings = {
            key: getattr(access, key) or environ.get(variable, "")
            for key, variable in _VARIABLES.items()
        }
        self._access = replace(access, **settings)
        self._environ = environ
        self._region = ""
        self.address = (self._access.address or DEFAULT_ADDRESS).rstrip("/")
        self._pool: tuple[object, urllib3.PoolManager] | None = None

    def get(self, path: str, answer: type[T], **query: object) -> T:
        return self._decode(path, self._send("GET", path, None, query), answer)

    def write(self, path: str, body: object = None, method: str = "POST", **query: object) -> Any:
        response = self._send(method, path, body, query)
        return self._decode(path, response, object) if response.data.strip() else None

    def watch(
        self, path: str, answer: type[T], index: int, seconds: float, **query: object
    ) -> Watched[T]:
        """A blocking query: the answer once it is newer than `index`, or after that long."""
        query |= {"index": index, "wait": f"{round(seconds * 1000)}ms"}
        # Nomad adds up to a sixteenth to the wait, to spread its answers out.
        response = self._send("GET", path, None, query, _TIMEOUT + seconds * 17 / 16)
        next_index = int(response.headers.get("X-Nomad-Index", 1))
        return Watched(self._decode(path, response, answer), next_index, len(response.data))

    def in_region(self, region: str) -> "NomadHttp":
        """A client of the same agent, which forwards each request to that region's servers."""
        client = copy.copy(self)
        client._region = region
        return client

    def _send(
        self,
        method: str,
        path: str,
        body: object,
        query: Mapping[str, object],
        timeout: float = _TIMEOUT,
    ) -> urllib3.BaseHTTPResponse:
        if not is_http_address(self.address):
            raise NomadError(
                f'NOMAD_ADDR is "{self.address}"', fix="it must be an http or https URL"
            )
        if self._region:
            query = {"region": self._region, **query}
        url = f"{self.address}{path}?{urlencode(query)}".rstrip("?")
        try:
            response = self._connections().request(
                method,
                url,
                body=None if body is None else msgspec.json.encode(body),
                headers=self._headers(),
                timeout=urllib3.Timeout(connect=3, read=timeout),
                retries=_RETRY,
                redirect=False,
            )
        except urllib3.exceptions.HTTPError as error:
            root = _root_cause(error)
            reason = getattr(root, "strerror", None) or str(root)
            raise NomadError(
                f"cannot reach Nomad at {self.address}: {reason}",
                connection_refused=isinstance(root, ConnectionRefusedError),
                is_transient=True,
            ) from None
        except OSError as error:
            raise NomadError(f"cannot read {error.filename}: {error.strerror}") from None
        if response.status >= 300:
            raise self._refusal(f"{method} {path}", response)
        return response

    def _refusal(self, request: str, response: urllib3.BaseHTTPResponse) -> NomadError:
        answer = response.data.decode(errors="replace").strip()[:500].replace("\t", "")
        cause = f"Nomad refused {request}: {answer}"
        fix = ""
        if response.status == 403:
            fix = self._token_fix
        elif "HTTPS server" in answer:
            cause = cause.removesuffix(".")  # the fix continues the sentence
            fix = _HTTPS_FIX
        is_transient = response.status >= 500 or response.status == 429
        return NomadError(cause, response.status, fix=fix, answer=answer, is_transient=is_transient)

    def _decode(self, path: str, response: urllib3.BaseHTTPResponse, answer: type[T]) -> T:
        try:
            return msgspec.json.decode(response.data, type=answer)
        except msgspec.DecodeError as error:
            raise NomadError(
                f"{self.address}{path} did not answer as Nomad does: {error}"
            ) from None

    def _headers(self) -> dict[str, str]:
        file = self._access.token_file
        if file:
            token = Path(file).read_text("utf-8-sig", "replace").strip()
        else:
            token = self._environ.get("NOMAD_TOKEN", "").strip()
        if not token.isascii() or len(token.split()) > 1:
            raise NomadError(f"{file or 'NOMAD_TOKEN'} must hold only the token's Secret ID")
        return {"X-Nomad-Token": token} if token else {}

    def _connections(self) -> urllib3.PoolManager:
        access = self._access
        secure = self.address.startswith("https")
        files = (access.ca_file, access.cert_file, access.key_file) if secure else ()
        contents = [Path(file).read_bytes() for file in files if file]
        if self._pool is None or self._pool[0] != contents:
            tls: dict[str, Any] = {
                "ca_certs": access.ca_file or None,
                "cert_file": access.cert_file or None,
                "key_file": access.key_file or None,
                "server_hostname": access.tls_server_name or None,
            }
            self._pool = contents, urllib3.PoolManager(maxsize=4, **(tls if secure else {}))
        return self._pool[1]


def _root_cause(error: BaseException) -> BaseException:
    """The error at the bottom of urllib3's wrappers, which is usually the operating system's."""
    while deeper := getattr(error, "reason", None) or error.__cause__:
        if not isinstance(deeper, BaseException):
            break
        error = deeper
    return error
