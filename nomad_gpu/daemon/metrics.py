"""Prometheus metrics. A scrape reads the latest snapshot, and so never waits for the driver."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from nomad_gpu import __version__
from nomad_gpu.agent.node_name import node_name_of
from nomad_gpu.config import Config, host_and_port
from nomad_gpu.core.allocations import Cause
from nomad_gpu.core.offers.inventory import one_for_each_device
from nomad_gpu.core.offers.warnings import count_problems
from nomad_gpu.core.readings import READINGS
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.usage.activity import LONGEST_WINDOW, Tally
from nomad_gpu.core.usage.parts import as_float, part_of_card
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import RefusedError, StateError
from nomad_gpu.model import MIB, Device, Gpu, Readings
from nomad_gpu.state.history import History

_LAYOUT_FAILURES = ("layout-failed", "on-demand-failed")  # actions in the history

Sample = tuple[str, dict[str, str], float | None]

HELP = {
    "build_info": "The running plugin's version.",
    "node_info": "The node's name in Nomad.",
    "driver_up": "Whether the latest scan read every GPU, apart from the closed ones.",
    "readings_timestamp_seconds": "When the readings were taken.",
    "api_usable": "Whether the plugin can see every allocation through Nomad's API.",
    "evictions_total": "Allocations stopped on this node since the plugin started.",
    "idle_after_seconds": "For how long an allocation may rest before it is marked as idle.",
    "layout_failed": "Whether a MIG layout that was asked for stands failed or unfinished.",
    "layout_failure_timestamp_seconds": "When a change of MIG layout last failed.",
    "healthy": "Whether the GPU can be read and has no fault.",
    "fault": "A fault that has not cleared.",
    "cordoned": "Whether the GPU is cordoned or drained.",
    "temperature_celsius": "The GPU's temperature.",
    "power_watts": "The GPU's power draw.",
    "power_limit_watts": "The GPU's power limit.",
    "memory_temperature_celsius": "The temperature of the GPU's memory.",
    "clock_hertz": "The GPU's present clocks.",
    "energy_joules_total": "The energy that the GPU has drawn since the driver loaded.",
    "throttled_seconds_total": "The time for which the GPU's clocks were held back.",
    "link_errors_total": "Errors on the GPU's NVLinks, and packets sent again over PCIe.",
    "xids_total": "How often the GPU has reported each Xid.",
    "device_gpus": "The device's part of its card. A whole one is 1.",
    "device_in_service": "Whether the GPU or MIG instance takes new work.",
    "device_memory_used_bytes": "Memory in use.",
    "device_memory_bytes": "Memory in all.",
    "device_bar1_used_bytes": "BAR1 memory in use.",
    "device_utilization_ratio": "How busy one part of the device was.",
    "device_corrected_errors_total": "ECC errors corrected since the driver loaded.",
    "allocation_ids": "How many of the device's ids the allocation holds.",
    "allocation_gpus": "The allocation's part of the card. A whole one is 1.",
    "allocation_used_gpus": "How much of that part it kept busy.",
    "allocation_utilization_ratio": "The part of the time for which it kept the device busy.",
    "allocation_idle_seconds": "For how long it has not computed, encoded or decoded.",
    "allocation_memory_used_bytes": "What an allocation with shares uses on the device.",
    "allocation_memory_budget_bytes": "What its shares of the device are worth.",
    "planner": "Whether this node is the planner of the GPUs that follow the queue.",
    "waiting_allocations": "How many allocations of a task group wait for GPUs.",
    "waiting_by_request": "How many allocations wait for each size or number of GPUs.",
    "waiting_seconds": "For how long the task group has waited.",
}


class Exporter(Collector):
    """The metrics endpoint. It is given the means to get the two published values."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        nomad_view: Callable[[], NomadView],
        history: History,
        config: Config,
    ) -> None:
        self._config = config
        self._node_name = node_name_of(os.getppid())  # until Nomad's API says
        self._layout_failed_at: float | None = None
        self._snapshot, self._nomad_view, self._history = snapshot, nomad_view, history
        self._stops: Counter[str] = Counter()
        self._history_stamp: object = None
        self._counted: set[tuple[float, str]] | None = None  # None until the earlier stops are read
        self._counting = threading.Lock()
        self._read_history()

    def listen(self, text: str) -> None:
        """Serves on the address from the config, in threads of its own."""
        if not (address := host_and_port(text)):
            return
        registry = CollectorRegistry()
        registry.register(self)
        try:
            start_http_server(address[1], address[0], registry)
        except OSError as error:
            raise RefusedError(f"{text}: {error.strerror}", fix="change metrics_address") from None

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, labels, value in self._samples():
            if value is not None:
                if name not in families:
                    kind = "counter" if name.endswith("_total") else "gauge"
                    family = f"nomad_gpu_{name}".removesuffix("_total")
                    families[name] = Metric(family, HELP[name], kind)
                families[name].add_sample(f"nomad_gpu_{name}", labels, value)
        return iter(families.values())

    def _samples(self) -> Iterator[Sample]:
        snapshot, nomad = self._snapshot(), self._nomad_view()
        yield "build_info", {"version": __version__}, 1
        if nomad.node:
            self._node_name = nomad.node.name
        yield "node_info", {"nomad_node": self._node_name}, 1 if self._node_name else None
        lacks_cards = bool(count_problems(snapshot.observed, self._config))
        yield "driver_up", {}, snapshot.complete and not lacks_cards
        yield "readings_timestamp_seconds", {}, snapshot.sampled_at or None
        yield "api_usable", {}, nomad.all_visible and snapshot.has_all_holdings
        self._read_history()
        for cause in Cause:
            yield "evictions_total", {"cause": cause.value}, self._stops[cause.value]
        yield "idle_after_seconds", {}, self._config.idle_after
        yield "layout_failure_timestamp_seconds", {}, self._layout_failed_at
        is_stalled = any(change.stalled for change in snapshot.intent.changes.values())
        yield "layout_failed", {}, is_stalled or snapshot.has_failed_meta
        yield from _queue_samples(snapshot)
        yield from _gpu_samples(snapshot)
        yield from _device_samples(snapshot)
        yield from _allocation_samples(snapshot)

    def _read_history(self) -> None:
        """Finds the stops and the failed layouts there, because the CLI has those too."""
        history = self._history
        with self._counting, suppress(StateError):
            if (stamp := history.stamp()) != self._history_stamp or self._counted is None:
                entries = history.entries()
                failures = (e.time for e in entries if e.action in _LAYOUT_FAILURES)
                self._layout_failed_at = max(failures, default=None)
                stops = {(e.time, e.subject): e for e in entries if e.action == "stop"}
                new = () if self._counted is None else stops.keys() - self._counted
                self._stops.update(stops[key].evidence.get("cause", "") for key in new)
                self._counted, self._history_stamp = set(stops), stamp


def _queue_samples(snapshot: Snapshot) -> Iterator[Sample]:
    yield "planner", {}, snapshot.queue is not None
    for request, count in snapshot.waiting_by_request.items():
        yield "waiting_by_request", {"request": request}, count
    for note in snapshot.queue or ():
        labels = {"namespace": note.namespace, "job_id": note.job, "task_group": note.group}
        yield "waiting_allocations", labels | {"state": note.state.value}, note.queued
        yield "waiting_seconds", labels, max(round(snapshot.planned_at - note.since), 0)


def _gpu_labels(gpu: Gpu) -> dict[str, str]:
    return {"gpu": str(gpu.index), "gpu_uuid": gpu.uuid, "model": Device(gpu).name}


def _device_labels(device: Device) -> dict[str, str]:
    own = {"device": device.selector, "uuid": device.uuid, "mig_profile": device.profile or ""}
    return _gpu_labels(device.gpu) | own


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else round(value * factor, 3)


def _reading_samples(now: Readings, labels: dict[str, str], of_card: bool) -> Iterator[Sample]:
    for row in READINGS:
        if row.is_of_card == of_card:
            yield row.metric, {**labels, **row.labels}, _scaled(row.of(now), row.scale)


def _gpu_samples(snapshot: Snapshot) -> Iterator[Sample]:
    for card in snapshot.observed.cards:
        gpu, labels = card.gpu, _gpu_labels(card.gpu)
        faults = snapshot.observed.health.of(gpu)
        yield "healthy", labels, not (faults or card.problem)
        for signal, remedy in {fault.signal: fault.remedy.value for fault in faults}.items():
            yield "fault", labels | {"signal": signal, "remedy": remedy}, 1
        yield "cordoned", labels, gpu.uuid in snapshot.intent.cordons
        yield "power_limit_watts", labels, gpu.power_limit_w
        for xid, count in snapshot.observed.xid_counts.get(gpu.uuid, {}).items():
            yield "xids_total", labels | {"xid": str(xid)}, count
        if gpu.devices and (now := snapshot.readings.get(gpu.devices[0].uuid)):
            yield from _reading_samples(now, labels, of_card=True)


def _device_samples(snapshot: Snapshot) -> Iterator[Sample]:
    offers = snapshot.inventory.offers.values()
    in_service = {offer.device.uuid for offer in offers if offer.can_serve}
    for offer in one_for_each_device(offers):
        labels = _device_labels(offer.device)
        now = snapshot.readings.get(offer.device.uuid, Readings())
        yield "device_in_service", labels, offer.device.uuid in in_service
        yield "device_gpus", labels, as_float(part_of_card(offer.device))
        yield "device_memory_bytes", labels, _scaled(offer.device.memory_mib, MIB)
        yield from _reading_samples(now, labels, of_card=False)


def _allocation_labels(usage: Usage) -> dict[str, str]:
    holder = usage.allocation
    # Not "job", which Prometheus keeps for the scrape's own.
    own = {"namespace": holder.namespace, "job_id": holder.job, "alloc_id": holder.id}
    return _device_labels(usage.device) | own


def _allocation_samples(snapshot: Snapshot) -> Iterator[Sample]:
    # The monitor publishes the tallies, and it can be stuck in the driver.
    is_fresh = snapshot.window and time.monotonic() < snapshot.window.ended + LONGEST_WINDOW
    for holding in snapshot.holdings or ():
        labels, tally = _allocation_labels(holding.usage), holding.tally if is_fresh else Tally()
        yield "allocation_ids", labels, len(holding.usage.ids)
        yield "allocation_gpus", labels, holding.gpus
        yield "allocation_used_gpus", labels, tally.used_gpus
        yield "allocation_utilization_ratio", labels, _scaled(tally.percent, 0.01)
        yield "allocation_idle_seconds", labels, _scaled(tally.idle_seconds, 1)
    for usage in snapshot.usages or ():
        labels = _allocation_labels(usage)
        yield "allocation_memory_used_bytes", labels, usage.used_mib * MIB
        yield "allocation_memory_budget_bytes", labels, _scaled(usage.budget_mib, MIB)
