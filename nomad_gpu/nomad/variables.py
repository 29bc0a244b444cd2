"""Nomad Variables under `nomad-gpu/`, each of which holds one JSON document.

All that last are in the default namespace, since Nomad cannot delete a namespace that has one.
"""

import base64
import binascii
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from nomad_gpu.errors import NomadError, NotFoundError, RefusedError
from nomad_gpu.nomad.http import NomadHttp, any_server

T = TypeVar("T")

ROOT = "nomad-gpu/"
_PLAIN, _PACKED = "json", "json_zlib_base64"  # the names of the one item
_LARGEST = 64 * 1024 - len(_PACKED)
_LARGEST_UNPACKED = 4 * 1024 * 1024
_PAGE_SIZE = 5000


class TooLargeError(RefusedError):
    """A document does not fit in a variable."""


class ListedVariable(msgspec.Struct):
    """A variable in a list, with the field names of Nomad's JSON."""

    Path: str
    ModifyIndex: int
    ModifyTime: int = 0  # in nanoseconds, by the leader's clock


class _Variable(ListedVariable):
    """A variable with its contents."""

    Items: dict[str, str] | None = None

    def document(self) -> "Document":
        return Document(_unpacked(self.Items or {}), self.ModifyIndex, self.ModifyTime / 1e9)


@dataclass(frozen=True)
class Document:
    """What a variable holds. Whoever wrote it need not have been nomad-gpu."""

    json: bytes  # nothing if it is not in our form
    index: int
    written_at: float  # by the leader's clock


class Variables:
    """The variables that one token can reach. Paths are given without ROOT."""

    def __init__(self, http: NomadHttp, namespace: str = "default") -> None:
        self._http, self._namespace = http, namespace

    def read(self, path: str, stale: bool = False) -> Document | None:
        """A variable's contents, or None if there is no such variable."""
        query = {"namespace": self._namespace, **any_server(stale)}
        with suppress(NotFoundError):
            return self._http.get(_url(path), _Variable, **query).document()
        return None

    def watch(self, path: str, index: int, seconds: float) -> Document | None:
        """A variable, once its index is past `index` or after that long. None if it is gone."""
        query = {"namespace": self._namespace}
        with suppress(NotFoundError):
            return self._http.watch(_url(path), _Variable, index, seconds, **query).value.document()
        return None

    def under(self, prefix: str, stale: bool = False) -> dict[str, ListedVariable]:
        """The variables that the token may list, by the rest of their paths."""
        query = {"prefix": ROOT + prefix, "namespace": self._namespace, **any_server(stale)}
        found = self._http.each("/v1/vars", ListedVariable, _PAGE_SIZE, **query)
        return {each.Path.removeprefix(ROOT + prefix): each for each in found}

    def write(self, path: str, value: object) -> None:
        """Stores it as plain JSON, which `nomad var get` shows, or packed if it must be."""
        self._put(path, {"Items": _packed(value)})

    def leaders_time(self, spare_path: str) -> float:
        """The time by the leader's clock, which it tells only by dating a variable."""
        answer = self._put(spare_path, {"Items": _packed(None)})
        self.delete(spare_path)
        return float(answer["ModifyTime"]) / 1e9

    def create(self, path: str, value: object) -> None:
        """Stores it, unless someone else has just made the variable."""
        self._unless_in_conflict(path, {"Items": _packed(value)}, cas="0")

    def lock(self, path: str, claim: str, ttl: int = 10) -> str | None:
        """Takes a variable's lock, and stores the claim. Returns the lock's id, if it was free."""
        body = {"Items": _packed(claim), "Lock": {"TTL": f"{ttl}s", "LockDelay": "1s"}}
        answer = self._unless_in_conflict(path, body, **{"lock-acquire": ""})
        return str(answer["Lock"]["ID"]) if answer else None

    def renew(self, path: str, lock: str) -> bool:
        """False if the lock has been lost."""
        return bool(self._unless_in_conflict(path, {"Lock": {"ID": lock}}, **{"lock-renew": ""}))

    def unlock(self, path: str, lock: str) -> None:
        self._unless_in_conflict(path, {"Lock": {"ID": lock}}, **{"lock-release": ""})

    def _put(self, path: str, body: object, **query: str) -> Any:
        return self._http.write(_url(path), body, "PUT", namespace=self._namespace, **query)

    def _unless_in_conflict(self, path: str, body: object, **query: str) -> Any:
        try:
            return self._put(path, body, **query)
        except NomadError as error:
            if error.status not in (404, 409):
                raise
            return None

    def delete(self, path: str) -> None:
        self._http.write(_url(path), None, "DELETE", namespace=self._namespace)


def decoded(document: Document | None, kind: type[T]) -> T | None:
    """None if there is no document, or it is not of that kind."""
    try:
        return msgspec.json.decode(document.json, type=kind) if document else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _url(path: str) -> str:
    return f"/v1/var/{ROOT}{path}"


def _packed(value: object) -> dict[str, str]:
    data = msgspec.json.encode(value)
    if len(data) <= _LARGEST:
        return {_PLAIN: data.decode()}
    packed = base64.b64encode(zlib.compress(data)).decode()
    if len(packed) > _LARGEST or len(data) > _LARGEST_UNPACKED:
        raise TooLargeError("it does not fit in the 64 KiB of a Nomad variable")
    return {_PACKED: packed}


def _unpacked(items: dict[str, str]) -> bytes:
    if _PACKED not in items:
        return items.get(_PLAIN, "").encode()
    try:
        return zlib.decompressobj().decompress(base64.b64decode(items[_PACKED]), _LARGEST_UNPACKED)
    except (binascii.Error, ValueError, zlib.error):
        return b""
