"""A machine's NVML answers as JSON: taken down at the C interface, and given again from there.

A question is a symbol and its arguments before the call. An answer is the return code and the
arguments afterwards. Handles become numbers, and zeros are left out.
"""

import ctypes
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nomad_gpu.sim.nvml.codes import Code

_HANDLES_PER_GPU = 10_000
_Number = Callable[[int], int]


@dataclass
class Answer:
    """One recorded call: its arguments before, its return code, and its arguments afterwards."""

    symbol: str
    arguments: list[Any]
    code: int
    results: list[Any]


@dataclass
class Recording:
    """Every answer of one machine's driver, and where it failed to start or hung."""

    answers: list[Answer] = field(default_factory=list)
    start_error: int = 0
    hung: list[int] = field(default_factory=list)  # by index


def _members(value: Any) -> dict[str, Any]:
    """The members of an array, struct or union by name.

    Each is a view of its memory, since ctypes would copy a plain field.
    """
    if isinstance(value, ctypes.Array):
        kind, step = value._type_, ctypes.sizeof(value._type_)
        return {str(at): kind.from_buffer(value, at * step) for at in range(len(value))}
    fields = value._fields_
    if isinstance(value, ctypes.Union):
        fields = [each for each in fields if each[1] is ctypes.c_ulonglong][:1]
    return {
        name: kind.from_buffer(value, getattr(type(value), name).offset)
        for name, kind in fields
        if kind is not ctypes.c_char_p  # it points into the library
    }


def _is_text(value: object) -> bool:
    return isinstance(value, ctypes.Array) and value._type_ is ctypes.c_char


def _described(value: Any, number: _Number) -> Any:
    value = getattr(value, "_obj", value)  # what ctypes.byref() was given
    if isinstance(value, ctypes._Pointer):
        address = ctypes.c_void_p.from_buffer(value).value
        return number(address) if address else 0
    if _is_text(value):
        return value.value.decode("latin-1")
    if isinstance(value, ctypes.Array | ctypes.Structure | ctypes.Union):
        parts = {name: _described(each, number) for name, each in _members(value).items()}
        return {name: part for name, part in parts.items() if part}
    plain = getattr(value, "value", value)
    return plain[0] if isinstance(plain, bytes) else plain


def _restore(value: Any, described: Any) -> None:
    value = getattr(value, "_obj", value)
    if isinstance(value, ctypes._Pointer):
        ctypes.c_void_p.from_buffer(value).value = described or None
    elif _is_text(value):
        value.value = (described or "").encode("latin-1")
    elif isinstance(value, ctypes.Array | ctypes.Structure | ctypes.Union):
        for name, each in _members(value).items():
            _restore(each, (described or {}).get(name))
    elif isinstance(value, ctypes._SimpleCData):
        value.value = described or 0


def _question(symbol: str, arguments: list[Any]) -> str:
    return json.dumps([symbol, arguments], sort_keys=True)


class Recorder:
    """A wrapper round the library that takes down each call that pynvml makes.

    Each GPU's handles get their own range of numbers.
    """

    def __init__(self, library: Any, gpu_index: int) -> None:
        self.answers: list[Answer] = []
        self._library, self._first = library, (gpu_index + 1) * _HANDLES_PER_GPU
        self._numbers: dict[int, int] = {}

    def _number(self, address: int) -> int:
        return self._numbers.setdefault(address, self._first + len(self._numbers))

    def __getattr__(self, symbol: str) -> Callable[..., Any]:
        function = getattr(self._library, symbol)

        def recorded(*arguments: Any) -> Any:
            before = [_described(each, self._number) for each in arguments]
            code = function(*arguments)
            if symbol == "nvmlEventSetCreate":  # one replay has one set, for every GPU
                self._numbers[_described(arguments[0], int)] = 1
            after = [_described(each, self._number) for each in arguments]
            self.answers.append(Answer(symbol, before, code, after))
            return code

        return function if symbol == "nvmlErrorString" else recorded


class Player:
    """A stand-in for the library that answers from a recording.

    A question that was never recorded is answered as not supported.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._answers = {_question(a.symbol, a.arguments): a for a in reversed(recording.answers)}

    def __getattr__(self, symbol: str) -> Callable[..., int]:
        recording = self._recording

        def played(*arguments: Any) -> int:
            before = [_described(each, int) for each in arguments]
            while "DeviceGetHandleByIndex" in symbol and before[0] in recording.hung:
                time.sleep(1)
            if symbol.startswith("nvmlEventSetWait"):
                time.sleep(before[2] / 1000)
                return Code.TIMEOUT
            if (answer := self._answers.get(_question(symbol, before))) is None:
                return Code.NOT_SUPPORTED
            for each, described in zip(arguments, answer.results, strict=True):
                _restore(each, described)
            return answer.code

        if symbol.startswith("nvmlInit"):
            return lambda *_: recording.start_error
        asked = symbol.startswith("nvmlEvent") or any(a.symbol == symbol for a in recording.answers)
        if not (asked or (recording.hung and "DeviceGetHandleByIndex" in symbol)):
            raise AttributeError(symbol)
        return played
