"""Carries one command out on other nodes: plans on all of them, and then runs on a few at a time.

Only this process gives a node its turn. If it goes away, each node that has begun finishes, and no
other starts.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

from nomad_gpu.cluster.fleet.targets import Targets, why_unavailable
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.remote import paths
from nomad_gpu.cluster.remote.messages import TICKET_LIFE, Line, Reply, Stage
from nomad_gpu.cluster.remote.previews import Move, Preview
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.workflows.cluster.fleet import find_nodes
from nomad_gpu.workflows.remote.exchange import Exchange

_PLANS_AT_ONCE = 10  # a node that has work to move reads the whole cluster
_MOST_TRIES = 4  # at a ticket that is still good when it reaches the node


class NodeResult(Enum):
    """What came of one node's part. The values are JSON output."""

    NOT_STARTED = "not started"
    UNAVAILABLE = "unavailable"
    NO_MATCH = "no match"
    ALREADY_DONE = "already done"
    DONE = "done"
    FAILED = "failed"


@dataclass(eq=False)
class Part:
    """One node's part in a rollout."""

    node: Node
    result: NodeResult = NodeResult.NOT_STARTED
    preview: Preview | None = None  # as the operator was shown it
    changed: bool = False
    error: str = ""
    ticket: str | None = None
    planned_at: float = 0.0
    lines_read: int = 0  # of the present request
    tries: int = 0

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def is_to_do(self) -> bool:
        return self.result is NodeResult.NOT_STARTED

    @property
    def moves(self) -> list[Move]:
        return self.preview.moves if self.preview else []


def parts_for(http: NomadHttp, targets: Targets) -> list[Part]:
    """A part for each node that the leader says is meant. Some may be unavailable."""
    nodes = find_nodes(http, targets, stale=False)
    if deaf := [node for node in nodes if node.has_opted_in and not node.listens]:
        # A list leaves out what the token may not see. This raises if that is the cause.
        Variables(http).read(paths.doorbell(deaf[0].id))
    return [
        Part(node, NodeResult.UNAVAILABLE, error=str(why))
        if (why := why_unavailable(node))
        else Part(node)
        for node in nodes
    ]


@dataclass(frozen=True)
class RolloutHooks:
    """How the operator takes part in a rollout."""

    on_line: Callable[[Part, Line], None]
    on_end: Callable[[Part], None]
    confirm: Callable[[Part, Sequence[Move]], None]  # of more stops; raises RefusedError to refuse


class Rollout:
    """One command on some nodes. Its parts say how far it got, also after an error."""

    def __init__(self, exchange: Exchange, parts: Sequence[Part], hooks: RolloutHooks) -> None:
        self._exchange, self._hooks = exchange, hooks
        self._parts = {part.node.id: part for part in parts}
        self._agreed: set[tuple[str, str, bool]] = set()  # jobs, each with whether it has a place
        self._told_to_run: set[str] = set()  # and not known to have refused the ticket
        self._overdue: set[str] = set()
        self._stops_anything = False
        self._is_ending = False  # so no other node is to start
        self._cluster_changed_at = 0.0

    def plan(self) -> None:
        """Has each node say what it would do. This changes nothing."""
        waiting = [part for part in self._parts.values() if part.is_to_do]
        while waiting or self._exchange.awaited:
            while waiting and len(self._exchange.awaited) < _PLANS_AT_ONCE:
                self._send(waiting.pop(0))
            for part, reply in self._last_words(quietly=False):
                self._take_plan(part, reply)

    def run(self, max_parallel: int, stops_anything: bool) -> None:
        """Runs the parts that are to do, until one fails. Their plans count as agreed to.

        `stops_anything` agrees beforehand to whatever has arrived on a node by its turn.
        """
        waiting = [part for part in self._parts.values() if part.is_to_do]
        self._stops_anything = stops_anything
        self._agreed = {_key(move) for part in waiting for move in part.moves}
        while (waiting and not self._is_ending) or self._exchange.awaited:
            while waiting and not self._is_ending and len(self._exchange.awaited) < max_parallel:
                self._start(waiting.pop(0))
            self._follow()

    def call_off(self) -> None:
        """Tells the nodes that are at work to stop nothing more."""
        self._is_ending = True
        self._exchange.await_only([id_ for id_, part in self._parts.items() if part.is_to_do])
        for node_id in self._exchange.awaited:
            self._exchange.call_off(node_id)

    def await_answers(self) -> None:
        while self._exchange.awaited:
            self._follow()

    def leave(self) -> None:
        """Notes which nodes were told to run, and have not been heard to finish."""
        for node_id, part in self._parts.items():
            if part.is_to_do and node_id in self._told_to_run:
                part.result, part.changed = NodeResult.FAILED, True
                part.error = "it may still be at work; see `nomad-gpu history`"

    def _send(self, part: Part, ticket: str | None = None) -> None:
        part.lines_read = 0
        if ticket:
            self._told_to_run.add(part.node.id)
        self._exchange.send(part.node.id, ticket, self._stops_anything)

    def _last_words(self, quietly: bool) -> list[tuple[Part, Reply]]:
        """Passes progress on, except a plan's if `quietly`, and gives the final replies."""
        final = []
        for node_id, reply in self._exchange.news().items():
            part = self._parts[node_id]
            is_shown = self._exchange.is_to_run(node_id) or not quietly
            for line in reply.lines:
                if is_shown and line.number >= part.lines_read:
                    part.lines_read = line.number + 1
                    self._hooks.on_line(part, line)
            if reply.stage is not Stage.RUNNING:
                final.append((part, reply))
        earlier, self._overdue = self._overdue, self._exchange.overdue()
        for node_id in self._overdue - earlier:
            self._hooks.on_line(self._parts[node_id], Line(0, "Waiting for the node to answer"))
        return final

    def _take_plan(self, part: Part, reply: Reply) -> None:
        part.preview, part.ticket, part.planned_at = reply.preview, reply.ticket, time.monotonic()
        if reply.stage is Stage.NO_MATCH:
            part.result, part.error = NodeResult.NO_MATCH, reply.error
        elif reply.preview is None:
            part.result, part.error = NodeResult.FAILED, reply.error or "it sent no plan"
        elif reply.preview.is_done:
            part.result = NodeResult.ALREADY_DONE

    def _start(self, part: Part) -> None:
        oldest = max(time.monotonic() - TICKET_LIFE / 2, self._cluster_changed_at)
        self._send(part, part.ticket if part.planned_at > oldest else None)

    def _follow(self) -> None:
        # Failures first, so that no node starts on the strength of the same news.
        for part, reply in sorted(self._last_words(quietly=True), key=_is_plan):
            try:
                self._advance(part, reply)
            except RefusedError as error:
                self._end(part, NodeResult.FAILED, str(error))

    def _advance(self, part: Part, reply: Reply) -> None:
        if reply.outcome and self._exchange.is_to_run(part.node.id):
            part.changed |= reply.outcome.changed
            self._cluster_changed_at = time.monotonic()
        if reply.stage is Stage.EXPIRED:
            self._told_to_run.discard(part.node.id)
        if reply.stage is Stage.DONE:
            self._end(part, NodeResult.DONE)
        elif reply.stage not in (Stage.PLANNED, Stage.EXPIRED):
            raise RefusedError(reply.error)
        elif self._is_ending:
            return
        elif reply.preview:
            self._go_on(part, reply.preview, reply.ticket)
        else:
            part.tries += 1
            if part.tries >= _MOST_TRIES:
                raise RefusedError("the command kept reaching it too late, and so never ran")
            self._send(part)

    def _go_on(self, part: Part, now: Preview, ticket: str | None) -> None:
        """Runs a plan that was made again at the node's turn, if it is still the agreed one."""
        if part.preview and {gpu.uuid for gpu in now.gpus} != {g.uuid for g in part.preview.gpus}:
            cause = "the command now means other GPUs than in the plan, so it was not run"
            raise RefusedError(cause, fix="run it again")
        if now.is_done:
            self._end(part, NodeResult.ALREADY_DONE)
            return
        if now.obstacle:
            raise RefusedError(now.obstacle)
        if new := [move for move in now.moves if not self._is_agreed(move)]:
            self._hooks.confirm(part, new)
            self._agreed |= {_key(move) for move in new}
            if not self._stops_anything:  # while the question stood, another node may have failed
                ticket = None
        self._send(part, ticket)

    def _is_agreed(self, move: Move) -> bool:
        """Whether the operator agreed to stop that job, knowing no better of where it would go."""
        return not self._agreed.isdisjoint({_key(move), (move.namespace, move.job, False)})

    def _end(self, part: Part, result: NodeResult, error: str = "") -> None:
        part.result, part.error = result, error
        self._is_ending |= result is NodeResult.FAILED
        self._hooks.on_end(part)


def may_compete(parts: Sequence[Part]) -> bool:
    """Whether a node counts on room that another, at work beside it, could take or withdraw."""
    claims: Counter[str] = Counter()
    for part in parts:
        if part.is_to_do:
            claims.update({part.name, *(move.node for move in part.moves if move.node)})
    return any(count > 1 for count in claims.values())


def _key(move: Move) -> tuple[str, str, bool]:
    return move.namespace, move.job, move.has_place


def _is_plan(answer: tuple[Part, Reply]) -> bool:
    return answer[1].stage in (Stage.PLANNED, Stage.EXPIRED)
