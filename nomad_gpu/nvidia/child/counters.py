"""A card's slow figures: its clocks, its energy, the time it was held back, and its link errors."""

import re
import time
from collections.abc import Sequence

import pynvml

from nomad_gpu.model import Gpu
from nomad_gpu.nvidia.child.calls import ABSENT_OR_RETIRED, Queries
from nomad_gpu.nvidia.child.links import USUAL_LINKS
from nomad_gpu.nvidia.child.vitals import number_in

Field = tuple[int, int]  # its id, and its scope

# The ids of fields. The times are in nanoseconds.
_POWER_CAP, _MEMORY_TEMPERATURE, _PCIE_REPLAYS = 74, 82, 94
_HEAT_ON_OLDER_DRIVERS = 75
# From each driver version on, the newest first: heat (by software and by hardware), and the power
# brake. NVIDIA renumbered them, and on other drivers the same ids are settings of power smoothing.
_HEAT_AND_BRAKE = {(580, 82): ((269, 270), (271,)), (575, 0): ((251, 252), (253,))}
# NVLink's errors. A GPU has one of these families.
_ERRORS_BY_LINK = (161, 162, 163)  # replays, recoveries and CRC errors, up to Hopper
_BLACKWELL_ERRORS_BY_LINK = (208, 211, 213, 214)  # bad packets, lost integrity and recoveries
_ERRORS_OF_ALL_LINKS = (38, 45, 52, 59)  # on older drivers
_LINK_PERIOD = 59.0  # each link's counter may be a request of its own to the GPU
# The library answers "invalid" for a field that is newer than it is.
_NO_SUCH_FIELD = (*ABSENT_OR_RETIRED, pynvml.NVML_ERROR_INVALID_ARGUMENT)


class _Fields:
    """Some fields that are read in one call. One that the GPU lacks is never asked for again."""

    def __init__(self, card: Queries, fields: Sequence[Field]) -> None:
        self._card, self._fields = card, tuple(fields)
        self._values: dict[Field, int] = {}
        self._answered: set[Field] = set()  # at any time, so a later refusal is a failure

    def read(self) -> None:
        answers = self._card.get("FieldValues", self._fields) if self._fields else None
        by_field = dict(zip(self._fields, answers or (), strict=False))
        lacking = {key for key, each in by_field.items() if each.nvmlReturn in _NO_SUCH_FIELD}
        lacking -= self._answered
        self._fields = tuple(each for each in self._fields if each not in lacking)
        self._values = {key: number_in(one) for key, one in by_field.items() if not one.nvmlReturn}
        self._answered.update(self._values)

    def has(self, *ids: int) -> bool:
        return any(field_id in ids for field_id, _ in self._fields)

    def total(self, *ids: int) -> int | None:
        """The sum of those that the GPU has. None if one failed, lest a counter go backwards."""
        wanted = [each for each in self._fields if each[0] in ids]
        if not wanted or any(each not in self._values for each in wanted):
            return None
        return sum(self._values[each] for each in wanted)


class Counters:
    """The source of one card's slow figures. Its MIG instances all have the same ones."""

    def __init__(self, gpu: Gpu, card: Queries) -> None:
        self._card = card
        self._heat, self._brake = _heat_and_brake(gpu.driver_version)
        own = (_POWER_CAP, _MEMORY_TEMPERATURE, _PCIE_REPLAYS, _HEAT_ON_OLDER_DRIVERS)
        self._own = _Fields(card, [(each, 0) for each in (*own, *self._heat, *self._brake)])
        self._links = _Fields(card, _link_fields(gpu))
        self._links_due = 0.0

    def read(self) -> dict[str, int | None]:
        """The figures, by their fields in Readings."""
        card, own = self._card, self._own
        own.read()
        heat = own.total(*self._heat) if own.has(*self._heat) else own.total(_HEAT_ON_OLDER_DRIVERS)
        energy_mj = card.get("TotalEnergyConsumption")
        return {
            "sm_clock_mhz": card.get("ClockInfo", pynvml.NVML_CLOCK_SM),
            "memory_clock_mhz": card.get("ClockInfo", pynvml.NVML_CLOCK_MEM),
            "memory_temperature_c": own.total(_MEMORY_TEMPERATURE) or None,  # 0 without a sensor
            "energy_j": energy_mj and energy_mj // 1000,
            "throttled_by_power_ms": _milliseconds(own.total(_POWER_CAP)),
            "throttled_by_heat_ms": _milliseconds(heat),
            "throttled_by_brake_ms": _milliseconds(own.total(*self._brake)),
            "nvlink_errors": self._nvlink_errors(),
            "pcie_replays": own.total(_PCIE_REPLAYS),
        }

    def _nvlink_errors(self) -> int | None:
        if (now := time.monotonic()) >= self._links_due:
            self._links_due = now + _LINK_PERIOD
            self._links.read()
        for family in (_BLACKWELL_ERRORS_BY_LINK, _ERRORS_BY_LINK, _ERRORS_OF_ALL_LINKS):
            if self._links.has(*family):
                return self._links.total(*family)
        return None


def _heat_and_brake(driver_version: str | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids of those fields on a driver. It has none if it is older, or hides its version."""
    version = tuple(map(int, re.findall(r"\d+", driver_version or "")))
    return next((ids for since, ids in _HEAT_AND_BRAKE.items() if version >= since), ((), ()))


def _link_fields(gpu: Gpu) -> list[Field]:
    if not gpu.links:
        return []
    links = range(max(len(gpu.links), USUAL_LINKS))  # they may be numbered with gaps
    by_link = (*_ERRORS_BY_LINK, *_BLACKWELL_ERRORS_BY_LINK)
    fields = [(each, link) for each in by_link for link in links]
    return fields + [(each, 0) for each in _ERRORS_OF_ALL_LINKS]


def _milliseconds(nanoseconds: int | None) -> int | None:
    return None if nanoseconds is None else nanoseconds // 10**6
