"""Reads a node's device statistics from Nomad: its readings, and its holders' GPU time."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from nomad_gpu.cluster.usage.from_allocations import TimeUsed
from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.core.offers import stats
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.readings import BAR1, READINGS
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.model import Readings
from nomad_gpu.nomad.http import NomadHttp


class _StatValue(msgspec.Struct):
    """One statistic. This class and those below have the field names of Nomad's JSON."""

    IntNumeratorVal: int | None = None
    IntDenominatorVal: int | None = None
    StringVal: str | None = None


class _StatValues(msgspec.Struct):
    """The statistics of one id, by name."""

    Attributes: dict[str, _StatValue] | None = None


class _IdStats(msgspec.Struct):
    """One id."""

    Stats: _StatValues | None = None


class _GroupStats(msgspec.Struct):
    """One device group."""

    Vendor: str = ""
    InstanceStats: dict[str, _IdStats] | None = None


class _ClientStats(msgspec.Struct):
    """A node's statistics."""

    DeviceStats: list[_GroupStats] | None = None


class NodeStats(NamedTuple):
    """What one node's devices are doing."""

    readings: Mapping[str, Readings]  # by the device's UUID
    busy: Mapping[str, int | None]  # each holder's utilisation in percent, by its `holder_key`


NO_STATS = NodeStats({}, {})


def read_stats(http: NomadHttp, node_id: str) -> NodeStats:
    """A node's statistics. The servers pass this request on to the node."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    busy = {}
    for uuid, values in _entries(http, node_id):
        for row in READINGS:
            if row.stat in values:
                found[uuid][row.name] = values[row.stat].IntNumeratorVal
        if BAR1.stat in values:
            found[uuid]["bar1_mib"] = values[BAR1.stat].IntDenominatorVal
        if (holder := values.get(stats.ALLOCATION)) and stats.BUSY in values:
            busy[holder_key(holder.StringVal or "", uuid)] = values[stats.BUSY].IntNumeratorVal
    return NodeStats({uuid: Readings(**fields) for uuid, fields in found.items()}, busy)


def read_time_used(http: NomadHttp, node_id: str) -> dict[str, TimeUsed]:
    """That of each of the node's present holders, by its `holder_key`."""
    found = {}
    for uuid, values in _entries(http, node_id):
        holder, used = values.get(stats.ALLOCATION), values.get(stats.TIME_USED)
        if holder and used and used.IntDenominatorVal:
            key = holder_key(holder.StringVal or "", uuid)
            found[key] = TimeUsed(used.IntNumeratorVal or 0, used.IntDenominatorVal, time.time())
    return found


def _entries(http: NomadHttp, node_id: str) -> Iterator[tuple[str, dict[str, _StatValue]]]:
    """The statistics of each id that has any, with its device's UUID."""
    for group in http.get("/v1/client/stats", _ClientStats, node_id=node_id).DeviceStats or ():
        for device_id, instance in (group.InstanceStats or {}).items():
            if group.Vendor == VENDOR and instance.Stats and instance.Stats.Attributes:
                yield uuid_in(device_id), instance.Stats.Attributes
