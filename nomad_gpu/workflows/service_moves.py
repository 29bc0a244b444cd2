"""Moves the services in a migration, so that each stays as available as it can.

Most go `max_parallel` at a time, and wait for their replacements. Those that fit only on the layout
being made cannot wait for that, so they go together, once nothing else is in its way.

A service is stopped only once the leader has just shown a place for it, unless the deadline may
force it. One whose deployment gives its replacement a single try needs that place even then, and
goes before the others, which could take it. Where its device has to be made on demand, that is
done first, so that the service is down no longer than for any other move.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.deadline import TO_STOP_IT, Deadline
from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast
from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation, GroupKey, by_group
from nomad_gpu.core.drain_pace import Service
from nomad_gpu.core.on_demand.messages import ORDERS_LAST
from nomad_gpu.errors import NomadError, OverdueError, RefusedError
from nomad_gpu.nomad.job_answer import GroupAnswer
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows import stops
from nomad_gpu.workflows.cluster.forecaster import Forecaster, Forecasts, require_places

_FORECAST_LIFE = 120.0
_SETTINGS_LIFE = 30.0
_ORDER_LIFE = ORDERS_LAST / 5  # after which a place is asked for again
_FIRST_LOOK_FOR_ROOM, _LONGEST_LOOK_FOR_ROOM = 3.0, 60.0  # the pause between two grows


@dataclass(frozen=True)
class Policy:
    """How hard a migration may press, and what it may assume about where its work will go."""

    forecaster: Forecaster
    deadline: Deadline
    forecasts: Forecasts = field(default_factory=dict)  # from just before the migration
    unattended: bool = False  # fail at once, rather than wait for a place
    may_stop: bool = True  # if not, only make sure that no work is there, or can still be placed


class ServiceMoves:
    """The services' part of one migration. `stop` stops an allocation."""

    def __init__(
        self,
        node: NomadNode,
        policy: Policy,
        off_a_fault: bool,
        stop: Callable[[Allocation], None],
        monotonic: Callable[[], float],
    ) -> None:
        self._node, self._policy, self._stop, self._monotonic = node, policy, stop, monotonic
        self._room = drain_pace.room_off_a_fault if off_a_fault else drain_pace.room
        self._forecasts, self._looked_at = policy.forecasts, monotonic()
        self._services: dict[GroupKey, Service] = {}  # as the latest step read them
        self._settings: dict[GroupKey, tuple[float, GroupAnswer]] = {}  # with when they were read
        self._one_try: set[GroupKey] = set()  # the groups whose deployment has a problem
        self._room_pause = _FIRST_LOOK_FOR_ROOM
        self._moved: dict[str, Allocation] = {}  # by us, by id
        self._ordered_at: dict[str, float] = {}  # when a place was last asked for, by allocation id

    @property
    def size(self) -> int:
        """How many allocations the latest step read."""
        return sum(len(service.allocations) for service in self._services.values())

    def step(
        self, remaining: Sequence[Allocation], overdue: bool, sent: Collection[str]
    ) -> list[str]:
        """Stops the services that may go now, and returns what the others wait for.

        An allocation for which a stop was `sent` goes before its fellows, as that may yet arrive.
        """
        stoppable = [each for each in remaining if each.stoppable and each.id not in self._moved]
        services = [each for each in stoppable if each.kind == "service"]
        services.sort(key=lambda each: (each.id not in sent, each.judged))
        self._services = {
            key: self._read(members[0], stale=not overdue)
            for key, members in by_group(services).items()
        }
        policy = self._policy
        if any(policy.forecaster.has_new_layout or self._may_wait(each) for each in services) or (
            policy.unattended and any(each.is_system for each in stoppable)
        ):
            self._keep_forecasts(stoppable, overdue)
        self._order_places(services)
        unplaced = [each for each in services if self._lacks_place(each)]
        if unplaced and overdue:
            cause = f"{self._forecasts[unplaced[0].id]}. It was left running"
            raise OverdueError(cause, fix=f"make room, {TO_STOP_IT}")
        if any(
            a.group_key in self._one_try and self._forecasts[a.id].needs_making for a in unplaced
        ):
            # One that was stopped with no place would queue, and be given that device first.
            unplaced = [each for each in services if not self._forecasts[each.id].has_place_now]
        waits = [f"a place for {a}, which {self._forecasts[a.id].verdict}" for a in unplaced]
        last = [each for each in services if self._awaits_layout(each)]
        groups = by_group([each for each in services if each not in (*last, *unplaced)])
        first = [key for key in groups if key in self._one_try and self._can_go(key, stoppable)]
        for key in first or groups:
            waits += self._move_some(groups[key], stoppable, overdue)
        if last and all(each.is_system or self._awaits_layout(each) for each in remaining):
            waits += self._move_together(last, stoppable, overdue)
        return waits

    def _read(self, member: Allocation, stale: bool) -> Service:
        key, now = member.group_key, self._monotonic()
        if not stale or key not in self._settings or now > self._settings[key][0] + _SETTINGS_LIFE:
            problem = self._node.deployment_problem(member, stale)
            self._one_try = self._one_try | {key} if problem else self._one_try - {key}
            self._settings[key] = now, self._node.settings_of(member, stale)
        _, settings = self._settings[key]
        return settings.service(self._node.group_of(member, stale))

    def _needs_place(self, service: Allocation) -> bool:
        return service.group_key in self._one_try or not self._policy.deadline.forces(service)

    def _may_wait(self, service: Allocation) -> bool:
        """Whether it is worth waiting for its place. One on a broken device serves nobody."""
        return self._needs_place(service) or not service.uses(self._policy.deadline.broken)

    def _lacks_place(self, allocation: Allocation) -> bool:
        """Whether it is a service that must wait for a place, or for its device to be made."""
        if allocation.kind != "service" or not self._may_wait(allocation):
            return False
        forecast = self._forecasts[allocation.id]
        return forecast.needs_making or (self._needs_place(allocation) and not forecast.has_place)

    def _order_places(self, services: Sequence[Allocation]) -> None:
        """Has the planner make the devices that these need, and keep them until their turn.

        It could make them from an idle card that another counts on, so that one goes first.
        """
        now = self._monotonic()
        known = [self._forecasts[each.id] for each in services if each.id in self._forecasts]
        must_wait = any(
            each.node and each.node.report and each.allocation.id not in self._ordered_at
            for each in known
            if each.destination is Destination.ELSEWHERE and not each.needs_making
        )
        for forecast in known:
            each, at = forecast.allocation, self._ordered_at.get(forecast.allocation.id)
            may_order = each.group_key in self._one_try or not must_wait
            is_new = at is None and forecast.needs_making and may_order
            if is_new or (at is not None and now > at + _ORDER_LIFE):
                self._policy.forecaster.order_place(each)
                self._ordered_at[each.id] = now

    def _can_go(self, key: GroupKey, stoppable: Sequence[Allocation]) -> bool:
        """Whether a group's pace allows a stop now, or soon will."""
        service, ids = self._services[key], {each.id for each in stoppable}
        return self._room(service, ids) > 0 or bool(self._on_their_way(service, ids))

    def _awaits_layout(self, allocation: Allocation) -> bool:
        if allocation.kind != "service" or allocation.id not in self._forecasts:
            return False
        return self._forecasts[allocation.id].destination is Destination.NEW_LAYOUT

    def _keep_forecasts(self, stoppable: Sequence[Allocation], overdue: bool) -> None:
        """Looks over the whole cluster again only if the forecasts are incomplete, or lack room."""
        age = self._monotonic() - self._looked_at
        if any(each.id not in self._forecasts for each in stoppable):
            self._look(stoppable, stale=not overdue)
        elif any(self._lacks_place(each) for each in stoppable):
            if overdue or age > self._room_pause:
                self._look(stoppable, stale=not overdue)
                is_near = any(each.needs_making for each in self._forecasts.values())
                growth = 1.1 if is_near else 1.5  # a device is usually made within 20 s
                self._room_pause = min(self._room_pause * growth, _LONGEST_LOOK_FOR_ROOM)
        elif age > _FORECAST_LIFE:
            self._forecasts_hold([each for each in stoppable if not each.is_batch], stoppable)
            self._looked_at = self._monotonic()

    def _look(self, stoppable: Sequence[Allocation], stale: bool) -> None:
        forecaster = self._policy.forecaster
        forecasts = forecaster.look_if_allowed(self._in_need(stoppable), stale)
        if self._policy.unattended:
            forecasts = require_places(forecaster, forecasts)
        self._forecasts, self._looked_at = {**self._forecasts, **forecasts}, self._monotonic()

    def _in_need(self, stoppable: Sequence[Allocation]) -> list[Allocation]:
        """All that need a place: those still here, and those that we moved and that have none."""
        owed = []
        for key, members in by_group(list(self._moved.values())).items():
            service = self._services.get(key) or self._read(members[0], stale=True)
            owed += drain_pace.unreplaced(service, members)
        return owed + [each for each in stoppable if each.id not in self._moved]

    def _forecasts_hold(self, going: Sequence[Allocation], stoppable: Sequence[Allocation]) -> bool:
        """Whether the leader agrees on where these will go. If not, it looks afresh."""
        earlier = self._forecasts

        def where(forecast: Forecast) -> tuple[Destination, bool]:
            return forecast.destination, forecast.needs_making

        def agrees(now: Forecasts) -> bool:
            return all(a.id in earlier and where(now[a.id]) == where(earlier[a.id]) for a in going)

        with suppress(NomadError, RefusedError):  # the whole look meets it too, and deals with it
            if agrees(self._policy.forecaster.look_again(earlier, self._in_need(stoppable))):
                return True
        self._look(stoppable, stale=False)
        return agrees(self._forecasts)

    def _move_some(
        self, leaving: Sequence[Allocation], stoppable: Sequence[Allocation], overdue: bool
    ) -> list[str]:
        """Stops as many of one task group as its pace allows."""
        first = leaving[0]
        ids = {each.id for each in stoppable if each.group_key == first.group_key}
        service = self._services[first.group_key]
        if self._room(service, ids) <= 0:
            if overdue and not self._on_their_way(service, ids):
                fix = "" if self._policy.unattended else f"bring the others up, {TO_STOP_IT}"
                raise OverdueError(_why_stuck(first, service), fix=fix)
            return [f"the other allocations of its group to be up, before moving {first}"]
        with self._node.turn_to_move(first.namespace) as is_our_turn:
            if is_our_turn:  # counted again, since another node may just have had its turn
                service = self._services[first.group_key] = self._read(first, stale=False)
                going = leaving[: max(self._room(service, ids), 0)]
                if not any(self._needs_place(a) or a.id in self._ordered_at for a in going) or (
                    self._forecasts_hold(going, stoppable)
                    and not any(map(self._lacks_place, going))
                ):
                    self._move(going)
        return []

    def _move_together(
        self, last: Sequence[Allocation], stoppable: Sequence[Allocation], overdue: bool
    ) -> list[str]:
        """Stops those that await the new layout, unless one of their services is in mid-move."""
        if waits := self._waits_of(last, overdue):
            return waits
        with ExitStack() as turns:
            for namespace in sorted({each.namespace for each in last}):
                if not turns.enter_context(self._node.turn_to_move(namespace)):
                    return []
            for key, members in by_group(last).items():
                self._services[key] = self._read(members[0], stale=False)
            if waits := self._waits_of(last, overdue):
                return waits
            if self._forecasts_hold(last, stoppable):
                self._move(last)
        return []

    def _waits_of(self, last: Sequence[Allocation], overdue: bool) -> list[str]:
        waits = []
        for key, members in by_group(last).items():
            service = self._services[key]
            names = self._on_their_way(service, {each.id for each in last})
            if self._policy.unattended and not names:
                # Whatever cost another node its allocation could do the same on every node.
                names = [each.name for each in drain_pace.lost_elsewhere(service, self._node.id)]
                if names and overdue:
                    raise RefusedError(
                        f"{members[0]} was left running, since {names[0]} was moved off another "
                        "node and has not been replaced",
                        fix="make room for that one first",
                    )
            waits += [f"{name} to be up, before moving {members[0]}" for name in names]
        return waits

    def _on_their_way(self, service: Service, leaving: Collection[str]) -> list[str]:
        return drain_pace.on_their_way(service, leaving, self._node.id, self._node.clock.now())

    def _move(self, going: Sequence[Allocation]) -> None:
        for allocation in going:
            self._stop(allocation)
            self._moved[allocation.id] = replace(allocation, moved=True)
        if any(map(self._needs_place, going)):
            # The turn is kept until the replacement has its place, or another node could count it.
            stops.await_scheduler(self._node, going[-1])
        if going and going[0].group_key in self._one_try:
            self._require_replaced(going)

    def _require_replaced(self, going: Sequence[Allocation]) -> None:
        """Raises if another job took the place in the moment before a replacement's only try."""
        service = self._read(going[0], stale=False)
        decided = {each.id for each in service.allocations if not each.wanted}
        lost = drain_pace.unreplaced(service, [each for each in going if each.id in decided])
        if lost and (problem := self._node.deployment_problem(lost[0])):
            raise RefusedError(
                f"{lost[0]} was stopped, but its place was taken at that moment, and Nomad will "
                f"not place it later, since {problem.cause}",
                fix=problem.fix,
            )


def _why_stuck(allocation: Allocation, service: Service) -> str:
    up = sum(each.stoppable and each.judged for each in service.allocations)
    return (
        f"{allocation} could not be moved by the deadline: {up} of the {service.count} in its "
        f"group are up, and its max_parallel is {service.max_parallel}"
    )
