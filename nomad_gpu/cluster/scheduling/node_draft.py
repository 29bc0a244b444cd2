"""One node in a draft: what has left it and what has arrived, and why it refuses an allocation."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.job import Ask, DeviceRequest
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.scheduling.matching import allowed_ids, matching
from nomad_gpu.cluster.scheduling.shapes import Use
from nomad_gpu.core.allocations import Allocation, Amounts, Grant, uuid_in

_AMOUNT_NAMES = ("CPU", "memory", "disk")
_RESERVATION = Allocation("reservation", "", "", "", "")


class Lack(IntEnum):
    """What an allocation lacks. With a higher one, it has come nearer to a place."""

    DEVICE = 0  # no node has a free device that suits it, or could make one
    ALL_DEVICES = 1  # one could be made, but not all that it needs on one node
    ADMISSION = 2  # the node takes no work, or is not one that the job allows
    VOLUME = 3
    PORT = 4
    DISTINCT_HOSTS = 5
    AMOUNTS = 6  # CPU, memory or disk


@dataclass(frozen=True)
class Refusal:
    """Why an allocation has no place. Where a node has the devices, it says what that lacks."""

    lack: Lack
    node: Node | None = None
    why: str = ""  # such as "has too little memory left"
    is_on_demand: bool = False  # the node would have had to make the devices

    def __str__(self) -> str:
        if self.node:
            has = "could make room on a GPU" if self.is_on_demand else "has a free device"
            return f"{self.node.name} {has}, but {self.why}"
        if self.lack is Lack.ALL_DEVICES:
            return "no node has room for all that one allocation needs"
        return "no node has a free device that suits it"


class NodeDraft(NamedTuple):
    """A node after some removals and placements. Each change returns a new one."""

    node: Node
    allocations: tuple[Allocation, ...]  # those that take its CPU, memory and ports
    left: Amounts
    removed: frozenset[str] = frozenset()  # the ids of the allocations whose devices are now free
    taken: frozenset[Grant] = frozenset()  # by the allocations that have arrived
    planned: frozenset[str] = frozenset()  # the UUIDs of devices that only a card's shape can give

    @classmethod
    def of(cls, node: Node) -> "NodeDraft":
        return cls(node, node.allocations, _less(node.amounts, node.allocations))

    def holdings(self) -> dict[str, dict[Grant, Use]]:
        """By a device's UUID, the grants on it, and what each is used for."""
        found: dict[str, dict[Grant, Use]] = defaultdict(dict)
        for each in self.node.allocations:
            for grant in each.grants if each.id not in self.removed else ():
                found[grant.uuid][grant] = Use.BATCH if each.is_batch else Use.LASTING
        for grant in self.taken:
            found[grant.uuid][grant] = Use.CLAIMED
        return found

    def free(
        self, group: DeviceGroup, request: DeviceRequest, old: Allocation | None = None
    ) -> list[Grant]:
        """The group's free ids that the request allows. Those of the `old` allocation count."""
        gone = self.removed | {old.id} if old else self.removed
        ids = (
            each.id
            for each in allowed_ids(group, request)
            if not each.unavailable and (each.holder is None or each.holder.id in gone)
        )
        grants = (Grant(group.type, group.name, i) for i in ids if uuid_in(i) not in self.planned)
        return [grant for grant in grants if grant not in self.taken]

    def devices_for(
        self,
        requests: Sequence[DeviceRequest],
        groups: Sequence[DeviceGroup],
        old: Allocation | None,
    ) -> set[Grant] | None:
        """Free ids of those groups that meet all the requests, or None if there are too few."""
        options = [(r.count, [self.free(g, r, old) for g in matching(groups, r)]) for r in requests]
        chosen: set[Grant] = set()
        # Those with the least choice go first, or another could take their only device.
        for count, by_group in sorted(options, key=lambda option: sum(map(len, option[1]))):
            left = ([grant for grant in free if grant not in chosen] for free in by_group)
            if not (enough := next((free for free in left if len(free) >= count > 0), None)):
                return None
            chosen.update(enough[:count])
        return chosen

    def refusal(
        self, ask: Ask, old: Allocation | None, emptied: Collection[str] = ()
    ) -> Refusal | None:
        """Why one more allocation does not fit, devices aside.

        The `old` one does not count against it, nor does batch work on the `emptied` devices.
        """
        group, staying, left = ask.group, self.allocations, self.left
        if emptied or (old and old.node == self.node.id):
            staying = tuple(a for a in staying if not (a.is_batch and a.uses(emptied)))
            staying = tuple(a for a in staying if not (old and a.id == old.id))
            left = _less(self.node.amounts, staying)
        if missing := group.volumes - self.node.volumes:
            return Refusal(Lack.VOLUME, self.node, f'has no host volume "{min(missing)}"')
        for other in staying if group.ports or group.apart_from else ():
            if clash := group.ports & other.ports:
                return Refusal(Lack.PORT, self.node, f"has port {min(clash)} in use")
            is_same_job = other.group_key[:2] == ask.key[:2]
            if is_same_job and other.wanted and other.group in group.apart_from:
                why = f"already runs {other.name}, and the job has distinct_hosts"
                return Refusal(Lack.DISTINCT_HOSTS, self.node, why)
        for name, needed, spare in zip(_AMOUNT_NAMES, self._amounts_for(ask), left, strict=True):
            if needed > spare:
                return Refusal(Lack.AMOUNTS, self.node, f"has too little {name} left")
        return None

    def with_arrival(self, ask: Ask, old: Allocation | None, grants: set[Grant]) -> "NodeDraft":
        """The node with one more allocation. The devices of the `old` one stay held."""
        draft = self._without(old) if old else self
        amounts, ports = self._amounts_for(ask), ask.group.ports
        new = Allocation(
            "", *ask.key, old.name if old else ask.job.id, amounts=amounts, ports=ports
        )
        return draft._replace(
            allocations=(*draft.allocations, new),
            left=_less(draft.left, [new]),
            taken=self.taken | grants,
        )

    def with_expected(self, ask: Ask) -> "NodeDraft":
        """The node with room kept for an allocation, from which distinct_hosts keeps the others."""
        if not ask.group.apart_from:
            return self
        return self._replace(allocations=(*self.allocations, Allocation("", *ask.key, ask.job.id)))

    def with_reservation(self, ask: Ask, leaving: Sequence[Allocation]) -> "NodeDraft":
        lacking = Amounts(*(max(each, 0) for each in _less(self._amounts_for(ask), leaving)))
        new = replace(_RESERVATION, amounts=lacking, ports=ask.group.ports)
        return self._replace(allocations=(*self.allocations, new), left=_less(self.left, [new]))

    def without_reservations(self) -> "NodeDraft":
        return self._without(_RESERVATION)

    def with_planned(self, cards: Iterable[Card]) -> "NodeDraft":
        """The node once the devices of those cards can be had only through their shapes."""
        uuids = {device.uuid for card in cards for device in card.report.devices}
        return self._replace(planned=self.planned | uuids)

    def with_removal(self, allocation: Allocation) -> "NodeDraft":
        return self._without(allocation)._replace(removed=self.removed | {allocation.id})

    def _without(self, allocation: Allocation) -> "NodeDraft":
        staying = tuple(each for each in self.allocations if each.id != allocation.id)
        return self._replace(allocations=staying, left=_less(self.node.amounts, staying))

    def _amounts_for(self, ask: Ask) -> Amounts:
        amounts, cores = ask.group.amounts, ask.group.cores
        if not cores:
            return amounts
        return amounts._replace(cpu_mhz=amounts.cpu_mhz + cores * self.node.core_mhz)


def _less(has: Amounts, allocations: Sequence[Allocation]) -> Amounts:
    cpu, memory, disk = has
    for each in allocations:
        cpu -= each.amounts.cpu_mhz
        memory -= each.amounts.memory_mb
        disk -= each.amounts.disk_mb
    return Amounts(cpu, memory, disk)
