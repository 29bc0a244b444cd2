"""Pencils replacements in on nodes, by their devices and by what else Nomad's scheduler counts."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.cluster.job import Job, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.matching import place, why_excluded
from nomad_gpu.core.allocations import Allocation, Amounts, with_namespace
from nomad_gpu.errors import Problem
from nomad_gpu.text import cut_short

NO_DEVICE = "has no free device that suits it"
_AMOUNT_NAMES = ("CPU", "memory", "disk")


@dataclass(frozen=True)
class Needs:
    """What a task group asks of a node, beside its devices, constraints and amounts."""

    ports: frozenset[int] = frozenset()  # the static ones
    volumes: frozenset[str] = frozenset()  # host volumes, by name
    apart_from: frozenset[str] = frozenset()  # its job's groups that distinct_hosts keeps away
    unjudged: str = ""  # a need that is not checked here, such as "a CSI volume"


@dataclass(frozen=True)
class Mover:
    """An allocation that is to be stopped, with what its replacement will ask for."""

    allocation: Allocation
    job: Job
    group: TaskGroup
    needs: Needs = Needs()
    deployment_problem: Problem | None = None  # why its replacement gets only one try at a place
    doubt: str = ""  # why its replacement might not run, even with a place


@dataclass(frozen=True)
class Waiting:
    """A task group that has allocations queued, which take any device that suits them."""

    job: Job
    group: TaskGroup
    queued: int

    def as_mover(self, node: str) -> Mover:
        """One of them, taken to need nothing on that node but its devices and constraints."""
        job = self.job
        allocation = Allocation("", job.namespace, job.id, self.group.name, job.id, node=node)
        return Mover(allocation, job, self.group)


@dataclass(frozen=True)
class Unjudged:
    """A job that waits, and that is past a limit or cannot be read."""

    namespace: str
    job: str
    problem: Problem

    def __str__(self) -> str:
        name = cut_short(with_namespace(self.namespace, self.job))
        return f'the waiting job "{name}" was not judged, as {self.problem}'


class Bookings:
    """The places that have been given out so far.

    What a mover now has is free for its own replacement, but for others only after `after_all`.
    """

    def __init__(self) -> None:
        self._gone: frozenset[str] = frozenset()  # the ids of the allocations that have left
        self._ids: dict[str, set[str]] = defaultdict(set)  # by node, as is the next
        self._arrivals: dict[str, list[Allocation]] = defaultdict(list)

    def copy(self) -> "Bookings":
        other = Bookings()
        other._gone = self._gone
        other._ids |= {node: set(ids) for node, ids in self._ids.items()}
        other._arrivals |= {node: list(each) for node, each in self._arrivals.items()}
        return other

    def after_all(self, movers: Sequence[Mover]) -> "Bookings":
        """The same bookings, at the time when all of these have left."""
        other = self.copy()
        other._gone = frozenset(mover.allocation.id for mover in movers)
        return other

    def book(self, mover: Mover, node: Node) -> str:
        """Books a place on the node. If there is none, it returns why not."""
        booked = self._ids[node.id]
        if node.id == mover.allocation.node:
            node = vacated(node, self._gone | {mover.allocation.id})
        taken = {
            (group, each_id.id)
            for group in node.device_groups
            for each_id in group.ids
            if each_id.id in booked
        }
        if not place(mover.group, [node], 1, 1, taken):
            return NO_DEVICE
        if why := self._lack(mover, node) or why_excluded(node, mover.job, mover.group):
            return why
        booked.update(device_id for _, device_id in taken)
        self._arrivals[node.id].append(replace(mover.allocation, ports=mover.needs.ports))
        return ""

    def _lack(self, mover: Mover, node: Node) -> str:
        allocation = mover.allocation
        gone = self._gone | {each.id for each in (allocation, *self._arrivals[node.id])}
        others = [each for each in node.allocations if each.id not in gone]
        return lack(allocation, mover.needs, node, others + self._arrivals[node.id])


def lack(allocation: Allocation, needs: Needs, node: Node, others: Sequence[Allocation]) -> str:
    """Why a node that runs the `others` has no room for an allocation, devices aside."""
    if missing := needs.volumes - node.volumes:
        return f'has no host volume "{min(missing)}"'
    for other in others:
        if clash := needs.ports & other.ports:
            return f"has port {min(clash)} in use"
        is_same_job = (other.namespace, other.job) == (allocation.namespace, allocation.job)
        if is_same_job and other.wanted and other.group in needs.apart_from:
            return f"already runs {other.name}, and the job has distinct_hosts"
    return lack_of_amounts(allocation.amounts, amounts_left(node, others))


def amounts_left(node: Node, others: Sequence[Allocation]) -> Amounts:
    """What a node has to spare while it runs the `others`."""
    left = []
    for which in range(len(_AMOUNT_NAMES)):
        # Tasks that never run together can make the sum more than the node has.
        has = max(node.amounts[which], sum(each.amounts[which] for each in node.allocations))
        left.append(has - sum(each.amounts[which] for each in others))
    return Amounts(*left)


def lack_of_amounts(wanted: Amounts, left: Amounts) -> str:
    for name, needed, spare in zip(_AMOUNT_NAMES, wanted, left, strict=True):
        if needed > spare:
            return f"has too little {name} left"
    return ""


def vacated(node: Node, gone: Collection[str]) -> Node:
    """The node with the devices of the allocations that have those ids free."""
    groups = []
    for group in node.device_groups:
        ids = tuple(
            replace(device_id, holder=None)
            if device_id.holder and device_id.holder.id in gone
            else device_id
            for device_id in group.ids
        )
        groups.append(replace(group, ids=ids))
    return replace(node, device_groups=tuple(groups))
