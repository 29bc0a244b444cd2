"""Says, for one waiting job, what may be done with each holder, and what that costs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from nomad_gpu.cluster.job import Job
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.room import rules
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.room.search import FREE, Price, total
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.core.allocations import Allocation, GroupKey
from nomad_gpu.core.on_demand.messages import Grounds
from nomad_gpu.core.usage.activity import holder_key

_SERVICE_LOSES = 3600.0  # seconds of work, by which its stop compares with that of batch work


class Verdict(NamedTuple):
    """How a holder leaves. With no grounds, it leaves by itself."""

    price: Price
    grounds: Grounds | None = None


LEAVING, FINISHING = Verdict(FREE), Verdict(Price(to_outlast=1, holders=1))


class Holders:
    """The holders of some nodes' devices, at one time by the servers' clock."""

    def __init__(
        self, nodes: Sequence[Node], running: Running, counter: CardCounter, now: float
    ) -> None:
        self.running, self.counter, self._now = running, counter, now
        self._nodes = {node.id: node for node in nodes}

    def parts_of(self, holder: Allocation) -> Sequence[Allocation]:
        """The allocations that stop together with it, itself included."""
        return self._parts.get(holder.group_key[:2], [holder])

    def if_preempted(
        self, holder: Allocation, waiting: Job, teams: Collection[str]
    ) -> Verdict | None:
        """The verdict if it may be preempted: by its priority, or for being of one of `teams`."""
        terms = self.running.terms_of(holder)
        if terms is None or rules.why_never_stopped(holder, terms, waiting):
            return None
        if rules.is_outranked(terms, waiting):
            grounds = Grounds.PRIORITY
        elif holder.namespace in teams and rules.may_yield_to_team(holder, terms, waiting):
            grounds = Grounds.SHARE
        else:
            return None
        parts = self.parts_of(holder)
        if not all(map(self._may_be_preempted, parts)):
            return None
        return Verdict(total(map(self.price_of_stop, parts)), grounds)

    def why_not_moved(self, holder: Allocation, waiting: Job, is_asked: bool) -> str:
        """Why it may not be moved, wherever it might go. `is_asked`: an operator asks for it."""
        terms, report = self.running.terms_of(holder), self._nodes[holder.node].report
        if (why := rules.why_never_stopped(holder, terms, waiting)) or terms is None:
            return why
        if why := rules.why_not_moved(holder, terms, self.others_up(holder), is_asked):
            return why
        if report is None or not holder.uses(report.uuids):
            return "is not on an on-demand GPU"
        if not report.make_room:
            return "is on a node whose release of nomad-gpu moves nothing"
        if holder.id in report.declined:
            return "has lately been refused a move by its node, whose history says why"
        new = self.running.replacements.get(holder.group_key)
        if new is None:
            return "is of a job that could not be read"
        if new.deployment_problem:
            return f"would get only one try at a new place, since {new.deployment_problem.cause}"
        return new.group.unchecked and f"needs {new.group.unchecked}, which only Nomad can check"

    def others_up(self, holder: Allocation) -> int:
        """How many other allocations of its service are up."""
        return self._serving[holder.group_key] - _is_up(holder)

    def price_of_move(self, holder: Allocation) -> Price:
        """The fewest moves are the cheapest, and then those of the smallest devices."""
        work = 1.0 + self.counter.held(holder) / 100
        return Price(down=not self.others_up(holder), work=work, holders=1)

    def price_of_stop(self, holder: Allocation) -> Price:
        terms = self.running.terms_of(holder)
        priority = terms.priority if terms else 0
        seconds = max(self._now - holder.created_at, 0.0) if holder.is_batch else _SERVICE_LOSES
        busy = 0 if self.is_idle(holder) else priority
        return Price(0, 0, 0, busy, priority, seconds * self.counter.held(holder), 1)

    def is_idle(self, holder: Allocation) -> bool:
        summary = self._nodes[holder.node].summary
        idle = summary.idle if summary else {}
        return all(holder_key(holder.id, uuid) in idle for uuid in holder.grants_by_device)

    def _may_be_preempted(self, holder: Allocation) -> bool:
        report = self._nodes[holder.node].report
        if report is None or report.make_room != "preempt" or holder.id in report.declined:
            return False
        if holder.kind == "service":
            new = self.running.replacements.get(holder.group_key)
            if new is None or new.deployment_problem:
                return False
        return not rules.why_too_young(self._now - holder.created_at, report.min_run_time)

    @cached_property
    def _serving(self) -> Counter[GroupKey]:
        """How many allocations of each service are up."""
        holders = (each for node in self._nodes.values() for each in node.allocations)
        return Counter(each.group_key for each in holders if _is_up(each))

    @cached_property
    def _parts(self) -> dict[tuple[str, str], list[Allocation]]:
        """The holders of each job that is all or nothing."""
        jobs = {key for key, terms in self.running.terms.items() if terms.all_or_nothing}
        found = defaultdict(list)
        for node in self._nodes.values() if jobs else ():
            for each in node.allocations:
                if each.grants and each.stoppable and each.group_key[:2] in jobs:
                    found[each.group_key[:2]].append(each)
        return dict(found)


def _is_up(allocation: Allocation) -> bool:
    is_well = allocation.judged and allocation.is_healthy
    return allocation.kind == "service" and allocation.stoppable and is_well
