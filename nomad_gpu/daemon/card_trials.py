"""This node's experience of its on-demand cards, from asking the driver and from trying changes."""

from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.on_demand.ownership import mig_rule_for
from nomad_gpu.core.on_demand.reporting import Experience
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.errors import BusyError, ModePendingError, NomadGpuError
from nomad_gpu.model import Device, Epoch, Gpu, Profile
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.workflows import mps
from nomad_gpu.workflows.mig_plan import read_profiles

_LEFT_ALONE = 300.0  # after a change has failed, or the profiles could not be read
_MODE_LEFT_ALONE = 1800.0
_SETTLES_IN = 15.0

_Make = tuple[str | None, int | None, str | None]


class CardTrials:
    """The source of a report's Experience. Everything is by a card's UUID."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._config = tools, tools.local.config
        self._profiles: dict[str, Sequence[Profile]] = {}
        self._exact: dict[_Make, Sequence[Profile]] = {}  # those that are no estimates
        self._next_read: dict[tuple[str, Epoch, bool], float] = {}  # never, once it has worked
        # Each of these has a reason, and until when that holds.
        self._stuck_modes: dict[str, tuple[str, float]] = {}
        self._failures: dict[str, tuple[str, float]] = {}
        self._changed_at: dict[str, float] = {}

    def experience(self, snapshot: Snapshot, allocations: Sequence[Allocation]) -> Experience:
        self._read_profiles(snapshot)
        now = self._tools.monotonic()
        for uuid in snapshot.intent.cordons:  # an operator is seeing to it, so it is tried again
            self._stuck_modes.pop(uuid, None)
            self._failures.pop(uuid, None)
        self._stuck_modes = {u: each for u, each in self._stuck_modes.items() if now < each[1]}
        self._failures = {u: each for u, each in self._failures.items() if now < each[1]}
        self._changed_at = {u: at for u, at in self._changed_at.items() if now < at + _SETTLES_IN}
        return Experience(
            self._best_profiles(snapshot.observed.gpus),
            stuck_modes={uuid: why for uuid, (why, _) in self._stuck_modes.items()},
            failures={uuid: why for uuid, (why, _) in self._failures.items()},
            no_mps={g.uuid: why for g in snapshot.observed.gpus if (why := self._why_no_mps(g))},
            settling=set(self._changed_at),
            held={grant.uuid for each in allocations if each.alive for grant in each.grants},
            is_busy=self._is_busy(),
        )

    def has_failed(self, uuid: str) -> bool:
        return uuid in self._failures

    def note_change(self, uuid: str) -> None:
        self._changed_at[uuid] = self._tools.monotonic()

    def note_failure(self, gpu: Gpu, error: NomadGpuError) -> None:
        now = self._tools.monotonic()
        if isinstance(error, ModePendingError) and gpu.uuid not in self._stuck_modes:
            self._stuck_modes[gpu.uuid] = error.cause, now + _MODE_LEFT_ALONE
        else:
            self._failures[gpu.uuid] = error.cause, now + _LEFT_ALONE

    def _is_busy(self) -> bool:
        try:
            with self._tools.local.store.brief_change():
                return False
        except BusyError:
            return True

    def _read_profiles(self, snapshot: Snapshot) -> None:
        """Asks the driver once for each card, in each of its lives and in each MIG mode."""
        now = self._tools.monotonic()
        cards = [card for card in snapshot.observed.cards if self._is_to_read(card, snapshot, now)]
        if not cards:
            return
        self._next_read |= {_state_of(card): now + _LEFT_ALONE for card in cards}
        with self._tools.warning_log.attempt("cannot read the MIG profiles"):
            refusal = None
            with open_only([card.gpu for card in cards]) as session:
                for card in cards:
                    try:
                        found = session.find(card.gpu)
                        self._keep(replace(card, gpu=found), read_profiles(session, found))
                    except NomadGpuError as error:
                        refusal = error  # one card's must not cost the others theirs
            if refusal:
                raise refusal

    def _keep(self, card: KnownGpu, profiles: Sequence[Profile]) -> None:
        self._profiles[card.gpu.uuid] = profiles
        if not _are_estimates(profiles):
            self._exact[_make_of(card.gpu)] = profiles
        self._next_read[_state_of(card)] = float("inf")

    def _best_profiles(self, gpus: Sequence[Gpu]) -> dict[str, Sequence[Profile]]:
        """Each card's profiles. Estimates give way to exact figures from any card of its make."""
        best = dict(self._profiles)
        for gpu in gpus:
            if _are_estimates(best.get(gpu.uuid, ())) and _make_of(gpu) in self._exact:
                best[gpu.uuid] = self._exact[_make_of(gpu)]
        return best

    def _is_to_read(self, card: KnownGpu, snapshot: Snapshot, now: float) -> bool:
        gpu = card.gpu
        is_out_of_reach = card.problem or card.closed or snapshot.intent.is_released(gpu.uuid)
        if is_out_of_reach or not mig_rule_for(gpu, self._config):
            return False
        return now >= self._next_read.get(_state_of(card), now)

    def _why_no_mps(self, gpu: Gpu) -> str:
        if not any(rule.on_demand and rule.mps for rule in self._config.share):
            return ""
        try:
            mps.check(self._config.state_dir, Device(gpu))
        except NomadGpuError as error:
            return str(error)
        return ""


def _are_estimates(profiles: Sequence[Profile]) -> bool:
    return any(profile.memory_is_estimate for profile in profiles)


def _make_of(gpu: Gpu) -> _Make:
    """What cards with the same profiles have in common."""
    return gpu.name, gpu.memory_mib, gpu.driver_version


def _state_of(card: KnownGpu) -> tuple[str, Epoch, bool]:
    """What the driver's answer depends on. R535 gives exact profiles only while MIG is on."""
    return card.gpu.uuid, card.epoch, card.gpu.mig_enabled
