"""The latest readings of one node's devices, which Nomad gets from whichever plugin runs there."""

import msgspec

from nomad_gpu.core.allocations import SHARE_SEPARATOR
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.model import Readings
from nomad_gpu.nomad.http import NomadHttp


class _Value(msgspec.Struct):
    """One statistic. This class and those below have the field names of Nomad's JSON."""

    IntNumeratorVal: int | None = None


class _Values(msgspec.Struct):
    """The statistics of one id, by name."""

    Attributes: dict[str, _Value] | None = None


class _Instance(msgspec.Struct):
    """One id."""

    Stats: _Values | None = None


class _Group(msgspec.Struct):
    """One device group."""

    Vendor: str = ""
    InstanceStats: dict[str, _Instance] | None = None


class _Client(msgspec.Struct):
    """A node's statistics."""

    DeviceStats: list[_Group] | None = None


def read_readings(http: NomadHttp, node_id: str) -> dict[str, Readings]:
    """By the device's UUID. The servers pass this request on to the node."""
    found = {}
    for group in http.get("/v1/client/stats", _Client, node_id=node_id).DeviceStats or ():
        for device_id, instance in (group.InstanceStats or {}).items():
            if group.Vendor == VENDOR and instance.Stats:
                stats = {k: v.IntNumeratorVal for k, v in (instance.Stats.Attributes or {}).items()}
                found[device_id.partition(SHARE_SEPARATOR)[0]] = Readings(
                    memory_used_mib=stats.get("Memory state"),
                    temperature_c=stats.get("Temperature"),
                    gpu_percent=stats.get("GPU utilization"),
                )
    return found
