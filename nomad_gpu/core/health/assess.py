"""Raises and clears faults.

A query that failed is no news: it neither raises a fault nor clears one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nomad_gpu.backoff import Backoff
from nomad_gpu.config import Config
from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.allocations import Allocation, held_devices, uuid_in
from nomad_gpu.core.health import conditions, faults, links, xids
from nomad_gpu.core.health.conditions import Condition
from nomad_gpu.core.health.faults import Fault, GpuHistory, Health, Remedy
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.model import Event, EventType

_ECC, _ECC_ERROR = "ecc", "uncorrectable ECC error"
_UNREADABLE = "its stored faults could not be read"
_SAME_INCIDENT = 10.0  # an Xid, an ECC event and the counter can arrive in any order
_PROBATION = Backoff(30.0, 3600.0)
_RELAPSE_WINDOW = 3600.0
_WAIT_FOR_LOST = 30.0
_WAIT_FOR_STALLED = 45.0  # the driver itself gives a GPU's firmware that long


@dataclass(frozen=True)
class Assessment:
    """The faults after an assessment, and those that it raised and cleared."""

    health: Health
    raised: list[Fault]
    cleared: list[tuple[Fault, str]]  # with the evidence
    written_off: set[str]  # missing GPUs that an operator has cleared

    def applied_to(self, observed: Observed) -> Observed:
        if self.written_off:
            cards = tuple(card for card in observed.cards if card.gpu.uuid not in self.written_off)
            observed = observed.with_cards(cards)
        return replace(observed, health=self.health)


def assess(
    observed: Observed, events: Sequence[Event], intent: Intent, config: Config, now: float
) -> Assessment:
    if any(links.is_registered(gpu.vitals) for gpu in observed.gpus):
        observed = replace(observed, health=replace(observed.health, has_registered=True))
    assessments = [_GpuAssessment(card, observed, intent, config, now) for card in observed.cards]
    for assessment in assessments:
        assessment.clear_on_evidence()
        for event in (event for event in events if event.gpu == assessment.card.gpu.uuid):
            assessment.take_event(event)
        assessment.take_conditions()
    kept = [assessment for assessment in assessments if not assessment.written_off]
    found = tuple(fault for assessment in kept for fault in assessment.faults)
    histories = {assessment.card.gpu.uuid: assessment.history for assessment in kept}
    known = {(fault.key, fault.since) for fault in observed.health.faults}
    forgotten = observed.health.forgotten and not assessments
    return Assessment(
        replace(observed.health, faults=found, charts=histories, forgotten=forgotten),
        [fault for fault in found if (fault.key, fault.since) not in known],
        [each for assessment in assessments for each in assessment.cleared],
        {assessment.card.gpu.uuid for assessment in assessments if assessment.written_off},
    )


def is_certain(fault: Fault, card: KnownGpu, now: float) -> bool:
    """Whether a fault is evidence enough to stop a job. A short stall is not."""
    if fault.spares_jobs or fault.probation_until or fault.signal == faults.FORGOTTEN:
        return False
    if fault.signal in (faults.SILENCE, faults.MISSING):
        wait = _WAIT_FOR_STALLED if card.hung else _WAIT_FOR_LOST
        return card.silent and not card.closed and now >= fault.since + wait
    return fault.signal != faults.QUERY_ERRORS or now >= fault.since + _WAIT_FOR_STALLED


def to_evacuate(observed: Observed, policy: HealthPolicy, now: float) -> dict[str, Fault]:
    """The devices whose allocations should move, by UUID."""
    return {
        device.uuid: fault
        for card in (observed.cards if policy.evicts else ())
        for fault in observed.health.of(card.gpu)
        for device in card.gpu.devices
        if fault.struck(device) and is_certain(fault, card, now)
        if not _may_be_contained(fault, card, observed.health, now)
    }


def _may_be_contained(fault: Fault, card: KnownGpu, health: Health, now: float) -> bool:
    """Whether the driver's recovery action lets work outlast this error, or may be about to.

    An error that names no instance says nothing of which jobs it struck. If it struck them all,
    the driver asks for a reset or a reboot, and that fault moves them.
    """
    is_open_ended = fault.signal == _ECC or fault.xid == xids.DOUBLE_BIT_ERROR or fault.said_fatal
    if not is_open_ended or fault.gpu_instance_id is not None:
        return False
    action = card.gpu.vitals.recovery_action
    if action is None:  # an old driver gives none, and a query that fails changes nothing
        return any(f.signal == conditions.RECOVERY and f.spares_jobs for f in health.of(card.gpu))
    may_yet_come = action == 0 and now < fault.since + _SAME_INCIDENT
    return action in conditions.GENTLE_ACTIONS or may_yet_come


def gpus_with_sound_work(
    observed: Observed, allocations: Sequence[Allocation], all_visible: bool, now: float
) -> frozenset[str]:
    """The faulty GPUs with a holder that no fault has struck, whether or not it has a process."""
    held = held_devices(allocations)
    if not all_visible:  # a holder that is hidden would lose its limits with its MPS daemon
        held |= observed.mps.keys() & map(uuid_in, observed.handovers)
    held -= to_evacuate(observed, HealthPolicy(on_fault="evict"), now).keys()
    faulty = {fault.gpu for fault in observed.health.faults}
    return frozenset(faulty & {each.gpu.uuid for each in observed.devices if each.uuid in held})


class _GpuAssessment:
    """The assessment of one GPU, while it is being made."""

    def __init__(
        self, card: KnownGpu, observed: Observed, intent: Intent, config: Config, now: float
    ) -> None:
        self.card, self._observed, self._intent = card, observed, intent
        self._config, self._policy, self._now = config, config.health, now
        self._reset = intent.resets.get(card.gpu.uuid)
        self._was_reset = False  # whether this assessment found a sign of one
        self.faults = observed.health.of(card.gpu)
        self.history = self._current_history(observed.health.charts.get(card.gpu.uuid))
        self.cleared: list[tuple[Fault, str]] = []
        self.written_off = False
        if observed.health.forgotten:
            self._raise(self._fault(faults.FORGOTTEN, _UNREADABLE, Remedy.REVIEW))

    def _current_history(self, stored: GpuHistory | None) -> GpuHistory:
        """The stored history, or in a new epoch one whose counts and timers start again."""
        if stored and stored.epoch in (None, self.card.epoch):
            return replace(stored, epoch=self.card.epoch)
        seen = self._reset.at if self._reset else None
        return GpuHistory(counted=False, reset_seen=seen, epoch=self.card.epoch)

    def _fault(
        self, signal: str, reason: str, remedy: Remedy, instance: int | None = None
    ) -> Fault:
        gpu = self.card.gpu
        fault = Fault(gpu.uuid, signal, reason, remedy, self._now, self.card.epoch)
        if instance is None or not gpu.mig_enabled:
            return fault
        others = {mig.gpu_instance_id for mig in gpu.mig_devices} - {instance}
        return replace(fault, gpu_instance_id=instance, neighbours=frozenset(others))

    def _raise(self, fault: Fault) -> None:
        """Adds a fault. A known one stays as it is, unless this is better evidence."""
        for known in [each for each in self.faults if each.key == fault.key]:
            if fault.spares_jobs or not known.spares_jobs:
                return
            self.faults.remove(known)
        self.faults.append(fault)

    def _clear(self, fault: Fault, evidence: str) -> None:
        self.faults.remove(fault)
        self.cleared.append((fault, evidence))

    def clear_on_evidence(self) -> None:
        card, sign_of_reset = self.card, self._sign_of_reset()
        self._was_reset = bool(sign_of_reset) or card.emptied
        was_silent = any(f.signal == faults.SILENCE and not f.probation_until for f in self.faults)
        by_command = self._reset is not None and self._reset.at != self.history.reset_seen
        if self._reset and by_command:
            self.history = GpuHistory(counted=False, reset_seen=self._reset.at, epoch=card.epoch)
        for fault in list(self.faults):
            xid = fault.xid
            if self._intent.is_cleared(fault.key, fault.since):
                self._clear(fault, "on request")
                self.history = replace(self.history, relapses=0, recovered_at=0.0)
                self.written_off |= card.missing and fault.signal == faults.MISSING
            elif xid and xids.judge(xid, self._policy, fault.said_fatal)[0] is None:
                self._clear(fault, "the config no longer counts this Xid")
            elif fault.signal in self._policy.ignore_signals:
                self._clear(fault, "it is in ignore_signals")
            elif fault.remedy is Remedy.REPLACE:
                continue
            elif by_command and fault.signal not in faults.OUTLAST_A_RESET:
                self._clear(fault, "the GPU was reset")
            elif card.missing and fault.signal == faults.SILENCE:
                self._clear(fault, "it is missing since the reboot")
            elif card.problem or card.closed:
                continue
            elif fault.epoch != card.epoch:
                self._clear(fault, "the driver was reloaded, or the node rebooted")
            elif sign_of_reset and (xid or fault.signal == _ECC):
                self._clear(fault, sign_of_reset)
            elif xid == xids.OFF_THE_BUS and was_silent:
                self._clear(fault, "it was lost, and answers again")

    def _sign_of_reset(self) -> str:
        card, vitals = self.card, self.card.gpu.vitals
        if card.problem or card.closed or card.needs_reset or card.erring_since:
            return ""
        signals = {fault.signal for fault in self.faults if fault.remedy is not Remedy.FABRIC}
        asks_nothing = vitals.recovery_action in conditions.NO_FAULT_ACTIONS
        if (conditions.RECOVERY in signals and asks_nothing) or faults.RESET_REQUIRED in signals:
            return "the driver no longer asks for a reset"
        errors = vitals.uncorrectable_errors
        # Without persistence mode the count also restarts whenever the GPU falls idle.
        if card.gpu.persistence and errors is not None and errors < self.history.errors_seen:
            return "its error counters have restarted"
        return ""

    def _predates_reset(self, event: Event) -> bool:
        if event.replayed and self._was_reset:
            return True
        if self._reset is None or event.epoch is None or event.log_number is None:
            return False
        log = self._reset.log
        return event.epoch.boot == log.boot and event.log_number <= log.number

    def take_event(self, event: Event) -> None:
        if self._predates_reset(event):
            return
        instance, history = event.gpu_instance_id, self.history
        recent = history.explained_for if self._now < history.explained_until else frozenset()
        explained = any(may_be_same_instance(instance, other) for other in recent)
        if event.type == EventType.XID:
            self._take_xid(event)
            if event.data not in xids.MEMORY_ERRORS:
                return
        elif event.type != EventType.UNCORRECTABLE_ERROR or explained:
            return
        else:
            self._raise(self._fault(_ECC, _ECC_ERROR, Remedy.RESET, instance))
        until = self._now + _SAME_INCIDENT
        self.history = replace(history, explained_until=until, explained_for=recent | {instance})
        if self.card.closed or self.card.problem:  # the count will show this only much later
            self.history = replace(self.history, counted=False)

    def _take_xid(self, event: Event) -> None:
        remedy, meaning = xids.judge(event.data, self._policy, event.says_fatal)
        if remedy:
            signal, reason = faults.xid_signal(event.data), f"Xid {event.data}: {meaning}"
            fault = self._fault(signal, reason, remedy, event.gpu_instance_id)
            fault = replace(fault, epoch=event.epoch or fault.epoch, spares_jobs=event.replayed)
            counts_anyway = xids.judge(event.data, self._policy)[0] is not None
            self._raise(replace(fault, said_fatal=not counts_anyway))
        if event.data in xids.MEMORY_ERRORS:
            for fault in [f for f in self.faults if f.signal == _ECC]:
                fresh = self._now < fault.since + _SAME_INCIDENT
                if fresh and may_be_same_instance(event.gpu_instance_id, fault.gpu_instance_id):
                    self._clear(fault, f"Xid {event.data} accounts for it")

    def take_conditions(self) -> None:
        card = self.card
        found = list(conditions.of_hardware(card))
        if not card.problem:
            found += conditions.of_use(card, self._observed, self._config)
            self._clear_ended_processes(found)
        if not (card.problem or card.closed):
            self._take_error_count()
            has_registered = self._observed.health.has_registered
            found += links.of_fabric(card.gpu.vitals, self._time_unregistered(), has_registered)
            found += links.of_links(card, self._observed, self.history.had_links, self._now)
        else:
            self.history = replace(self.history, unregistered_since=None)
        self.history = replace(self.history, had_links=links.shows_links(card))
        for condition in found:
            if condition.signal not in self._policy.ignore_signals:
                self._take_condition(condition)

    def _take_error_count(self) -> None:
        errors, history = self.card.gpu.vitals.uncorrectable_errors, self.history
        if errors is None:
            return
        if (
            history.counted
            and errors > history.errors_seen
            and self._now >= history.explained_until
        ):
            self._raise(self._fault(_ECC, _ECC_ERROR, Remedy.RESET))
        self.history = replace(history, errors_seen=errors, counted=True)

    def _time_unregistered(self) -> float:
        since = None
        if self.card.gpu.vitals.fabric_pending and faults.FABRIC not in self._policy.ignore_signals:
            since = self.history.unregistered_since or self._now
        self.history = replace(self.history, unregistered_since=since)
        return self._now - since if since else 0.0

    def _clear_ended_processes(self, found: Sequence[Condition]) -> None:
        filled = {c.gpu_instance_id for c in found if c.signal == faults.FOREIGN_PROCESS}
        for fault in [f for f in self.faults if f.signal == faults.FOREIGN_PROCESS]:
            if fault.gpu_instance_id not in filled:
                self._clear(fault, "it no longer holds the memory")

    def _take_condition(self, condition: Condition) -> None:
        new = self._fault(
            condition.signal, condition.reason, condition.remedy, condition.gpu_instance_id
        )
        known = next((fault for fault in self.faults if fault.key == new.key), None)
        if not condition.present:
            if known:
                self._recover(known)
            return
        if known and (known.probation_until or known.remedy is not new.remedy):
            self.faults.remove(known)
        elif known and condition.spares_jobs and not known.spares_jobs:
            self.faults.remove(known)  # the driver relented, or an earlier release was stricter
        elif known and known.spares_jobs and known.reason != new.reason:
            self.faults.remove(known)  # such as another process
        self._raise(replace(new, spares_jobs=condition.spares_jobs))

    def _recover(self, fault: Fault) -> None:
        until = fault.probation_until
        can_flap = (
            fault.remedy in (Remedy.WAIT, Remedy.FABRIC) or fault.signal == faults.QUERY_ERRORS
        )
        if until is None and can_flap:
            again = (
                self.history.recovered_at
                and fault.since < self.history.recovered_at + _RELAPSE_WINDOW
            )
            relapses = self.history.relapses + 1 if again else 0
            until = self._now + (_PROBATION.pause(relapses) if relapses else 0)
            self.history = replace(self.history, relapses=relapses, recovered_at=until)
        if until is not None and self._now < until:
            self.faults[self.faults.index(fault)] = replace(fault, probation_until=until)
        elif fault.signal == faults.SILENCE:
            self._clear(fault, "it answers again")
        else:
            self._clear(fault, "the driver no longer reports it")


def may_be_same_instance(instance: int | None, other: int | None) -> bool:
    """Whether two reports may be of one GPU instance. None is a report that names no instance."""
    return instance == other or None in (instance, other)
