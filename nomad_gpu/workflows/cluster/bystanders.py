"""Judges whether a drain of the whole node would strand a service whose device is fine."""

from collections.abc import Collection

from nomad_gpu.cluster.scheduling.forecast import Destination
from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.cluster.forecaster import Forecaster


def why_not_drain(node: NomadNode, victims: Collection[str]) -> str:
    """Empty if the drain is safe. `victims` has the ids of the allocations whose device is gone.

    A service with no room elsewhere comes back to this node when the drain ends. That will do only
    if nothing holds the drain open meanwhile, and if its deployment lets it wait. Nomad makes the
    stops of a node drain itself, so a place cannot be checked just before each.
    """
    running = [each for each in node.every_allocation() if each.stoppable]
    services = [each for each in running if each.kind == "service"]
    for each in {each.group_key: each for each in services}.values():
        if problem := node.deployment_problem(each):
            return f"{each} would get only one try at a place, as {problem.cause}"
    if all(each.id in victims for each in services):
        return ""
    forecasts = Forecaster(node, (), lambda same: same, whole_node=True, on_demand=False).look(
        services, stale=False
    )
    unplaced = [a for a in services if forecasts[a.id].destination is not Destination.ELSEWHERE]
    bystanders = [each for each in unplaced if each.id not in victims]
    for each in bystanders:
        if not forecasts[each.id].has_place:
            return f"{each} has no room elsewhere, and might not get its place here back"
    if not bystanders:
        return ""
    slow = [each for each in running if each.is_batch and each.id not in victims]
    slow += [each for each in unplaced if not _leaves_at_once(node, each, unplaced)]
    if slow:
        return f"{bystanders[0]} has no room elsewhere, and {slow[0]} would hold the drain open"
    return ""


def _leaves_at_once(node: NomadNode, member: Allocation, unplaced: Collection[Allocation]) -> bool:
    ids = {each.id for each in unplaced if each.group_key == member.group_key}
    return drain_pace.room(node.service_of(member), ids) >= len(ids)
