"""Prometheus metrics. A scrape reads the latest snapshot, and so never waits for the driver."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from nomad_gpu import __version__
from nomad_gpu.config import host_and_port
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.sharing import budgets
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import RefusedError, StateError
from nomad_gpu.model import MIB, Device, Gpu, Readings
from nomad_gpu.state.history import History

Sample = tuple[str, dict[str, str], float | None]

HELP = {
    "build_info": "The running plugin's version.",
    "driver_up": "Whether the latest scan read every GPU that it tried.",
    "readings_timestamp_seconds": "When the readings were taken.",
    "api_usable": "Whether the plugin can see every allocation through Nomad's API.",
    "evictions_total": "Allocations stopped on this node since the plugin started.",
    "healthy": "Whether the GPU can be read and has no fault.",
    "fault": "A fault that has not cleared.",
    "cordoned": "Whether the GPU is cordoned or drained.",
    "temperature_celsius": "The GPU's temperature.",
    "power_watts": "The GPU's power draw.",
    "power_limit_watts": "The GPU's power limit.",
    "device_in_service": "Whether the GPU or MIG instance takes new work.",
    "device_memory_used_bytes": "Memory in use.",
    "device_memory_bytes": "Memory in all.",
    "device_bar1_used_bytes": "BAR1 memory in use.",
    "device_utilization_ratio": "The part of the time for which an engine was busy.",
    "device_corrected_errors_total": "ECC errors corrected since the driver loaded.",
    "allocation_ids": "How many of the device's ids the allocation holds.",
    "allocation_memory_used_bytes": "What an allocation with shares uses on the device.",
    "allocation_memory_budget_bytes": "What its shares of the device are worth.",
    "planner": "Whether this node is the planner of the GPUs that follow the queue.",
    "waiting_allocations": "How many allocations of a task group wait for GPUs.",
    "waiting_seconds": "For how long the task group has waited.",
}


class Exporter(Collector):
    """The metrics endpoint. It is given the means to get the two published values."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        nomad_view: Callable[[], NomadView],
        history: History,
    ) -> None:
        self._snapshot, self._nomad_view, self._history = snapshot, nomad_view, history
        self._stops: Counter[str] = Counter()
        self._history_stamp: object = None
        self._counted: set[tuple[float, str]] | None = None  # None until the earlier stops are read
        self._counting = threading.Lock()
        self._count_stops()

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
        yield "driver_up", {}, snapshot.complete
        yield "readings_timestamp_seconds", {}, snapshot.sampled_at or None
        yield "api_usable", {}, nomad.all_visible
        self._count_stops()
        for cause in Cause:
            yield "evictions_total", {"cause": cause.value}, self._stops[cause.value]
        yield from _queue_samples(snapshot)
        yield from _gpu_samples(snapshot)
        yield from _device_samples(snapshot)
        yield from _allocation_samples(snapshot, nomad.allocations or ())

    def _count_stops(self) -> None:
        """Counts them from the history, because the CLI stops allocations too."""
        history = self._history
        with self._counting, suppress(StateError):
            if (stamp := history.stamp()) != self._history_stamp or self._counted is None:
                stops = {(e.time, e.subject): e for e in history.entries() if e.action == "stop"}
                new = () if self._counted is None else stops.keys() - self._counted
                self._stops.update(stops[key].evidence.get("cause", "") for key in new)
                self._counted, self._history_stamp = set(stops), stamp


def _queue_samples(snapshot: Snapshot) -> Iterator[Sample]:
    yield "planner", {}, snapshot.queue is not None
    for note in snapshot.queue or ():
        labels = {"namespace": note.namespace, "job_id": note.job, "task_group": note.group}
        yield "waiting_allocations", labels | {"state": note.state.value}, note.queued
        yield "waiting_seconds", labels, max(round(time.time() - note.since), 0)


def _gpu_labels(gpu: Gpu) -> dict[str, str]:
    return {"gpu": str(gpu.index), "gpu_uuid": gpu.uuid, "model": Device(gpu).name}


def _device_labels(device: Device) -> dict[str, str]:
    own = {"device": device.selector, "uuid": device.uuid, "mig_profile": device.profile or ""}
    return _gpu_labels(device.gpu) | own


def _scaled(value: int | None, factor: float) -> float | None:
    return None if value is None else round(value * factor, 2)


def _gpu_samples(snapshot: Snapshot) -> Iterator[Sample]:
    for card in snapshot.observed.cards:
        gpu, labels = card.gpu, _gpu_labels(card.gpu)
        faults = snapshot.observed.health.of(gpu)
        yield "healthy", labels, not (faults or card.problem)
        for signal, remedy in {fault.signal: fault.remedy.value for fault in faults}.items():
            yield "fault", labels | {"signal": signal, "remedy": remedy}, 1
        yield "cordoned", labels, gpu.uuid in snapshot.intent.cordons
        now = snapshot.readings.get(gpu.devices[0].uuid) if gpu.devices else None
        yield "temperature_celsius", labels, now.temperature_c if now else None
        yield "power_watts", labels, now.power_w if now else None
        yield "power_limit_watts", labels, gpu.power_limit_w


def _device_samples(snapshot: Snapshot) -> Iterator[Sample]:
    for uuid, offer in {o.device.uuid: o for o in snapshot.inventory.offers.values()}.items():
        labels, now = _device_labels(offer.device), snapshot.readings.get(uuid, Readings())
        yield "device_in_service", labels, not offer.out_of_service
        yield "device_memory_used_bytes", labels, _scaled(now.memory_used_mib, MIB)
        yield "device_memory_bytes", labels, _scaled(offer.device.memory_mib, MIB)
        yield "device_bar1_used_bytes", labels, _scaled(now.bar1_used_mib, MIB)
        for engine in ("gpu", "memory", "encoder", "decoder"):
            part = _scaled(getattr(now, f"{engine}_percent"), 0.01)
            yield "device_utilization_ratio", labels | {"engine": engine}, part
        for place in ("l1", "l2", "memory"):
            errors = getattr(now, f"ecc_{place}")
            yield "device_corrected_errors_total", labels | {"location": place}, errors


def _allocation_samples(snapshot: Snapshot, allocations: Sequence[Allocation]) -> Iterator[Sample]:
    def labels(holder: Allocation, device: Device) -> dict[str, str]:
        # Not "job", which Prometheus keeps for the scrape's own.
        own = {"namespace": holder.namespace, "job_id": holder.job, "alloc_id": holder.id}
        return _device_labels(device) | own

    for held in budgets.usages(allocations, snapshot.observed.devices, (), {}):
        yield "allocation_ids", labels(held.allocation, held.device), len(held.ids)
    for usage in snapshot.usages or ():
        both = labels(usage.allocation, usage.device)
        yield "allocation_memory_used_bytes", both, usage.used_mib * MIB
        yield "allocation_memory_budget_bytes", both, _scaled(usage.budget_mib, MIB)
