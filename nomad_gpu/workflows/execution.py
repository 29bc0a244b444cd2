"""A run in progress, with its hooks, as the runner hands it to each long operation."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from nomad_gpu.cluster.deadline import Deadline
from nomad_gpu.cluster.remote.previews import GpuName, Move, Preview, moves_of
from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.health.assess import to_evacuate
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.availability import is_settled
from nomad_gpu.core.records import Observed
from nomad_gpu.core.requests import Operation, Request, Run
from nomad_gpu.errors import BusyError, NomadGpuError, OverdueError
from nomad_gpu.model import Gpu
from nomad_gpu.waiting import SHORT_OUTAGE
from nomad_gpu.workflows import clock
from nomad_gpu.workflows.cluster.forecaster import (
    Forecaster,
    Forecasts,
    of_a_drain,
    require_leave_to_stop,
)
from nomad_gpu.workflows.local_node import LocalNode, NomadAccessResult
from nomad_gpu.workflows.mig_plan import MigPlan
from nomad_gpu.workflows.migrate import Migration
from nomad_gpu.workflows.service_moves import Policy
from nomad_gpu.workflows.stops import Order


@dataclass(frozen=True)
class Hooks:
    """How the process that runs a request takes part in it. Unlike a request, it is not stored."""

    show_plan: Callable[[Preview], None] = lambda plan: None
    confirm: Callable[[Sequence[Move]], None] = lambda moves: None  # raises to refuse
    # These two are called while allocations are being moved.
    still_wanted: Callable[[], bool] = lambda: True
    on_waiting: Callable[[str], None] = lambda what: None
    # A reset and a restore call this before their work. An earlier error has left the GPUs alone.
    before_touching: Callable[[], None] = lambda: None
    after_restoring: Callable[[], None] = lambda: None  # while the GPUs are still open
    # A change on demand calls this for each card that it had to give up on.
    on_failure: Callable[[Gpu, NomadGpuError], None] = lambda gpu, error: None


@dataclass(frozen=True)
class Execution:
    """A run in this process, with the node as it was when the run began."""

    local: LocalNode
    run: Run
    observed: Observed
    hooks: Hooks

    @property
    def request(self) -> Request:
        return self.run.request

    @property
    def cards(self) -> list[KnownGpu]:
        """The GPUs that the request names."""
        return [card for card in self.observed.cards if card.gpu.uuid in self.request.gpus]

    @property
    def gpus(self) -> list[Gpu]:
        return [card.gpu for card in self.cards]

    @property
    def retry_seconds(self) -> float:
        """How long to wait for Nomad before anything is changed. The plugin just comes back."""
        return 0.0 if self.request.unattended else max(self.request.seconds, SHORT_OUTAGE)

    @cached_property
    def deadline(self) -> Deadline:
        """The run's deadline, which is worked out once. Unattended, it never forces a stop."""
        request = self.request
        if request.unattended:
            return Deadline(request.seconds)
        broken = broken_devices(self.local, self.observed)
        return Deadline(request.seconds, request.stops_at_deadline, broken)

    def nomad_access(self) -> NomadAccessResult:
        """The way to Nomad. Raises unless it shows every allocation, or the request is forced."""
        nomad = self.local.check_nomad_access(self.observed, self.retry_seconds)
        nomad.require_all(self.request.force)
        return nomad

    def confirm_emptying(self, nomad: NomadAccessResult, users: Sequence[Allocation]) -> None:
        """Raises unless the users of the request's GPUs may be stopped, with no layout to come."""
        self._require_may_stop([each for each in users if each.stoppable])
        if not self.request.unattended:  # the forecasts are only for the question
            devices = self.observed.uuids_of(self.gpus)
            is_reset = self.request.operation is Operation.RESET
            self.confirm_stops(of_a_drain(nomad, devices, users, self.deadline, is_reset))

    def confirm_stops(self, forecasts: Forecasts) -> None:
        """Raises unless these may be stopped. Call it before anything is taken out of service."""
        self._require_may_stop([each.allocation for each in forecasts.values()])
        if self.request.operation is not Operation.DRAIN:  # a drain waits for room
            require_leave_to_stop(forecasts, self.deadline)
        if forecasts:
            self.hooks.confirm(moves_of(forecasts))

    def _require_may_stop(self, stoppable: Sequence[Allocation]) -> None:
        if stoppable and not self.request.may_stop:
            raise BusyError(f"{stoppable[0]} is running there")

    def migrate(
        self,
        nomad: NomadAccessResult,
        devices: Collection[str],
        cause: Cause,
        reason: str,
        is_wanted: Callable[[], bool] = lambda: True,  # beside the hooks' own `still_wanted`
        plan: MigPlan | None = None,
    ) -> None:
        """Moves the allocations off devices that are out of service, as the request allows."""
        if nomad.node is None:
            return
        request, hooks = self.request, self.hooks

        def still_wanted() -> bool:
            return is_wanted() and hooks.still_wanted()

        order = Order(cause, reason, still_wanted, request.source, skip_delay=request.force)
        forecaster = (plan and plan.forecaster) or Forecaster(
            nomad.node, devices, holds_mig_lock=request.operation is not Operation.DRAIN
        )
        forecasts = plan.forecasts if plan else {}
        policy = Policy(forecaster, self.deadline, forecasts, request.unattended, request.may_stop)
        try:
            Migration(self.local, nomad.node, devices, order, policy).run(hooks.on_waiting)
        except OverdueError:
            if not request.unattended:
                indexes = " ".join(str(gpu.index) for gpu in self.gpus)
                self.local.report(
                    f"What was taken out of service on {names_of(self.gpus)} stays so. To go on, "
                    f"run the command again. To give up: nomad-gpu uncordon {indexes}"
                )
            raise


def broken_devices(local: LocalNode, observed: Observed) -> frozenset[str]:
    """The UUIDs of the devices that are known to be faulty, or to be gone."""
    faulty = to_evacuate(observed, HealthPolicy(on_fault="evict"), clock.now(observed))
    intent = local.store.read_intent()
    settled = [card.gpu for card in observed.cards if is_settled(card, intent, local.config)]
    present = {device.uuid for gpu in settled for device in gpu.devices}
    return frozenset(faulty.keys() | (observed.uuids_of(settled) - present))


def names_of(gpus: Sequence[Gpu | GpuName]) -> str:
    return "GPU " + ", ".join(str(gpu.index) for gpu in gpus)
