"""A client of Prometheus's query API."""

import json
import os
from collections.abc import Mapping
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
import urllib3

from nomad_gpu.config.address import is_address
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad.failures import root_cause
from nomad_gpu.nomad.proxy import proxy_for
from nomad_gpu.nomad.settings import Endpoint, login_of, shown_address, variable
from nomad_gpu.nomad.transport import Connections, Route
from nomad_gpu.text import hide_password, quoted_output

T = TypeVar("T")
Labels = Mapping[str, str]

NODES = "nomad_gpu_api_usable"  # every release has it, on every node
TOKEN_VARIABLE = "PROMETHEUS_TOKEN"
_EXAMPLE = "http://prometheus.example.com:9090"
_TIMEOUT = urllib3.Timeout(connect=5, read=130)  # Prometheus gives a query two minutes
_RETRY = urllib3.Retry(total=2, read=0, backoff_factor=0.2, redirect=False)


def quoted(text: str) -> str:
    """The text as a string in a query, which has Go's escapes."""
    return json.dumps(text, ensure_ascii=False)


class Series(msgspec.Struct):
    """One series of an answer, with one sample or several. A sample is a time and a number."""

    metric: dict[str, str]
    value: tuple[float, str] = (0.0, "NaN")
    values: list[tuple[float, str]] = []

    @property
    def number(self) -> float:
        return float(self.value[1])

    @property
    def times(self) -> list[float]:
        return [time for time, _ in self.values]


class _QueryResult(msgspec.Struct):
    """The answer to a query."""

    result: list[Series]


class _QueryAnswer(msgspec.Struct, Generic[T]):
    """What every answer is wrapped in."""

    status: str
    data: T | None = None
    error: str = ""
    warnings: list[str] = []


class Prometheus:
    """One server. `warnings` has what it says of its answers, such as that they are partial."""

    def __init__(self, address: str, environ: Mapping[str, str] = os.environ) -> None:
        address = address.strip()
        if "://" not in address:
            address = f"http://{address}"
        if not is_address(address) or urlsplit(address).scheme == "unix":
            cause = f'"{hide_password(address)[:200]}" is not the address of a Prometheus server'
            raise RefusedError(cause, fix=f"give a URL such as {_EXAMPLE}")
        self.address = shown_address(address)
        self.warnings: dict[str, None] = {}
        token = variable(environ, TOKEN_VARIABLE).strip()
        if not (token.isascii() and token.isprintable()):
            raise RefusedError(f"{TOKEN_VARIABLE} is not a token", fix="set it to just the token")
        login = login_of(urlsplit(address)) or (token and f"Bearer {token}")
        self._headers = {"Authorization": login} if login else {}
        route = Route(Endpoint(self.address, "", login), proxy_for(self.address, environ), None)
        self._pool = Connections().along(route)

    def at(self, time: float, query: str) -> list[Series]:
        return self._get("query", _QueryResult, {"query": query, "time": f"{time:.3f}"}).result

    def over(self, first: float, last: float, step: int, query: str) -> list[Series]:
        """The query's value at each step, where it has one."""
        times = {"start": f"{first:.3f}", "end": f"{last:.3f}", "step": step}
        return self._get("query_range", _QueryResult, {"query": query, **times}).result

    def labels_of(self, metric: str, start: float, end: float) -> list[dict[str, str]]:
        """The labels of each of a metric's series in about that time."""
        fields = {"match[]": metric, "start": f"{start:.3f}", "end": f"{end:.3f}"}
        return self._get("series", list[dict[str, str]], fields)

    def _get(self, path: str, kind: type[T], fields: Mapping[str, Any]) -> T:
        url = f"{self.address}/api/v1/{path}?{urlencode(fields)}"
        try:
            response = self._pool.request(
                "GET", url, headers=self._headers, timeout=_TIMEOUT, retries=_RETRY, redirect=False
            )
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            root = root_cause(error)
            reason = getattr(root, "strerror", None) or str(root)
            fix = "check the address; for a private CA, set SSL_CERT_FILE"
            raise RefusedError(
                f"cannot reach Prometheus at {self.address}: {reason}", fix=fix
            ) from None
        if response.status in (401, 403):
            fix = f"put user:password@ in the URL, or a bearer token in {TOKEN_VARIABLE}"
            raise RefusedError(f"{self.address} refused the login, or wants one", fix=fix)
        try:
            answer = msgspec.json.decode(response.data, type=_QueryAnswer[kind])  # type: ignore[valid-type]
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._not_prometheus(response) from None
        if answer.status != "success" or answer.data is None:
            cause = f"Prometheus refused a query: {quoted_output(answer.error.encode())}"
            raise RefusedError(cause, fix="see its log, or raise the limit that it names")
        self.warnings |= dict.fromkeys(f"Prometheus says: {each}" for each in answer.warnings)
        return answer.data

    def _not_prometheus(self, response: urllib3.BaseHTTPResponse) -> RefusedError:
        said = f"status {response.status} {quoted_output(response.data[:80])}".strip()
        if location := response.get_redirect_location():
            said = f"it redirects to {hide_password(location).partition('?')[0][:200]}"
        cause = f"{self.address} did not answer as Prometheus does ({said})"
        return RefusedError(
            cause, fix=f"give the URL that comes before /api/v1, such as {_EXAMPLE}"
        )
