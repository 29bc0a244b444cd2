"""With on_fault = "repair", resets a faulty GPU once nothing runs on it.

It stops no job itself. The evacuator moves the work that a fault has struck, and the work on a
card's sound instances is waited for.
"""

import logging
import time
from dataclasses import replace

from nomad_gpu.core.health.faults import Fault
from nomad_gpu.core.health.repair import MOST_REPAIRS, faults_to_repair, recent_times
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Repairs
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.errors import NomadGpuError
from nomad_gpu.workflows import clock
from nomad_gpu.workflows.drain import Pace
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.reset import reset

_RETRY = 30.0


class RepairController:
    def __init__(self, local: LocalNode, monitor: Monitor) -> None:
        self._local, self._monitor = local, monitor
        self._retry_at: dict[str, float] = {}  # by UUID

    def step(self) -> None:
        """Repairs at most one GPU, since the picture is old afterwards."""
        observed, intent = self._monitor.snapshot.observed, self._monitor.snapshot.intent
        allocations, now = self._monitor.allocations, clock.now(observed)
        if (
            not observed.health.faults
            or intent.revision != self._local.store.read_intent().revision
        ):
            return
        waits = []
        for card in observed.cards:
            if not (faults := faults_to_repair(card, observed, intent, self._local.config, now)):
                continue
            uuids = observed.uuids_of([card.gpu])
            times = recent_times(intent.repairs.get(card.gpu.uuid, Repairs()), now)
            if len(times) >= MOST_REPAIRS:
                self._give_up(card, faults, times)
            elif allocations is None:
                waits.append(f"the repair of {card.name} waits for Nomad's API")
            elif users := [str(each) for each in allocations if each.alive and each.uses(uuids)]:
                waits.append(f"the repair of {card.name} waits for {', '.join(users)} to end")
            elif time.monotonic() >= self._retry_at.get(card.gpu.uuid, 0):
                with self._monitor.warning_log.attempt(f"the repair of {card.name} has to wait"):
                    self._repair(card, faults, (*times, now))
                break
        self._monitor.warning_log.update("repair", *waits)

    def _repair(self, card: KnownGpu, faults: list[Fault], times: tuple[float, ...]) -> None:
        """Raises if the GPU was not touched, which does not use up the fault's one repair."""
        local, gpu = self._local, card.gpu
        touched = False

        def count() -> None:  # first, so that a reset which kills the plugin is not tried for ever
            nonlocal touched
            self._note(card, times, tried=[])
            touched = True

        try:
            pace = Pace(local.config.drain_deadline, unattended=True, may_stop=False)
            reset(local, self._monitor.snapshot.observed, [gpu], pace, before_touching=count)
        except NomadGpuError as error:
            if not touched:
                self._retry_at[gpu.uuid] = time.monotonic() + _RETRY
                raise
            cause = str(error).removeprefix(f"{card.name}: ")
            local.store.history.record(
                "repair-failed", card.name, cause, logging.ERROR, gpu=gpu.uuid
            )
        else:
            local.store.history.record("repair", card.name, faults[0].reason, gpu=gpu.uuid)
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
