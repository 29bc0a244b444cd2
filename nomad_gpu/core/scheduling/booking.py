"""Pencils replacements in on nodes, by their devices and by what else Nomad's scheduler counts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.scheduling.cluster import Host
from nomad_gpu.core.scheduling.job import Job, TaskGroup
from nomad_gpu.core.scheduling.placement import place, why_excluded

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


class Bookings:
    """The places that have been given out so far. What the movers now have counts as free.

    `facts_of` gives a node's attributes and meta. It is asked only where they decide.
    """

    def __init__(
        self, movers: Sequence[Mover], facts_of: Callable[[Host], Mapping[str, str]]
    ) -> None:
        self._movers, self._facts_of = movers, facts_of
        self._leaving = {mover.allocation.id for mover in movers}
        self._ids: dict[str, set[str]] = defaultdict(set)  # by node, as is the next
        self._arrivals: dict[str, list[Allocation]] = defaultdict(list)

    def copy(self) -> "Bookings":
        other = Bookings(self._movers, self._facts_of)
        other._ids |= {node: set(ids) for node, ids in self._ids.items()}
        other._arrivals |= {node: list(each) for node, each in self._arrivals.items()}
        return other

    def vacated(self, host: Host) -> Host:
        """The node with the movers' devices free."""
        pools = []
        for pool in host.pools:
            slots = tuple(
                replace(slot, holder=None)
                if slot.holder and slot.holder.id in self._leaving
                else slot
                for slot in pool.slots
            )
            pools.append(replace(pool, slots=slots))
        return replace(host, pools=tuple(pools))

    def book(self, mover: Mover, host: Host) -> str:
        """Books a place on the node. If there is none, it returns why not."""
        booked = self._ids[host.id]
        taken = {(pool, slot.id) for pool in host.pools for slot in pool.slots if slot.id in booked}
        if not place(mover.group, [host], 1, 1, taken):
            return NO_DEVICE
        if why := self._lack(mover, host) or self._exclusion(mover, host):
            return why
        booked.update(device_id for _, device_id in taken)
        self._arrivals[host.id].append(replace(mover.allocation, ports=mover.needs.ports))
        return ""

    def _exclusion(self, mover: Mover, host: Host) -> str:
        if mover.group.constraints and not host.closed:
            host = replace(host, facts=self._facts_of(host))
        return why_excluded(host, mover.job, mover.group)

    def _lack(self, mover: Mover, host: Host) -> str:
        allocation, needs = mover.allocation, mover.needs
        others = [each for each in host.tenants if each.id not in self._leaving]
        others += self._arrivals[host.id]
        if missing := needs.volumes - host.volumes:
            return f'has no host volume "{min(missing)}"'
        for other in others:
            if clash := needs.ports & other.ports:
                return f"has port {min(clash)} in use"
            is_same_job = (other.namespace, other.job) == (allocation.namespace, allocation.job)
            if is_same_job and other.wanted and other.group in needs.apart_from:
                return f"already runs {other.name}, and the job has distinct_hosts"
        for which, name in enumerate(_AMOUNT_NAMES):
            # Tasks that never run together can make the sum more than the node has.
            has = max(host.amounts[which], sum(each.amounts[which] for each in host.tenants))
            if sum(each.amounts[which] for each in (*others, allocation)) > has:
                return f"has too little {name} left"
        return ""
