"""What this node has learnt of its on-demand cards, by asking the driver and by trying changes."""

from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.backoff import Backoff
from nomad_gpu.core.allocations import Allocation, held_devices
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.on_demand.ownership import mig_rule_for
from nomad_gpu.core.on_demand.reporting import CardLimits
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.errors import BusyError, DriverError, ModePendingError, NomadGpuError, StateError
from nomad_gpu.model import IN_USE, Device, Epoch, Gpu, Profile
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.workflows import mps
from nomad_gpu.workflows.mig_plan import read_profiles

_LEFT_ALONE = 300.0  # after a change has failed, or the profiles could not be read
_MODE_LEFT_ALONE = 1800.0
# What has a card in use is most often a task's last process, on its way out. The pause doubles for
# as long as each try fails, since a try takes devices out of service for some seconds.
_FIRST_PAUSE_IN_USE = 5.0
_TRY_FOLLOWS_WITHIN = 120.0  # of a pause's end, if the change is still wanted
_SETTLES_IN = 15.0

_Make = tuple[str | None, int | None, str | None]


class CardTrials:
    """The source of a report's CardLimits. Everything is by a card's UUID."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._config = tools, tools.local.config
        self._profiles: dict[str, Sequence[Profile]] = {}
        self._exact: dict[_Make, Sequence[Profile]] = {}  # those that are no estimates
        self._next_read: dict[tuple[str, Epoch, bool], float] = {}  # never, once it has worked
        # Each of these has a reason, and until when that holds.
        self._stuck_modes: dict[str, tuple[str, float]] = {}
        self._failures: dict[str, tuple[str, float]] = {}
        self._changed_at: dict[str, float] = {}
        self._in_use: dict[str, tuple[float, float]] = {}  # the latest such pause, and its end
        self._state_problem = ""

    def limits(self, snapshot: Snapshot, allocations: Sequence[Allocation]) -> CardLimits:
        self._read_profiles(snapshot)
        now = self._tools.monotonic()
        for uuid in snapshot.intent.cordons:  # an operator is seeing to it, so it is tried again
            self._stuck_modes.pop(uuid, None)
            self._failures.pop(uuid, None)
        self._stuck_modes = {u: each for u, each in self._stuck_modes.items() if now < each[1]}
        self._failures = {u: each for u, each in self._failures.items() if now < each[1]}
        self._changed_at = {u: at for u, at in self._changed_at.items() if now < at + _SETTLES_IN}
        self._state_problem = str(self._tools.local.store.write_problem() or "")
        return CardLimits(
            self._best_profiles(snapshot.observed.gpus),
            stuck_modes={uuid: why for uuid, (why, _) in self._stuck_modes.items()},
            failures={uuid: why for uuid, (why, _) in self._failures.items()},
            no_mps={g.uuid: why for g in snapshot.observed.gpus if (why := self._why_no_mps(g))},
            settling=set(self._changed_at),
            held=held_devices(allocations),
            is_busy=self._is_busy(),
            state_problem=self._state_problem,
        )

    def has_failed(self, uuid: str) -> bool:
        return uuid in self._failures or bool(self._state_problem)

    @property
    def awaits_retry(self) -> bool:
        """Whether a card may be ready for another try at any moment."""
        is_in_use = self._in_use.keys() & (self._failures.keys() | self._stuck_modes.keys())
        return bool(is_in_use or self._state_problem)

    def note_change(self, uuid: str) -> None:
        """Notes the end of a try, after `note_failure` if it failed."""
        self._changed_at[uuid] = self._tools.monotonic()
        if uuid not in self._failures and uuid not in self._stuck_modes:
            self._in_use.pop(uuid, None)

    def note_failure(self, gpu: Gpu, error: NomadGpuError) -> None:
        if isinstance(error, StateError) and self._tools.local.store.write_problem():
            return  # that holds every card back, and only for as long as it lasts
        why = str(error) if isinstance(error, StateError) else error.cause
        records, pause = self._failures, _LEFT_ALONE
        if isinstance(error, ModePendingError) and gpu.uuid not in self._stuck_modes:
            records, pause = self._stuck_modes, _MODE_LEFT_ALONE
        if _says_in_use(error):
            pause = self._next_pause_in_use(gpu.uuid, longest=pause)
        records[gpu.uuid] = why, self._tools.monotonic() + pause

    def _next_pause_in_use(self, uuid: str, longest: float) -> float:
        now = self._tools.monotonic()
        latest, ended_at = self._in_use.get(uuid, (0.0, now))
        is_in_a_row = now < ended_at + _TRY_FOLLOWS_WITHIN
        pause = Backoff(_FIRST_PAUSE_IN_USE, longest).after(latest if is_in_a_row else 0.0)
        self._in_use[uuid] = pause, now + pause
        return pause

    def _is_busy(self) -> bool:
        store = self._tools.local.store
        try:
            with store.on_demand_lock(), store.mig_lock(wait=False):
                return False
        except BusyError:
            return True
        except StateError:  # then no operator's run can have begun either
            return False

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


def _says_in_use(error: NomadGpuError) -> bool:
    return isinstance(error, BusyError) or (isinstance(error, DriverError) and error.code == IN_USE)


def _are_estimates(profiles: Sequence[Profile]) -> bool:
    return any(profile.memory_is_estimate for profile in profiles)


def _make_of(gpu: Gpu) -> _Make:
    """What cards with the same profiles have in common."""
    return gpu.name, gpu.memory_mib, gpu.driver_version


def _state_of(card: KnownGpu) -> tuple[str, Epoch, bool]:
    """What the driver's answer depends on. R535 gives exact profiles only while MIG is on."""
    return card.gpu.uuid, card.epoch, card.gpu.mig_enabled
