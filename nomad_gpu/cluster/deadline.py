"""A drain's deadline: what it may stop, and what the operator is told of that beforehand.

A batch job loses its work when it is stopped, and a service with no place stays down. So both are
stopped only under a deadline that someone chose, or on a device that is faulty or gone. Otherwise
they are waited for, and the drain fails when the time is up.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.text import span

TO_STOP_IT = "or give --deadline or --force to stop it all the same"


@dataclass(frozen=True)
class Deadline:
    """How long a drain may take, and which allocations it then stops regardless."""

    seconds: float
    is_chosen: bool = False  # by --deadline, --force or a drain_deadline in the config
    broken: frozenset[str] = frozenset()  # the UUIDs of the devices that are faulty or gone

    def forces(self, allocation: Allocation) -> bool:
        """Whether it may be stopped although it has not finished, or has no place."""
        return self.is_chosen or allocation.uses(self.broken)

    def held_up_by(self, forecasts: Iterable[Forecast]) -> list[Forecast]:
        """The services that may not be stopped as things stand."""
        services = (each for each in forecasts if each.allocation.kind == "service")
        return [each for each in services if not (each.has_place or self.forces(each.allocation))]

    def applied_to(self, forecast: Forecast) -> Forecast:
        """The forecast with its timing. A stop at once leaves no time to make a device first."""
        if forecast.needs_making and forecast.deployment_problem and not self.seconds:
            why = f"its device is yet to be made, and {forecast.deployment_problem}"
            forecast = replace(forecast, destination=Destination.NOWHERE, node=None, why=why)
        return replace(forecast, timing=self.timing(forecast))

    def timing(self, forecast: Forecast) -> str:
        """When an allocation would be stopped. Empty if it is simply moved in its turn."""
        allocation, limit = forecast.allocation, span(self.seconds)
        if not self.forces(allocation):
            if allocation.is_batch:
                return f"It is left to finish. If it still runs after {limit}, the command fails."
            if self.held_up_by([forecast]):
                return f"It is left running. If it gets no place, the command fails within {limit}."
            return ""
        if not self.seconds:
            return "It is stopped at once."
        if allocation.is_batch:
            return f"It is left to finish, and is stopped if it still runs after {limit}."
        if allocation.is_system:
            return f"It is stopped last, and after {limit} at the latest."
        if forecast.deployment_problem or (
            forecast.needs_making and not allocation.uses(self.broken)
        ):
            return f"It is stopped once it has a place, and after {limit} even with none."
        return f"It is stopped in its turn, with a place or not, and after {limit} at the latest."
