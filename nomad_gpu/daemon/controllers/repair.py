"""`on_fault = "repair"`: resets a faulty GPU once nothing runs on it.

It stops no job itself. The fault drain moves the work that a fault has struck, and the work on a
card's sound instances is waited for.
"""

import logging
from dataclasses import replace

from nomad_gpu.core.health.faults import Fault
from nomad_gpu.core.health.repair import MOST_REPAIRS, faults_to_repair, recent_times
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Observed, Repairs
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadGpuError
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import Hooks

_PERIOD = 2.0
_RETRY = 30.0


class RepairController:
    """Asks for one reset for each fault. It repairs one GPU a step, as the snapshot is then old."""

    name = "repair"
    failure = "cannot repair a GPU"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._local = tools, tools.local
        self._retry_at: dict[str, float] = {}  # by UUID

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        observed, intent = snapshot.observed, snapshot.intent
        if not observed.health.faults:
            return None
        if intent.revision != self._local.store.read_intent().revision:
            return _PERIOD  # the monitor has yet to take up an edit, which may be a cordon
        now, waits = observed.time_at(self._tools.monotonic()), []
        for card in observed.cards:
            if not (faults := faults_to_repair(card, observed, intent, self._local.config, now)):
                continue
            uuids = observed.uuids_of([card.gpu])
            users = [str(a) for a in nomad.allocations or () if a.alive and a.uses(uuids)]
            times = recent_times(intent.repairs.get(card.gpu.uuid, Repairs()), now)
            if len(times) >= MOST_REPAIRS:
                self._give_up(card, faults, times)
            elif not nomad.all_visible:
                waits.append(f"the repair of {card.name} waits for Nomad's API")
            elif users:
                waits.append(f"the repair of {card.name} waits for {', '.join(users)} to end")
            elif self._tools.monotonic() >= self._retry_at.get(card.gpu.uuid, 0):
                with self._tools.warning_log.attempt(f"the repair of {card.name} has to wait"):
                    self._repair(observed, card, faults, (*times, now))
                break
        self._tools.warning_log.update("waits", *waits)
        return _PERIOD

    def _repair(
        self, observed: Observed, card: KnownGpu, faults: list[Fault], times: tuple[float, ...]
    ) -> None:
        """Resets the GPU. Raises if it was not touched, which does not count as a repair."""
        uuid, record = card.gpu.uuid, self._local.store.history.record
        touched = False

        def count() -> None:  # first, so that a reset which kills the plugin is not tried for ever
            nonlocal touched
            self._note(card, times, tried=[])
            touched = True

        seconds = self._local.config.drain_seconds
        request = Request(Operation.RESET, (uuid,), Source.REPAIR, may_stop=False, seconds=seconds)
        try:
            runner.run(self._local, request, observed, Hooks(before_touching=count))
        except NomadGpuError as error:
            if not touched:
                self._retry_at[uuid] = self._tools.monotonic() + _RETRY
                raise
            cause = (
                error.by_gpu[card.name] if isinstance(error, runner.GpusFailedError) else str(error)
            )
            record("repair-failed", card.name, cause, logging.ERROR, gpu=uuid)
        else:
            record("repair", card.name, faults[0].reason, gpu=uuid)
        self._note(card, times, tried=faults)

    def _give_up(self, card: KnownGpu, faults: list[Fault], times: tuple[float, ...]) -> None:
        self._note(card, times, tried=faults)
        reason = (
            f"it has failed again after {MOST_REPAIRS} repairs within a day, and stays out of "
            f"service; have it checked, and then run `nomad-gpu reset {card.gpu.index}`"
        )
        self._local.store.history.record(
            "repair-given-up", card.name, reason, logging.ERROR, gpu=card.gpu.uuid
        )

    def _note(self, card: KnownGpu, times: tuple[float, ...], tried: list[Fault]) -> None:
        with self._local.store.edit_intent() as intent:
            earlier = intent.repairs.get(card.gpu.uuid, Repairs())
            faults = earlier.faults | {fault.key: fault.since for fault in tried}
            intent.repairs[card.gpu.uuid] = replace(earlier, times=times, faults=faults)
