"""Asks Nomad where the allocations on some of this node's devices would go."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from nomad_gpu.cluster.deadline import TO_STOP_IT, Deadline
from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node, unreadable_nodes
from nomad_gpu.cluster.scheduling import future
from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast, forecast
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.core.allocations import Allocation, by_group
from nomad_gpu.core.on_demand.messages import MOVES
from nomad_gpu.errors import ForbiddenError, NomadError, Problem, RefusedError
from nomad_gpu.nomad.cluster import read_attributes, read_gpu_nodes, read_some_nodes
from nomad_gpu.nomad.deployments import read_replacements
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.node_filters import with_verdicts
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.workflows.cluster.board import read_board
from nomad_gpu.workflows.cluster.card_reports import reporting_nodes, with_reports
from nomad_gpu.workflows.local_node import NomadAccessResult

Forecasts = Mapping[str, Forecast]  # by allocation id

_MOST_RIVALS = 200  # waiting jobs; each takes a request or two


class Forecaster:
    """The source of the forecasts for one drain or re-partition.

    `leaving` has the UUIDs of the devices that go. For a re-partition, `reshaped` turns this node
    as it is into this node as it will be, and `doubt` says why that may not come about. With
    `whole_node`, nothing can be placed here until then. Only with `on_demand` does a device that
    could be made count as a place, which the caller must then have made with `order_place`.
    None can be made on this node for a caller that `holds_mig_lock`.
    """

    def __init__(
        self,
        node: NomadNode,
        leaving: Collection[str],
        reshaped: Callable[[Node], Node] | None = None,
        *,
        doubt: str = "",
        whole_node: bool = False,
        on_demand: bool = True,
        holds_mig_lock: bool = False,
    ) -> None:
        self._node, self._leaving, self._reshaped = node, leaving, reshaped
        self._doubt, self._whole_node, self._on_demand = doubt, whole_node, on_demand
        self._may_order, self._locked = True, {node.id} if holds_mig_lock else set()

    @property
    def has_new_layout(self) -> bool:
        return self._reshaped is not None

    def look(self, allocations: Sequence[Allocation], stale: bool = True) -> Forecasts:
        """The forecasts over the whole cluster, which is the largest read that the plugin makes."""
        if not allocations:
            return {}
        http = self._node.http
        asks, unjudged = self._asks(allocations, stale)
        reporting = reporting_nodes(http) - self._locked if self._on_demand else set()
        needs_no_gpu = any(not ask.group.requests for ask in asks)
        nodes = read_gpu_nodes(http, stale, lambda node: needs_no_gpu or node.id in reporting)
        nodes = with_verdicts(
            http, nodes, [r for ask in asks for r in ask.group.constraints], stale
        )
        return self._judge(allocations, asks, nodes, reporting, stale) | unjudged

    def look_if_allowed(self, allocations: Sequence[Allocation], stale: bool) -> Forecasts:
        """The same, but unknown after an error that will not pass, such as a missing right."""
        try:
            return self.look(allocations, stale)
        except (NomadError, RefusedError) as error:
            if isinstance(error, NomadError) and error.is_transient:
                raise
            return _unknown(allocations, str(error))

    def look_again(self, earlier: Forecasts, allocations: Sequence[Allocation]) -> Forecasts:
        """The leader's word on only the nodes where these had room."""
        before = [earlier[each.id] for each in allocations if each.id in earlier]
        node_ids = {self._node.id, *(each.node.id for each in before if each.node)}
        nodes = read_some_nodes(self._node.http, sorted(node_ids))
        reporting = {each.node.id for each in before if each.node and each.needs_making}
        asks, unjudged = self._asks(allocations, stale=False)
        return self._judge(allocations, asks, nodes, reporting, stale=False) | unjudged

    def order_place(self, allocation: Allocation) -> None:
        """Asks the planner to make the devices for its replacement, and to keep them for a while.

        If the token may not ask, such devices no longer count as places.
        """
        try:
            path = f"{MOVES}{self._node.id}/{allocation.id}"
            Variables(self._node.http).write(path, {"allocation": allocation.name})
        except ForbiddenError:
            self._may_order = False

    def _asks(
        self, allocations: Sequence[Allocation], stale: bool
    ) -> tuple[list[Ask], dict[str, Forecast]]:
        """The asks for their replacements, and the forecasts of those that cannot be judged."""
        asks: list[Ask] = []
        unjudged: dict[str, Forecast] = {}
        for members in by_group(allocations).values():
            try:
                asks += read_replacements(self._node.http, members, stale)
            except UnjudgedError as error:
                unjudged |= _unknown(members, f"its job was not judged, as {error}")
        return asks, unjudged

    def _judge(
        self,
        allocations: Sequence[Allocation],
        asks: Sequence[Ask],
        nodes: Sequence[Node],
        reporting: Collection[str],
        stale: bool,
    ) -> dict[str, Forecast]:
        found, notes = self._forecast(asks, nodes, stale), unreadable_nodes(nodes)
        if reporting and any(each.destination is not Destination.ELSEWHERE for each in found):
            if problem := self._why_nothing_is_made():
                notes.append(f"nothing can be made for it on demand, as {problem}")
            else:
                nodes, unread = with_reports(self._node.http, nodes, reporting, asks)
                found, notes = self._forecast(asks, nodes, stale), notes + unread
        if notes:
            found = [f if f.has_place else replace(f, why=f"{f.why}; {notes[0]}") for f in found]
        by_id = {each.allocation.id: each for each in found}
        return _unknown(allocations, "Nomad no longer has its job") | by_id

    def _why_nothing_is_made(self) -> Problem | None:
        """Why no planner would make a place for an allocation that still runs."""
        if not self._may_order:
            return Problem("the token may not ask for that", "use the node's own token")
        news = read_board(self._node.http)
        if news.board is None:
            return news.problem or Problem("no planner has been elected")
        if not news.board.revision:
            return Problem(f"the planner, on {news.board.node}, is behind", "upgrade that node")
        return None

    def _forecast(self, asks: Sequence[Ask], nodes: Sequence[Node], stale: bool) -> list[Forecast]:
        present, reshaped, here = [], None, self._node.id
        for node in nodes:
            if node.id != here:
                present.append(node)
                continue
            own = future.without(node, self._leaving)
            present.append(replace(own, closed="is draining") if self._whole_node else own)
            reshaped = self._reshaped(own) if self._reshaped else None
        found = forecast(asks, present, reshaped)
        if not (reshaped and any(each.destination is Destination.NEW_LAYOUT for each in found)):
            return found
        if self._doubt:
            return _doubted(found, self._doubt)
        reader = QueueReader(self._node.http, _MOST_RIVALS, stale=stale, folds_sweeps=True)
        queue = reader.read()
        if reader.unjudged:
            return _doubted(found, f"another could take its place: {reader.unjudged[0]}")
        if not reader.has_read_all:
            return _doubted(found, f"over {_MOST_RIVALS} jobs wait, and one could take its place")
        if not queue:
            return found
        # The waiting jobs have constraints of their own.
        attributes = read_attributes(self._node.http, here, stale)
        return forecast(asks, present, replace(reshaped, attributes=attributes), queue)


def first_look(
    nomad: NomadAccessResult,
    forecaster: Forecaster,
    allocations: Sequence[Allocation],
    deadline: Deadline,
) -> Forecasts:
    """The forecasts to show an operator, with when each allocation would be stopped.

    A caller that does not retry is one that comes back later, so it gets an error that may pass.
    """
    try:
        forecasts = nomad.retry.ask(lambda: forecaster.look(allocations))
    except (NomadError, RefusedError) as error:
        if isinstance(error, NomadError) and error.is_transient and not nomad.retry.seconds:
            raise
        forecasts = _unknown(allocations, str(error))
    forecasts = {id_: deadline.applied_to(each) for id_, each in forecasts.items()}
    if nomad.node and (problem := nomad.node.lost_batch_problem):
        at_risk = (each for each in forecasts.values() if deadline.forces(each.allocation))
        return forecasts | {each.allocation.id: _warned_of_loss(each, problem) for each in at_risk}
    return forecasts


def _warned_of_loss(forecast: Forecast, problem: Problem) -> Forecast:
    """Warns of every batch job, since a place that is free now may be taken by the deadline."""
    if forecast.allocation.kind != "batch":
        return forecast
    warning = f"{forecast.allocation} can be lost if the deadline stops it: {problem}"
    if forecast.warning:
        warning += f". Also, {forecast.warning}"
    return replace(forecast, warning=warning)


def of_a_drain(
    nomad: NomadAccessResult,
    devices: Collection[str],
    users: Sequence[Allocation],
    deadline: Deadline,
    is_reset: bool,
) -> Forecasts:
    """Where the users of those devices would go, as far as they can be seen."""
    if nomad.node is None:
        return {}
    stoppable = [each for each in users if each.stoppable]
    forecaster = Forecaster(nomad.node, devices, holds_mig_lock=is_reset)
    return first_look(nomad, forecaster, stoppable, deadline)


def require_leave_to_stop(forecasts: Forecasts, deadline: Deadline) -> None:
    """Refuses a reset or a re-partition that could not end, before it has moved anything."""
    if held_up := deadline.held_up_by(forecasts.values()):
        raise RefusedError(f"{held_up[0]}. Nothing was changed", fix=f"make room, {TO_STOP_IT}")


def require_places(forecaster: Forecaster, forecasts: Forecasts) -> Forecasts:
    """Raises if a service or a system job has no place, once the leader has said so too.

    Batch jobs need none, since an unattended run only waits for them.
    """
    if _stranded(forecasts):
        forecasts = forecaster.look([each.allocation for each in forecasts.values()], stale=False)
    if stranded := _stranded(forecasts):
        fix = "make room for it, or run `nomad-gpu mig apply` with --deadline"
        raise RefusedError(str(stranded[0]), fix=fix)
    return forecasts


def _stranded(forecasts: Forecasts) -> list[Forecast]:
    return [each for each in forecasts.values() if not (each.has_place or each.allocation.is_batch)]


def _doubted(found: Sequence[Forecast], doubt: str) -> list[Forecast]:
    why = f"it fits on the new layout, but {doubt}"
    return [
        replace(each, destination=Destination.UNKNOWN, node=None, why=why)
        if each.destination is Destination.NEW_LAYOUT
        else each
        for each in found
    ]


def _unknown(allocations: Sequence[Allocation], why: str) -> dict[str, Forecast]:
    return {each.id: Forecast(each, Destination.UNKNOWN, why=why) for each in allocations}
