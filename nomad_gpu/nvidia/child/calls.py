"""Helpers for NVML calls in the child: optional and retired queries, and those that fill a list."""

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

from nomad_gpu.text import printable

Handle = Any
ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
ABSENT_OR_RETIRED = (*ABSENT, pynvml.NVML_ERROR_DEPRECATED)
_LONGEST_LIST = 64
# The queries that newer drivers or cards retire. A successor takes and gives what the old one did.
_SUCCESSORS = {
    "Temperature": "TemperatureV",
    "CurrentClocksThrottleReasons": "CurrentClocksEventReasons",
    "ProcessUtilization": "ProcessesUtilizationInfo",
}


def device_get(name: str, handle: Handle, *arguments: object) -> Any:
    """The answer of `nvmlDeviceGet<name>`, or of its successor where it is retired."""
    query: Callable[..., Any] | None = getattr(pynvml, f"nvmlDeviceGet{name}", None)
    try:
        if query is None:  # this release of pynvml does not have it
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return query(handle, *arguments)
    except pynvml.NVMLError as error:
        if name not in _SUCCESSORS or error.value not in ABSENT_OR_RETIRED:
            raise
        try:
            return device_get(_SUCCESSORS[name], handle, *arguments)
        except pynvml.NVMLError as second:
            is_too_new = second.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
            raise (error if is_too_new else second) from None


def optional(query: Callable[..., Any], *arguments: object) -> Any:
    """The answer or None. Only a lost GPU is worth failing for."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None
    except UnicodeDecodeError:
        return None


def optional_text(query: Callable[..., Any], *arguments: object) -> str | None:
    return printable(optional(query, *arguments) or "") or None


def listed(query: Callable[..., Any], item_type: Any, handle: Handle, profile_id: int) -> list[Any]:
    """The result of a call that fills an array which the caller provides."""
    items, count = (item_type * _LONGEST_LIST)(), ctypes.c_uint(_LONGEST_LIST)
    query(handle, profile_id, items, ctypes.byref(count))
    return list(items[: count.value])


class Queries:
    """The queries of one handle. One that the driver does not support is never repeated."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.error: int | None = None  # the code of the latest call, if it was made and failed
        self.refusals: dict[str, int] = {}  # by name, the code of each that has ever failed
        self._absent: set[tuple[str, tuple[object, ...]]] = set()

    def lacks(self, name: str, *arguments: object) -> bool:
        return (name, arguments) in self._absent

    def get(self, name: str, *arguments: object) -> Any:
        """The answer of `device_get`, or None. Only a lost GPU raises."""
        self.error = None
        if (name, arguments) in self._absent:
            return None
        try:
            return device_get(name, self.handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
            if error.value in ABSENT:
                self._absent.add((name, arguments))
            self.error = self.refusals[name] = error.value
            return None
