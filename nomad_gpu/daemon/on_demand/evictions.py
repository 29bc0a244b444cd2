"""Follows the planner's orders to evict allocations from this node.

An eviction goes: check, withdraw its ids, wait for the servers, check again, and only then stop.
The ids stay withdrawn until it has exited, and return at once if the order or the evidence goes
first. None of this is stored, so a plugin that is killed leaves nothing behind.

The checks and the stops can be slow, and so each round of them has a thread of its own.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from nomad_gpu.backoff import Backoff
from nomad_gpu.cluster.room.objections import Objection
from nomad_gpu.core.allocations import Allocation, with_namespace
from nomad_gpu.core.on_demand.messages import Eviction, Grounds, NodeReport
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.on_demand.withdrawals import Withdrawals
from nomad_gpu.errors import NomadError, NomadGpuError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.text import cut_short
from nomad_gpu.waiting import in_a_thread
from nomad_gpu.workflows.on_demand.evict import Outcome, Round, carry_out

_PAUSES = Backoff(0.5, 5.0, growth=1.3)  # between two rounds with the same orders
_LONGEST_WITHDRAWAL = 60.0  # under work that runs; the servers usually hear within 10 s
_DECLINED_FOR = 180.0


class _Passed(NamedTuple):
    """An allocation whose ids are withdrawn for its stop, and since when."""

    allocation: Allocation
    since: float


class Evictions:
    """How far each eviction has got. Only the controller's thread changes this."""

    def __init__(self, tools: Tools, withdrawals: Withdrawals) -> None:
        self._tools, self._withdrawals = tools, withdrawals
        self._ordered: list[Eviction] = []  # one for each allocation
        self._allocations: dict[str, Allocation] = {}  # the live ones, by the allocation watch
        self._passed: dict[Eviction, _Passed] = {}
        self._objected_since: dict[Eviction, tuple[float, float]] = {}  # with which patience
        self._declined: dict[tuple[str, Grounds], float] = {}  # until when
        self._exiting: dict[str, Allocation] = {}  # stopped, and still to be kept withdrawn
        self._stopped: set[str] = set()  # until the watch, which can lag, shows their end
        self._round: Future[Outcome] | None = None
        self._judged: tuple[list[Eviction], set[Eviction]] = [], set()  # and which were ready
        self._pause = self._due = 0.0

    @property
    def devices(self) -> set[str]:
        """The UUIDs of the devices that victims are leaving."""
        leaving = (*self._exiting.values(), *(each.allocation for each in self._passed.values()))
        return {grant.uuid for each in leaving for grant in each.grants}

    @property
    def declined(self) -> tuple[str, ...]:
        """The ids of the allocations that this node has lately refused to evict."""
        return tuple(sorted({allocation for allocation, _ in self._declined}))

    @property
    def is_under_way(self) -> bool:
        return bool(self._passed or self._exiting or self._round)

    def is_leaving(self, allocation: Allocation) -> bool:
        """Whether it has been stopped, or is about to be, so that its ids may be withdrawn."""
        is_due = any(each.allocation == allocation.id for each in self._passed)
        return is_due or allocation.id in self._stopped

    def follow(self, ordered: Sequence[Eviction], allocations: Sequence[Allocation]) -> None:
        """Takes in the latest orders and the result of a round. It asks nothing of Nomad."""
        now, by_id = self._tools.monotonic(), {each.allocation: each for each in ordered}
        self._ordered = list(by_id.values())
        self._allocations = {each.id: each for each in allocations if each.alive}
        self._declined = {key: until for key, until in self._declined.items() if now < until}
        if self._round and self._round.done():
            finished, self._round, self._due = self._round, None, now + self._pause
            self._take_in(finished)
        for eviction, (allocation, since) in list(self._passed.items()):
            if eviction not in self._ordered:
                del self._passed[eviction]
            elif now > since + _LONGEST_WITHDRAWAL:
                self._decline(eviction, allocation, "could not be stopped within a minute")
        self._objected_since = {e: at for e, at in self._objected_since.items() if e in ordered}
        # An order lasts until the planner gives the next, so no device is offered in between.
        known = by_id.keys() | self._allocations.keys()
        self._exiting = {id_: each for id_, each in self._exiting.items() if id_ in known}
        self._stopped &= known

    def go_on(self, node: NomadNode, report: NodeReport, set_aside: Collection[str]) -> None:
        """Starts a round if one is due. `devices` must have been withdrawn by now."""
        if self._round:
            return
        declined = [each for each in self._ordered if _key(each) in self._declined]
        held_up = {each.waiting for each in declined}  # until the planner has chosen again
        evictions = [
            each
            for each in self._ordered
            if each.allocation not in self._stopped and each.waiting not in held_up
        ]
        self._passed = {e: each for e, each in self._passed.items() if e in evictions}
        if len(self._ready()) < len(self._passed):
            self._withdrawals.ask_servers(node)
        ready = self._ready()
        if (evictions, ready) != self._judged:
            self._judged, self._pause, self._due = (evictions, ready), 0.0, 0.0
        elif self._passed.keys() == set(evictions) and evictions and not ready:
            return  # only the servers are awaited
        has_lost_order = self._exiting.keys() - {each.allocation for each in self._ordered}
        if (evictions or has_lost_order) and self._tools.monotonic() >= self._due:
            self._pause = _PAUSES.after(self._pause)
            round_ = Round(evictions, ready, report, set_aside, lambda each: each in self._passed)
            self._round = in_a_thread(partial(carry_out, self._tools.local, node, round_))
            self._round.add_done_callback(lambda _: self._tools.wake())

    def _ready(self) -> set[Eviction]:
        has_heard_of = self._withdrawals.has_heard_of
        return {e for e, each in self._passed.items() if has_heard_of(each.allocation)}

    def _take_in(self, finished: Future[Outcome]) -> None:
        try:
            outcome = finished.result()
        except NomadGpuError as error:
            if not (isinstance(error, NomadError) and error.is_transient):
                for eviction in self._judged[0]:
                    if allocation := self._allocations.get(eviction.allocation):
                        self._decline(eviction, allocation, f"could not be evicted: {error}")
            return
        now, ordered = self._tools.monotonic(), {each.allocation for each in self._ordered}
        self._exiting = {
            i: a for i, a in self._exiting.items() if i in outcome.alive or i in ordered
        }
        for eviction in self._judged[0]:
            allocation = outcome.alive.get(eviction.allocation)
            if allocation is None or not allocation.stoppable or allocation.id in outcome.stopped:
                self._note_stop(eviction, allocation)
            elif eviction in outcome.passed:
                self._passed.setdefault(eviction, _Passed(allocation, now))
            elif eviction in outcome.objections:
                self._note_objection(eviction, allocation, outcome.objections[eviction])

    def _note_stop(self, eviction: Eviction, allocation: Allocation | None) -> None:
        """Notes that the leader has it as stopped or ended, whoever has brought that about."""
        if passed := self._passed.pop(eviction, None):
            allocation = passed.allocation
        if allocation:
            self._exiting[allocation.id] = allocation
            self._stopped.add(allocation.id)

    def _note_objection(
        self, eviction: Eviction, allocation: Allocation, objection: Objection
    ) -> None:
        self._passed.pop(eviction, None)
        now = self._tools.monotonic()
        since, patience = self._objected_since.get(eviction, (now, objection.patience))
        since = since if patience == objection.patience else now
        self._objected_since[eviction] = since, objection.patience
        if now >= since + objection.patience:
            self._decline(eviction, allocation, objection.why)

    def _decline(self, eviction: Eviction, allocation: Allocation, why: str) -> None:
        self._passed.pop(eviction, None)
        self._objected_since.pop(eviction, None)
        if _key(eviction) not in self._declined:
            self._declined[_key(eviction)] = self._tools.monotonic() + _DECLINED_FOR
            job = cut_short(with_namespace(*eviction.waiting[:2]))
            reason = f"it was not stopped to make room for {job}, as it {why}"
            evidence = allocation.evidence | {"grounds": eviction.grounds.value}
            history = self._tools.local.store.history
            history.record("eviction-declined", str(allocation), reason, **evidence)


def _key(eviction: Eviction) -> tuple[str, Grounds]:
    """What is declined. The same allocation may still be evicted on other grounds."""
    return eviction.allocation, eviction.grounds
