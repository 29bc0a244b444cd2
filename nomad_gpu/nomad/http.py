"""The client of Nomad's HTTP API: requests, blocking queries and their answers."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import msgspec
import urllib3

from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import ConfigError, ForbiddenError, NomadError
from nomad_gpu.nomad import failures
from nomad_gpu.nomad.leader_wait import after_election, is_harmless_twice
from nomad_gpu.nomad.settings import DEFAULT_ADDRESS, Token, read_token, shown_address
from nomad_gpu.nomad.transport import Connections, read_route
from nomad_gpu.text import printable
from nomad_gpu.waiting import Retry

T = TypeVar("T")

_NODE_TOKEN = "a token with the policy from `nomad-gpu policy`"
OWN_TOKEN = "/v1/acl/token/self"
_PEERS = "/v1/status/peers"  # which only the leader answers, and to any token
_TIMEOUT = 10.0
LONGEST_WAIT = 300.0  # Nomad's limit on a blocking query
# Only reads are repeated: a write that timed out may still have happened.
_RETRY = urllib3.Retry(
    total=2,
    backoff_factor=0.2,
    allowed_methods=["GET"],
    redirect=False,
    respect_retry_after_header=False,
)


@dataclass(frozen=True)
class Watched(Generic[T]):
    """The answer to a blocking query."""

    value: T
    index: int  # for the next query
    size: int  # in bytes


class NomadHttp:
    """An HTTP client for one Nomad agent, which decodes each answer into the type asked for.

    The token and certificate files are read again whenever they change. Requests are for the
    agent's own region, whatever NOMAD_REGION says, unless `in_region` names another. `address` is
    for messages, and has no password.
    """

    def __init__(
        self,
        access: NomadAccess,
        environ: Mapping[str, str] = os.environ,
        token_fix: str = "",
    ) -> None:
        self._token_fix = token_fix or (
            f"put the Secret ID of {_NODE_TOKEN} in that file"
            if access.token_file
            else f"set nomad.token_file to {_NODE_TOKEN}"
        )
        self.token = Token()  # that of the latest request, for messages
        self._access = access
        self._environ = self._token_environ = environ
        self._region = ""
        self._has_been_let_in = False
        self._has_found_agent = False  # so the address is right, and worth waiting at
        self._leader_wait: Retry | None = None
        self._connections = Connections()
        address = access.address or environ.get("NOMAD_ADDR") or DEFAULT_ADDRESS
        self.address = printable(shown_address(address))

    def get(self, path: str, answer: type[T], /, **query: object) -> T:
        return self._decode(path, self._send("GET", path, None, query), answer)

    def get_bytes(self, path: str, /, **query: object) -> bytes:
        return self._send("GET", path, None, query).data

    def each(self, path: str, item: type[T], page_size: int, **query: object) -> Iterator[T]:
        """The items of a long list, which is read a page at a time. One may come twice."""
        tokens: set[str] = set()
        query["per_page"] = page_size
        while True:
            response = self._send("GET", path, None, query)
            yield from self._decode(path, response, list[item])  # type: ignore[valid-type]
            if not (token := response.headers.get("X-Nomad-NextToken")):
                return
            if token in tokens:  # older servers compare tokens as text, and can go in circles
                query["per_page"] = 0
            tokens.add(token)
            query["next_token"] = token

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

    def index_of(self, path: str, after: int = 0, seconds: float = 0.0) -> int:
        """The index of a list, which moves when it changes. It waits that long to pass `after`."""
        query = {"namespace": "*", "per_page": 1, "stale": "true"}
        return self.watch(path, object, after, seconds, **query).index

    def in_region(self, region: str) -> "NomadHttp":
        """A client of the same agent, which forwards each request to that region's servers."""
        client = copy.copy(self)
        client._region = region
        return client

    def with_token_from(self, variables: Mapping[str, str], token_fix: str) -> "NomadHttp":
        """A client of the same agent, with the NOMAD_TOKEN in `variables` and never its own."""
        client = copy.copy(self)
        client._access, client._token_fix = replace(self._access, token_file=""), token_fix
        client._token_environ, client._has_been_let_in = variables, False
        return client

    def waiting_for_leader(self, seconds: float, report: Callable[[str], None]) -> "NomadHttp":
        """A client of the same agent that waits out an election, where asking twice is harmless."""
        client = copy.copy(self)
        client._leader_wait = Retry(seconds, report)
        return client

    def without_waiting(self) -> "NomadHttp":
        """A client of the same agent, for a caller that has its own way to bear an outage."""
        client = copy.copy(self)
        client._leader_wait = None
        return client

    def _send(
        self,
        method: str,
        path: str,
        body: object,
        query: Mapping[str, object],
        timeout: float = _TIMEOUT,
    ) -> urllib3.BaseHTTPResponse:
        send = partial(self._send_past_restart, method, path, body, query, timeout)
        try:
            return send()
        except NomadError as error:
            wait = self._leader_wait
            if not (wait and self._has_found_agent and is_harmless_twice(method, path, query)):
                raise
            ask_leader = partial(self._send_once, "GET", _PEERS, None, {}, _TIMEOUT)
            return after_election(wait, error, send, ask_leader)

    def _send_past_restart(
        self, method: str, path: str, body: object, query: Mapping[str, object], timeout: float
    ) -> urllib3.BaseHTTPResponse:
        try:
            response = self._send_once(method, path, body, query, timeout)
        except ForbiddenError:
            if not (self._has_been_let_in or self._leader_wait):
                raise
            # A server that has just restarted knows no token until it has read its log, and refuses
            # what arrives before that. A request for the leader returns only once it has.
            if (error := self._ask_of_token()) and error.is_transient:
                raise error from None
            response = self._send_once(method, path, body, query, timeout)
        self._has_been_let_in = True
        return response

    def _ask_of_token(self) -> NomadError | None:
        """The error, if any, of asking the leader to describe the token."""
        try:
            self._send_once("GET", OWN_TOKEN, None, {}, _TIMEOUT)
        except NomadError as error:
            return error
        return None

    def _send_once(
        self, method: str, path: str, body: object, query: Mapping[str, object], timeout: float
    ) -> urllib3.BaseHTTPResponse:
        if self._region:
            query = {"region": self._region, **query}
        try:
            target = f"{path}?{urlencode(query)}".rstrip("?")
            data = None if body is None else msgspec.json.encode(body)
        except UnicodeEncodeError:
            cause = f"a value for {method} {printable(path)} is not UTF-8 text"
            raise NomadError(cause, fix="give it in UTF-8") from None
        try:
            route = read_route(self._access, self._environ)
            pool = self._connections.along(route)
            token = self.token = read_token(self._access, self._token_environ)
        except ConfigError as error:
            raise NomadError(printable(error.cause), fix=error.fix) from None
        except OSError as error:
            cause = printable(f"cannot read {error.filename}: {error.strerror}")
            raise NomadError(cause, fix=_fix_for_file(error, self._access)) from None
        headers = {"X-Nomad-Token": token.secret, "Authorization": route.endpoint.authorization}
        try:
            response = pool.request(
                method,
                route.endpoint.url + target,
                body=data,
                headers={name: value for name, value in headers.items() if value},
                timeout=urllib3.Timeout(connect=3, read=timeout),
                retries=_RETRY,
                redirect=False,
            )
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            self._has_found_agent |= failures.was_accepted(error)
            raise failures.unreachable(self.address, route, error) from None
        self._has_found_agent |= response.status <= 500  # higher ones come from a proxy
        if response.status < 300:
            return response
        request = f"{method} {path}"
        refusal = failures.refusal(request, response, route, self._region, token, self._token_fix)
        # Most endpoints say only this of a token that has expired.
        is_denied = token.secret and path != OWN_TOKEN and refusal.answer == "Permission denied"
        if is_denied and (why := self._ask_of_token()) and failures.says_expired(why.answer):
            cause = f"Nomad refused {request}: {token} has expired"
            raise ForbiddenError(cause, 403, fix=why.fix, answer=why.answer)
        raise refusal

    def _decode(self, path: str, response: urllib3.BaseHTTPResponse, answer: type[T]) -> T:
        try:
            return msgspec.json.decode(response.data, type=answer)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise NomadError(
                f"{self.address}{path} did not answer as Nomad does: {error}",
                is_transient=str(error) == "Input data was truncated",
            ) from None


def _fix_for_file(error: OSError, access: NomadAccess) -> str:
    if isinstance(error, PermissionError):
        return "run as a user who may read it"
    if isinstance(error, FileNotFoundError) and str(error.filename) == access.token_file:
        return f"put {_NODE_TOKEN} there, or correct the path"
    return "correct its path in the nomad block or the NOMAD_* variable"


def any_server(is_allowed: bool) -> dict[str, str]:
    """The query that lets a follower answer for the leader, with what may be a little old."""
    return {"stale": "true"} if is_allowed else {}
