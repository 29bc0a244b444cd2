"""Asks Nomad where the allocations on some of this node's devices would go."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from nomad_gpu.cluster.deadline import TO_STOP_IT, Deadline
from nomad_gpu.cluster.node import Node, unreadable_nodes
from nomad_gpu.cluster.scheduling import future
from nomad_gpu.cluster.scheduling.booking import Mover
from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast, prospects
from nomad_gpu.cluster.scheduling.limits import UnjudgedError, require_within_limits
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.errors import NomadError, Problem, RefusedError
from nomad_gpu.nomad.cluster import read_attributes, read_gpu_nodes, read_some_nodes
from nomad_gpu.nomad.movers import read_movers
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.node_filters import with_verdicts
from nomad_gpu.nomad.queue import read_queue
from nomad_gpu.workflows.local_node import NomadAccessResult

Forecasts = Mapping[str, Forecast]  # by allocation id


class Forecaster:
    """The source of the outlook for one drain or re-partition.

    `leaving` has the UUIDs of the devices that go. For a re-partition, `reshaped` turns this node
    as it is into this node as it will be, and `doubt` says why that may not come about. With
    `whole_node`, nothing can be placed here until then.
    """

    def __init__(
        self,
        node: NomadNode,
        leaving: Collection[str],
        reshaped: Callable[[Node], Node] | None = None,
        *,
        doubt: str = "",
        whole_node: bool = False,
    ) -> None:
        self._node, self._leaving, self._reshaped = node, leaving, reshaped
        self._doubt, self._whole_node = doubt, whole_node

    @property
    def has_new_layout(self) -> bool:
        return self._reshaped is not None

    def look(self, allocations: Sequence[Allocation], stale: bool = True) -> Forecasts:
        """The outlook over the whole cluster, which is the largest read that the plugin makes."""
        if not allocations:
            return {}
        http = self._node.http
        movers, unjudged = self._movers(allocations, stale)
        rules = [rule for mover in movers for rule in mover.group.constraints]
        nodes = with_verdicts(http, read_gpu_nodes(http, stale=stale), rules, stale)
        return self._judge(allocations, movers, nodes, stale) | unjudged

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
        places = (earlier[each.id].host for each in allocations if each.id in earlier)
        node_ids = {self._node.id, *(node.id for node in places if node)}
        nodes = read_some_nodes(self._node.http, sorted(node_ids))
        movers, unjudged = self._movers(allocations, stale=False)
        return self._judge(allocations, movers, nodes, stale=False) | unjudged

    def _movers(
        self, allocations: Sequence[Allocation], stale: bool
    ) -> tuple[list[Mover], dict[str, Forecast]]:
        """Those that can be judged, and the prospects of those whose own job cannot."""
        by_group = defaultdict(list)
        for allocation in allocations:
            by_group[allocation.group_key].append(allocation)
        movers: list[Mover] = []
        unjudged: dict[str, Forecast] = {}
        for members in by_group.values():
            try:
                own = read_movers(self._node.http, members, stale)
                require_within_limits([mover.group for mover in own[:1]])
                movers += own
            except UnjudgedError as error:
                unjudged |= _unknown(members, f"its job was not judged, as {error}")
        return movers, unjudged

    def _judge(
        self,
        allocations: Sequence[Allocation],
        movers: Sequence[Mover],
        nodes: Sequence[Node],
        stale: bool,
    ) -> dict[str, Forecast]:
        present, reshaped, here = [], None, self._node.id
        for node in nodes:
            if node.id != here:
                present.append(node)
                continue
            own = future.without(node, self._leaving)
            present.append(replace(own, closed="is draining") if self._whole_node else own)
            reshaped = self._reshaped(own) if self._reshaped else None
        found = prospects(movers, present, reshaped)
        if reshaped and any(each.destination is Destination.NEW_LAYOUT for each in found):
            if self._doubt:
                found = _doubted(found, self._doubt)
            elif isinstance(queue := read_queue(self._node.http, stale), str):
                found = _doubted(found, queue)
            elif queue:
                # The waiting jobs have constraints of their own.
                reshaped = replace(
                    reshaped, attributes=read_attributes(self._node.http, here, stale)
                )
                found = prospects(movers, present, reshaped, queue)
        if unread := unreadable_nodes(nodes):
            found = [p if p.has_place else replace(p, why=f"{p.why}; {unread[0]}") for p in found]
        by_id = {each.allocation.id: each for each in found}
        return _unknown(allocations, "Nomad no longer has its job") | by_id


def first_look(
    nomad: NomadAccessResult,
    forecaster: Forecaster,
    allocations: Sequence[Allocation],
    deadline: Deadline,
) -> Forecasts:
    """The outlook to show an operator, with when each allocation would be stopped.

    A caller with no patience is one that comes back later, so it gets an error that may pass.
    """
    try:
        forecasts = nomad.patience.ask(lambda: forecaster.look(allocations))
    except (NomadError, RefusedError) as error:
        if isinstance(error, NomadError) and error.is_transient and not nomad.patience.seconds:
            raise
        forecasts = _unknown(allocations, str(error))
    forecasts = {
        id_: replace(each, timing=deadline.timing(each)) for id_, each in forecasts.items()
    }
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
) -> Forecasts:
    """Where the users of those devices would go, as far as they can be seen."""
    if nomad.node is None:
        return {}
    stoppable = [each for each in users if each.stoppable]
    return first_look(nomad, Forecaster(nomad.node, devices), stoppable, deadline)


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
        replace(each, destination=Destination.UNKNOWN, host=None, why=why)
        if each.destination is Destination.NEW_LAYOUT
        else each
        for each in found
    ]


def _unknown(allocations: Sequence[Allocation], why: str) -> dict[str, Forecast]:
    return {each.id: Forecast(each, Destination.UNKNOWN, why=why) for each in allocations}
