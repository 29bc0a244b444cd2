"""What the runner hands to the code of each long operation."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Observed
from nomad_gpu.core.requests import Request, Run
from nomad_gpu.errors import BusyError
from nomad_gpu.model import Gpu
from nomad_gpu.workflows.local_node import LocalNode, NomadAccessResult
from nomad_gpu.workflows.mig_plan import Plan
from nomad_gpu.workflows.migrate import DrainOptions, Migration


@dataclass(frozen=True)
class Hooks:
    """How the process that runs a request takes part in it. Unlike a request, it is not stored."""

    show_plan: Callable[[Plan], None] = lambda plan: None
    confirm: Callable[[Sequence[Allocation]], None] = lambda allocations: None  # raises to refuse
    still_wanted: Callable[[], bool] = lambda: True  # asked while allocations are being moved
    # A reset and a restore call these around their work on the GPUs. An error from before the
    # first has left the GPUs as they were.
    before_touching: Callable[[], None] = lambda: None
    after_touching: Callable[[], None] = lambda: None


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

    def get_leave_to_stop(self, allocations: Sequence[Allocation]) -> None:
        """Raises unless these may be stopped. Call it before anything is taken out of service."""
        stoppable = list({each.id: each for each in allocations if each.stoppable}.values())
        if stoppable and not self.request.may_stop:
            raise BusyError(f"{stoppable[0]} is running there")
        if stoppable:
            self.hooks.confirm(stoppable)

    def migrate(
        self,
        nomad: NomadAccessResult,
        devices: Collection[str],
        cause: Cause,
        reason: str,
        still_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Moves the allocations off devices that are out of service, as the request allows."""
        if nomad.node is None:
            return
        request = self.request
        options = DrainOptions(
            cause, reason, request.seconds, request.source, request.unattended, request.may_stop
        )
        migration = Migration(self.local, nomad.node, devices, options)
        migration.run(lambda: still_wanted() and self.hooks.still_wanted())


def names_of(gpus: Sequence[Gpu]) -> str:
    return "GPU " + ", ".join(str(gpu.index) for gpu in gpus)
