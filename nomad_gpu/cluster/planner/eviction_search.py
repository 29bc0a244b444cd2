"""Picks the nodes that are searched for victims, so that a pass over a large fleet stays short.

One search takes in only some nodes, and one pass makes only some searches. Both go on in the next
pass from where they stopped, so every node and every job has its turn.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, DeviceRequest
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.room.verdicts import Holders
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.matching import node_needs
from nomad_gpu.core.allocations import Amounts

_NODES_FOR_ONE, _NODES_IN_A_PASS = 64, 256
_NODES_TO_FINISH = 8  # for each further part of a job, once the pass has had its fill


class Attempt(Enum):
    """A sort of eviction that is tried for an ask."""

    REQUEST = auto()  # the moves that an operator has asked for
    PREEMPTION = auto()
    MOVE = auto()
    MOVE_BESIDE_BATCH = auto()  # though batch work has to finish as well


class Search(NamedTuple):
    """What is equal for the searches that would fare alike, such as those for a sweep's jobs."""

    attempt: Attempt
    namespace: str
    priority: int
    job: str  # nothing, unless something of its own bears on the result
    requests: tuple[DeviceRequest, ...]
    amounts: Amounts
    cores: int
    ports: frozenset[int]
    volumes: frozenset[str]
    node_needs: object


def search_for(ask: Ask, attempt: Attempt, has_begun: bool) -> Search:
    """The search for an ask. `has_begun`: an earlier pass has cleared room for it."""
    job, group = ask.job, ask.group
    stands_alone = has_begun or ask.is_all_or_nothing or group.apart_from or ask.replaces
    return Search(
        attempt,
        job.namespace,
        job.priority,
        job.id if stands_alone or attempt is Attempt.REQUEST else "",
        tuple(each.without_label for each in group.requests),
        group.amounts,
        group.cores,
        group.ports,
        group.volumes,
        node_needs(job, group),
    )


@dataclass(frozen=True)
class SearchMemory:
    """Where the last pass stopped."""

    # Those that found nothing, if that pass had no time for the rest.
    in_vain: frozenset[Search] = frozenset()
    nodes_passed: Mapping[Search, int] = field(default_factory=dict)  # of the most promising


class Searches:
    """The searches of one pass."""

    def __init__(self, draft: Draft, holders: Holders, memory: SearchMemory) -> None:
        self._draft, self._holders, self._earlier = draft, holders, memory
        self._nodes_left = _NODES_IN_A_PASS
        self._in_vain = set(memory.in_vain)
        self._nodes_passed: dict[Search, int] = {}

    @property
    def memory(self) -> SearchMemory:
        in_vain = self._in_vain if self._nodes_left <= 0 else set()
        return SearchMemory(frozenset(in_vain), self._nodes_passed)

    def nodes_for(
        self, search: Search, ask: Ask, begun: Iterable[Node], must_finish: bool
    ) -> list[Node] | None:
        """The nodes to search: the `begun`, those where work is ending, and the most promising.

        It is None if the search is not made in this pass. One that `must_finish` is not put off.
        """
        passed = self._earlier.nodes_passed.get(search, 0)
        self._nodes_passed.setdefault(search, passed)
        if search in self._in_vain or (self._nodes_left <= 0 and not must_finish):
            return None
        first = dict.fromkeys(self._usable(begun, ask))
        first |= dict.fromkeys(islice(self._usable(self._with_work_ending, ask), _NODES_FOR_ONE))
        others = (node for node in self._usable(self._promising, ask) if node not in first)
        most = _NODES_FOR_ONE if self._nodes_left > 0 else _NODES_TO_FINISH
        nodes = [*first, *islice(others, passed, passed + most)]
        self._nodes_left -= len(nodes)
        return nodes

    def note_in_vain(self, search: Search, ask: Ask) -> None:
        """Notes that a search has found nothing, so that the next pass tries other nodes."""
        self._in_vain.add(search)
        passed = self._earlier.nodes_passed.get(search, 0) + _NODES_FOR_ONE
        has_more = any(islice(self._usable(self._promising, ask), passed, passed + 1))
        self._nodes_passed[search] = passed if has_more else 0

    def _usable(self, nodes: Iterable[Node], ask: Ask) -> Iterable[Node]:
        """Those where the ask may run, and that have a card which could suit it."""
        excluded, requests = self._draft.exclusions(ask), ask.group.requests
        for node in nodes:
            models = {card.model for card in node.described_cards if card.is_on_demand}
            if any(fit_of(r, model) for model in models for r in requests) and not excluded[node]:
                yield node

    @cached_property
    def _with_work_ending(self) -> Sequence[Node]:
        nodes = (node for node in self._draft.nodes if node.report)
        return [n for n in nodes if any(a.grants and not a.stoppable for a in n.allocations)]

    @cached_property
    def _promising(self) -> Sequence[Node]:
        """The on-demand nodes with holders: first the idle, then by priority, and the emptiest."""
        holders, promise = self._holders, {}
        for node in (node for node in self._draft.nodes if node.report):
            held = [each for each in node.allocations if each.grants]
            if priorities := [t.priority for t in map(holders.running.terms_of, held) if t]:
                has_idle = bool(node.summary and node.summary.idle)
                promise[node] = not has_idle, min(priorities), len(held)
        return sorted(promise, key=lambda node: promise[node])
