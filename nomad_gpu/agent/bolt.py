"""A reader of the BoltDB file in which a Nomad client keeps its state.

The agent has the file locked, and writes to it at any time, so this takes no lock and never writes.
BoltDB leaves the pages of its latest transaction alone until it has committed the next one. What
was read is therefore whole if the file's two meta pages are the same afterwards.
"""

import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_MAGIC, _VERSION = 0xED0CDAED, 2
_META = struct.Struct("=16xIII4xQ24xQ8x")  # magic, version, page size, root page and transaction
_PAGE = struct.Struct("=8xHHI")  # kind, number of elements, and number of further pages
_BRANCH_ELEMENT = struct.Struct("=8xQ")  # the page below
_LEAF_ELEMENT = struct.Struct("=4xIII")  # where its key is, the key's size and the value's size
_BUCKET = struct.Struct("=Q8x")  # its root page, or 0 if that follows in the same value
_BRANCH, _LEAF = 1, 2
_LARGEST_PAGE = 64 << 20
_DEEPEST = 8
_RETRY_SECONDS = 2.0


class BoltError(Exception):
    """The file is not a BoltDB file, lacks a key, or would not keep still."""


class BoltFile:
    """An open BoltDB file. A path is the keys of nested buckets, from the top."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        try:
            magic, version, page_size, _, _ = _META.unpack(os.pread(descriptor, _META.size, 0))
        except struct.error:
            raise BoltError("it is too short") from None
        if (magic, version) != (_MAGIC, _VERSION):
            raise BoltError("it is in an unknown format")
        self._page_size: int = page_size

    def keys(self, *path: bytes) -> list[bytes]:
        """The keys in a bucket."""
        return self._read(path, lambda bucket: [key for key, _ in self._items(bucket)])

    def value(self, *path: bytes) -> bytes | None:
        """The value of the last key, or None if there is none."""
        try:
            return self._read(path, lambda value: value)
        except _NoKeyError:
            return None

    def _read(self, path: tuple[bytes, ...], result_of: Callable[[bytes], T]) -> T:
        deadline = time.monotonic() + _RETRY_SECONDS
        while time.monotonic() < deadline:
            metas = self._metas()
            try:
                result = result_of(self._find(path, metas))
            except (BoltError, struct.error, OverflowError, OSError) as error:
                if self._metas() == metas:
                    raise error if isinstance(error, BoltError) else BoltError(error) from None
            else:
                if self._metas() == metas:
                    return result
        raise BoltError("it changes too often to be read")

    def _metas(self) -> list[bytes]:
        return [os.pread(self._descriptor, _META.size, at) for at in (0, self._page_size)]

    def _find(self, path: tuple[bytes, ...], metas: list[bytes]) -> bytes:
        *_, root, _ = max(map(_META.unpack, metas), key=lambda meta: meta[-1])
        found = _BUCKET.pack(root)
        for wanted in path:
            value = next((value for key, value in self._items(found) if key == wanted), None)
            if value is None:
                raise _NoKeyError(f"it has no {wanted.decode(errors='replace')}")
            found = value
        return found

    def _items(self, bucket: bytes) -> Iterator[tuple[bytes, bytes]]:
        (root,) = _BUCKET.unpack_from(bucket)
        return self._items_under(self._page(root) if root else bucket[_BUCKET.size :], _DEEPEST)

    def _items_under(self, page: bytes, depth_left: int) -> Iterator[tuple[bytes, bytes]]:
        kind, count, _ = _PAGE.unpack_from(page)
        if kind not in (_BRANCH, _LEAF) or not depth_left:
            raise BoltError("it has a damaged page")
        for number in range(count):
            at = _PAGE.size + number * _LEAF_ELEMENT.size  # both kinds have that size
            if kind == _BRANCH:
                (below,) = _BRANCH_ELEMENT.unpack_from(page, at)
                yield from self._items_under(self._page(below), depth_left - 1)
            else:
                offset, key_size, value_size = _LEAF_ELEMENT.unpack_from(page, at)
                key_end = at + offset + key_size
                yield page[at + offset : key_end], page[key_end : key_end + value_size]

    def _page(self, number: int) -> bytes:
        start = number * self._page_size
        _, _, more = _PAGE.unpack(os.pread(self._descriptor, _PAGE.size, start))
        return os.pread(self._descriptor, min((1 + more) * self._page_size, _LARGEST_PAGE), start)


class _NoKeyError(BoltError):
    """A key of the path is not in its bucket."""
