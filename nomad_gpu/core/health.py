"""Raises and clears faults.

A query that failed is no news: it neither raises a fault nor clears one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core import xids
from nomad_gpu.core.faults import FORGOTTEN, SILENCE, Chart, Fault, Health, Remedy
from nomad_gpu.core.records import Memory, State
from nomad_gpu.core.survey import Card
from nomad_gpu.model import Event, EventType

_ECC, _RECOVERY = "ecc", "recovery"
_SAME_INCIDENT = 10.0  # an Xid, an ECC event and the counter can arrive in any order
_FIRST_PROBATION, _LONGEST_PROBATION = 30.0, 3600.0
_RELAPSE_WINDOW = 3600.0
_MOST_RETIRED_PAGES = 60  # NVIDIA's threshold for replacement; the table holds 64
_SILENCE_BEFORE_EVICTION = 30.0
_RECOVERY_ACTIONS = {
    1: (Remedy.RESET, "a reset"),
    2: (Remedy.REBOOT, "a reboot"),
    3: (Remedy.FABRIC, "an end to peer-to-peer traffic"),
    4: (Remedy.RESET, "a drain and reset"),
    5: (Remedy.FABRIC, "a recovery of the IMEX domain"),
    6: (Remedy.REBOOT, "a bus reset"),
    7: (Remedy.REBOOT, "a reboot"),
}


@dataclass(frozen=True)
class Outcome:
    health: Health
    raised: list[Fault]
    cleared: list[tuple[Fault, str]]  # with the evidence


def assess(
    memory: Memory, events: Sequence[Event], state: State, policy: HealthPolicy, now: float
) -> Outcome:
    cases = [_Case(card, memory.health, policy, now) for card in memory.cards]
    for case in cases:
        case.clear_on_evidence(state)
        for event in (event for event in events if event.gpu == case.card.gpu.uuid):
            case.take_event(event)
        case.take_conditions()
    faults = tuple(fault for case in cases for fault in case.faults)
    charts = {case.card.gpu.uuid: case.chart for case in cases}
    known = {(fault.key, fault.since) for fault in memory.health.faults}
    return Outcome(
        Health(faults, charts, memory.health.forgotten and not cases),
        [fault for fault in faults if (fault.key, fault.since) not in known],
        [each for case in cases for each in case.cleared],
    )


def to_evacuate(memory: Memory, policy: HealthPolicy, now: float) -> dict[str, Fault]:
    """The devices whose allocations should move, by UUID. A short stall moves nothing."""

    def is_certain(fault: Fault, card: Card) -> bool:
        if fault.signal == SILENCE:
            return card.silent and now >= fault.since + _SILENCE_BEFORE_EVICTION
        return fault.signal != FORGOTTEN and not fault.probation_until

    return {
        device.uuid: fault
        for card in (memory.cards if policy.on_fault == "evict" else ())
        for fault in memory.health.of(card.gpu)
        for device in card.gpu.devices
        if fault.struck(device) and is_certain(fault, card)
    }


class _Case:
    """One GPU's assessment."""

    def __init__(self, card: Card, health: Health, policy: HealthPolicy, now: float) -> None:
        self.card, self._policy, self._now = card, policy, now
        self.faults = health.of(card.gpu)
        self.chart = health.charts.get(card.gpu.uuid, Chart())
        self.cleared: list[tuple[Fault, str]] = []
        if health.forgotten:
            self._raise(FORGOTTEN, "its stored faults could not be read", Remedy.REVIEW)

    def _raise(self, signal: str, reason: str, remedy: Remedy, instance: int | None = None) -> None:
        card = self.card
        instance = instance if card.gpu.mig_enabled else None
        fault = Fault(card.gpu.uuid, signal, reason, remedy, self._now, card.epoch, instance)
        if instance is not None:
            others = {mig.gpu_instance_id for mig in card.gpu.mig_devices} - {instance}
            fault = replace(fault, neighbours=frozenset(others))
        if fault.key not in (known.key for known in self.faults):
            self.faults.append(fault)

    def _clear(self, fault: Fault, evidence: str) -> None:
        self.faults.remove(fault)
        self.cleared.append((fault, evidence))

    def clear_on_evidence(self, state: State) -> None:
        card, reset = self.card, self._sign_of_reset()
        was_silent = any(f.signal == SILENCE and not f.probation_until for f in self.faults)
        for fault in list(self.faults):
            xid = int(fault.signal[4:]) if fault.signal.startswith("xid ") else None
            if state.is_cleared(fault.key, fault.since):
                self._clear(fault, "on request")
                self.chart = replace(self.chart, relapses=0, recovered_at=0.0)
            elif xid and xids.judge(xid, self._policy)[0] is None:
                self._clear(fault, "the config no longer counts this Xid")
            elif card.problem or fault.remedy is Remedy.REPLACE:
                continue
            elif fault.epoch != card.epoch:
                self._clear(fault, "the driver was reloaded, or the node rebooted")
            elif reset and (xid or fault.signal == _ECC):
                self._clear(fault, reset)
            elif xid == xids.OFF_THE_BUS and was_silent:
                self._clear(fault, "it was lost, and answers again")

    def _sign_of_reset(self) -> str:
        gpu = self.card.gpu
        asked = (f.signal == _RECOVERY and f.remedy is not Remedy.FABRIC for f in self.faults)
        if gpu.vitals.recovery_action == 0 and any(asked):
            return "the driver no longer asks for a reset"
        errors = gpu.vitals.uncorrectable_errors
        # Without persistence mode the count also restarts whenever the GPU falls idle.
        if gpu.persistence and errors is not None and errors < self.chart.errors_seen:
            return "its error counters have restarted"
        return ""

    def take_event(self, event: Event) -> None:
        instance, chart = event.gpu_instance_id, self.chart
        recent = chart.explained_for if self._now < chart.explained_until else frozenset()
        explained = any(_may_be_same(instance, other) for other in recent)
        if event.type == EventType.XID:
            remedy, meaning = xids.judge(event.data, self._policy)
            if remedy:
                self._raise(f"xid {event.data}", f"Xid {event.data}: {meaning}", remedy, instance)
            if event.data not in xids.MEMORY_ERRORS:
                return
            for fault in [f for f in self.faults if f.signal == _ECC]:
                fresh = self._now < fault.since + _SAME_INCIDENT
                if fresh and _may_be_same(instance, fault.gpu_instance_id):
                    self._clear(fault, f"Xid {event.data} accounts for it")
        elif event.type != EventType.UNCORRECTABLE_ERROR or explained:
            return
        else:
            self._raise(_ECC, "uncorrectable ECC error", Remedy.RESET, instance)
        until = self._now + _SAME_INCIDENT
        self.chart = replace(chart, explained_until=until, explained_for=recent | {instance})

    def take_conditions(self) -> None:
        errors = self.card.gpu.vitals.uncorrectable_errors
        if errors is not None and not self.card.problem:
            if errors > self.chart.errors_seen and self._now >= self.chart.explained_until:
                self._raise(_ECC, "uncorrectable ECC error", Remedy.RESET)
            self.chart = replace(self.chart, errors_seen=errors)
        for signal, remedy, reason in _conditions(self.card):
            fault = next((each for each in self.faults if each.signal == signal), None)
            if not reason:
                if fault:
                    self._recover(fault)
                continue
            if fault and (fault.probation_until or fault.remedy is not remedy):
                self.faults.remove(fault)
            self._raise(signal, reason, remedy)

    def _recover(self, fault: Fault) -> None:
        until = fault.probation_until
        if until is None and fault.remedy in (Remedy.WAIT, Remedy.FABRIC):
            again = (
                self.chart.recovered_at and fault.since < self.chart.recovered_at + _RELAPSE_WINDOW
            )
            relapses = self.chart.relapses + 1 if again else 0
            doubled = _FIRST_PROBATION * (1 << min(relapses, 10)) / 2
            until = self._now + (min(doubled, _LONGEST_PROBATION) if relapses else 0)
            self.chart = replace(self.chart, relapses=relapses, recovered_at=until)
        if until is None or self._now >= until:
            self._clear(
                fault,
                "it answers again"
                if fault.signal == SILENCE
                else "the driver no longer reports it",
            )
        else:
            self.faults[self.faults.index(fault)] = replace(fault, probation_until=until)


def _may_be_same(instance: int | None, other: int | None) -> bool:
    return instance == other or None in (instance, other)


def _conditions(card: Card) -> Iterator[tuple[str, Remedy, str]]:
    """The signals that last as long as their cause. An empty reason says that one is absent."""
    if card.problem:
        if card.silent:
            yield SILENCE, Remedy.WAIT, card.problem
        return
    yield SILENCE, Remedy.WAIT, ""
    vitals = card.gpu.vitals
    if (action := vitals.recovery_action) is not None:
        remedy, what = _RECOVERY_ACTIONS.get(action, (Remedy.RESET, f"recovery action {action}"))
        yield _RECOVERY, remedy, f"the driver asks for {what}" if action else ""
    if vitals.remap_failed is not None:
        yield "remap", Remedy.REPLACE, "row remapping failed" * vitals.remap_failed
    if (pages := vitals.retired_pages) is not None:
        worn = pages >= _MOST_RETIRED_PAGES
        yield "pages", Remedy.REPLACE, f"page retirement is used up ({pages} pages)" * worn
    if (code := vitals.fabric_error) is not None:
        reason = f"NVLink fabric registration failed with NVML error {code}"
        yield "fabric", Remedy.FABRIC, reason if code else ""
