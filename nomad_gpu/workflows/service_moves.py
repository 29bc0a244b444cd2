"""Moves the services in a migration, so that each stays as available as it can.

Most go `max_parallel` at a time, and wait for their replacements. Those that fit only on the layout
being made cannot wait for that, so they go together, once nothing else is in its way.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.drain_pace import Service
from nomad_gpu.core.scheduling.outlook import Destination
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.responses import GroupAnswer
from nomad_gpu.waiting import wait_for
from nomad_gpu.workflows.lookout import Lookout, Outlook, require_places

_OUTLOOK_LIFE = 120.0
_SETTINGS_LIFE = 30.0
_SCHEDULER_WAIT = 3.0

_Key = tuple[str, str, str]


@dataclass(frozen=True)
class Policy:
    """What a migration may assume about where its work will go."""

    lookout: Lookout | None = None  # only a re-partition has one
    outlook: Outlook = field(default_factory=dict)  # from just before the migration
    unattended: bool = False  # fail, rather than stop what has no place or has not finished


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
        self._outlook, self._looked_at = policy.outlook, monotonic()
        self._services: dict[_Key, Service] = {}  # as the latest step read them
        self._settings: dict[_Key, tuple[float, GroupAnswer]] = {}  # with when they were read
        self._moved: dict[str, Allocation] = {}  # by us, by id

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
            for key, members in _by_group(services).items()
        }
        if services or (self._policy.unattended and any(each.is_system for each in stoppable)):
            self._keep_outlook(stoppable)
        last = [each for each in services if self._awaits_layout(each)]
        waits = []
        for members in _by_group([each for each in services if each not in last]).values():
            waits += self._move_some(members, stoppable, overdue)
        if last and all(each.is_system or self._awaits_layout(each) for each in remaining):
            waits += self._move_together(last, stoppable, overdue)
        return waits

    def _read(self, member: Allocation, stale: bool) -> Service:
        key, now = member.group_key, self._monotonic()
        if not stale or key not in self._settings or now > self._settings[key][0] + _SETTINGS_LIFE:
            self._settings[key] = now, self._node.settings_of(member, stale)
        _, settings = self._settings[key]
        return settings.service(self._node.group_of(member, stale))

    def _awaits_layout(self, allocation: Allocation) -> bool:
        if allocation.kind != "service" or allocation.id not in self._outlook:
            return False
        return self._outlook[allocation.id].destination is Destination.NEW_LAYOUT

    def _keep_outlook(self, stoppable: Sequence[Allocation], is_wrong: bool = False) -> None:
        """Looks over the whole cluster again only if the outlook is incomplete or wrong."""
        if (lookout := self._policy.lookout) is None:
            return
        if is_wrong or any(each.id not in self._outlook for each in stoppable):
            outlook = lookout.look(self._in_need(stoppable), stale=not is_wrong)
            if self._policy.unattended:
                outlook = require_places(lookout, outlook)
            self._outlook, self._looked_at = {**self._outlook, **outlook}, self._monotonic()
        elif self._monotonic() > self._looked_at + _OUTLOOK_LIFE:
            self._outlook_holds([each for each in stoppable if not each.is_batch], stoppable)
            self._looked_at = self._monotonic()

    def _in_need(self, stoppable: Sequence[Allocation]) -> list[Allocation]:
        """All that need a place: those still here, and those that we moved and that have none."""
        owed = []
        for key, members in _by_group(list(self._moved.values())).items():
            service = self._services.get(key) or self._read(members[0], stale=True)
            owed += drain_pace.unreplaced(service, members)
        return owed + [each for each in stoppable if each.id not in self._moved]

    def _outlook_holds(self, going: Sequence[Allocation], stoppable: Sequence[Allocation]) -> bool:
        """Whether the leader agrees on where these will go. If not, the outlook is made afresh."""
        if (lookout := self._policy.lookout) is None:
            return True
        again = lookout.look_again(self._outlook, self._in_need(stoppable))
        if all(again[a.id].destination is self._outlook[a.id].destination for a in going):
            return True
        self._keep_outlook(stoppable, is_wrong=True)
        return False

    def _move_some(
        self, leaving: Sequence[Allocation], stoppable: Sequence[Allocation], overdue: bool
    ) -> list[str]:
        """Stops as many of one task group as its pace allows."""
        first = leaving[0]
        ids = {each.id for each in stoppable if each.group_key == first.group_key}
        service = self._services[first.group_key]
        if self._room(service, ids) <= 0:
            if overdue and not self._on_their_way(service, ids):
                raise RefusedError(_why_stuck(first, service))
            return [f"the other allocations of its group to be up, before moving {first}"]
        with self._node.turn_to_move(first.namespace) as is_our_turn:
            if is_our_turn:  # counted again, since another node may just have had its turn
                service = self._services[first.group_key] = self._read(first, stale=False)
                going = leaving[: max(self._room(service, ids), 0)]
                if not (going and self._policy.unattended) or self._outlook_holds(going, stoppable):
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
            for key, members in _by_group(last).items():
                self._services[key] = self._read(members[0], stale=False)
            if waits := self._waits_of(last, overdue):
                return waits
            if self._outlook_holds(last, stoppable):
                self._move(last)
        return []

    def _waits_of(self, last: Sequence[Allocation], overdue: bool) -> list[str]:
        waits = []
        for key, members in _by_group(last).items():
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
        if going and self._policy.unattended:
            # The turn is kept until the replacement has its place, or another node could count it.
            wait_for(lambda: self._is_scheduled(going[-1]), _SCHEDULER_WAIT, pause=0.2)

    def _is_scheduled(self, allocation: Allocation) -> bool:
        status = self._node.status_of(allocation.id, allocation.namespace)
        return status is None or not status.wanted


def _by_group(allocations: Sequence[Allocation]) -> dict[_Key, list[Allocation]]:
    groups = defaultdict(list)
    for allocation in allocations:
        groups[allocation.group_key].append(allocation)
    return groups


def _why_stuck(allocation: Allocation, service: Service) -> str:
    up = sum(each.stoppable and each.judged for each in service.allocations)
    return (
        f"{allocation} could not be moved by the deadline: {up} of the {service.count} in its "
        f"group are up, and its max_parallel is {service.max_parallel}"
    )
