"""Advice on what `group_by` costs a job: other group names, a lower count, and broken sets."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.finding import Finding, some, use
from nomad_gpu.cluster.explain.names import pins
from nomad_gpu.cluster.job import Constraint, DeviceRequest
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE, EQUALS, GROUP_NAME, IDS
from nomad_gpu.cluster.scheduling.matching import free_ids, large_enough, matching
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.topology.sets import ISLAND

NVLINK = f"{ATTRIBUTE}nvlink}}"
_CHOOSERS = (f"{ATTRIBUTE}island}}", IDS)


def has_old_name(rule: Constraint, groups: Sequence[DeviceGroup]) -> bool:
    """Whether a constraint asks for a group by a name that `group_by` has since made longer."""
    if rule.left != GROUP_NAME or rule.operator not in EQUALS:
        return False
    return {group.name == rule.right for group in groups if group.kind == rule.right} == {False}


def why_unlinked(groups: Sequence[DeviceGroup]) -> Finding:
    """The finding on a request for linked GPUs that no group meets."""
    problem = "It is true only where every pair of GPUs in a group is linked."
    mixed = (g.node for g in groups if len(g.ids) > 1 and not (g.set_name or g.profile))
    if nodes := some(mixed):
        fix = f'If `nomad-gpu topology` shows islands on {nodes}, set group_by = "nvlink" there.'
        return Finding(problem, fix, changes="No count can then be larger than an island.")
    return Finding(problem, "`nomad-gpu topology` shows a node's links.")


def scattered(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> list[str]:
    """A sentence on a node that has enough free for the request, but not in one set."""
    free: dict[tuple[str, str], set[str]] = defaultdict(set)
    for group in matching(groups, request):
        if group.set_name:
            free[group.node, group.group_by] |= {
                device_id.uuid for device_id in free_ids(group, request)
            }
    return [
        f"{node} has {len(uuids)} free, but {group_by} has them in different sets. Smaller jobs "
        "leave sets whole if they have an affinity for one island or NUMA node."
        for (node, group_by), uuids in free.items()
        if len(uuids) >= request.count
    ][:1]


def of_sets(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    """The warnings for a `device` block that some group can meet."""
    if landing := large_enough(groups, request):
        yield from _misses_by_name(request, groups)
        yield from _breaks_sets(request, landing)


def _misses_by_name(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    _, kind, name = request.parts
    if missed := [g for g in groups if g.set_name and (g.type, g.kind) == (kind, name)]:
        first = missed[0]
        rules = pins([first.model], first.profile, groups)
        better = replace(request, name=f"{VENDOR}/{kind}", constraints=request.constraints + rules)
        yield Finding(
            f"It cannot get the {name} on {some(group.node for group in missed)}, where "
            f'{first.group_by} gives groups names such as "{first.name}".',
            use(better, request),
        )


def _breaks_sets(request: DeviceRequest, landing: Sequence[DeviceGroup]) -> Iterator[Finding]:
    rules = [*request.constraints, *(each.rule for each in request.affinities)]
    if request.count > 1 or any(rule.left in _CHOOSERS for rule in rules):
        return
    islands = {
        (group.node, int(group.text(ISLAND)))
        for group in landing
        if group.set_name.startswith(ISLAND) and group.text(ISLAND) and len(group.ids) > 1
    }
    counts = Counter(node for node, _ in islands)
    if nodes := some(sorted(node for node, count in counts.items() if count > 1)):
        first = Constraint(_CHOOSERS[0], "=", str(min(number for _, number in islands)))
        yield Finding(
            f"Jobs for one GPU land in any NVLink set on {nodes}, so a few can leave no set whole.",
            f"Add the affinity {first} to its device block, so that they fill one set first.",
        )
