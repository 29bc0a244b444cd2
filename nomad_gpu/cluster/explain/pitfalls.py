"""Warnings for a task that is placed, but does not get the GPUs that its author expects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.bypasses import bypasses
from nomad_gpu.cluster.explain.finding import Finding, some, use
from nomad_gpu.cluster.explain.names import one_of
from nomad_gpu.cluster.explain.sets import of_sets
from nomad_gpu.cluster.explain.task_drivers import of_the_driver
from nomad_gpu.cluster.job import Constraint, DeviceRequest, Task
from nomad_gpu.cluster.scheduling.constraints import DIFFERS, EQUALS, GROUP_NAME, IDS, MIG, MODEL
from nomad_gpu.cluster.scheduling.matching import large_enough, matching
from nomad_gpu.cluster.scheduling.mps_limits import NO_MPS, barred_from_mps
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sharing.modes import MEMORY
from nomad_gpu.core.sharing.naming import SMALLEST_SHARE_MIB

_NO_MIG = Constraint(MIG, "=", "false")


def pitfalls(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    fitting = [group for request in task.requests for group in matching(groups, request)]
    yield from bypasses(task, fitting)
    yield from of_the_driver(task, fitting)
    for request in task.requests:
        landing = large_enough(groups, request)
        yield from of_sets(request, groups)
        if request.sized:
            yield from _of_sized_under_mps(task, landing)
            yield from _of_a_group_name(request, landing, groups)
        else:
            yield from _of_slices(request, landing)
            yield from _of_mps(task, request, landing)


def of_a_pin(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    """The warning for a block that names devices by id, in a group that may run on other nodes."""
    if any(rule.left == IDS and rule.operator not in DIFFERS for rule in request.constraints):
        nodes = {group.node for group in large_enough(groups, request)}
        if nodes and any(group.node not in nodes for group in groups):
            yield Finding(
                "Nomad looks for the ids on only one of any nodes that are alike, so it can miss "
                "the device.",
                f"Also give the group the constraint {one_of('${node.unique.name}', nodes)}",
            )


def _of_slices(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    """The warning for a request for several devices that does not say it wants MIG instances."""
    slices = [group for group in groups if group.profile and group.type != MEMORY]
    written = " ".join([request.name, *map(str, request.constraints)])
    if request.count > 1 and slices and "mig" not in written.lower():
        yield Finding(
            f"Its {request.count} devices can be MIG instances, even of one card: "
            f"{some(group.kind for group in slices)}.",
            f"For whole GPUs, add the constraint {_NO_MIG}",
            changes="" if len(slices) < len(groups) else "No node has that many whole ones now.",
        )


def _of_a_group_name(
    request: DeviceRequest, landing: Sequence[DeviceGroup], groups: Sequence[DeviceGroup]
) -> Iterator[Finding]:
    """The warning for a sized block that names a model in a way that only whole cards meet."""
    by_name = [r for r in request.constraints if r.left == GROUP_NAME and r.operator in EQUALS]
    if not (landing and (by_name or request.parts[2])) or landing[0].name != landing[0].model:
        return
    rules = [rule for rule in request.constraints if rule not in by_name]
    rules.append(one_of(MODEL, [landing[0].model]))
    better = replace(request, name=f"{VENDOR}/{request.parts[1]}", constraints=tuple(rules))
    if any(group.is_shared or group.profile for group in matching(groups, better)):
        problem = f"It takes a whole {landing[0].model}, since its parts have other group names."
        yield Finding(problem, use(better, request), changes="It then gets less than a card.")


def _of_sized_under_mps(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    nodes = some(group.node for group in groups if group.text("mps") == "True")
    if nodes and (what := barred_from_mps(task)):
        yield Finding(
            f"Under MPS a task cannot have {what}, so on {nodes} no share is made for it. "
            "It fails to start if Nomad gives it a share that another job has left.",
            f"Add the constraint {NO_MPS}",
        )


def _of_mps(task: Task, request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    under_mps = [group for group in groups if group.text("mps") == "True"]
    if not under_mps:
        return
    nodes = some(group.node for group in under_mps)
    if under_mps[0].type == MEMORY:
        unit = min(int(group.text("memory") or SMALLEST_SHARE_MIB) for group in under_mps)
        if unit * request.count < SMALLEST_SHARE_MIB:
            yield Finding(
                f"It fails to start on {nodes}: {unit * request.count} MiB is too little for MPS.",
                f"Ask for at least {SMALLEST_SHARE_MIB} MiB.",
                changes="It then holds more memory.",
            )
    elif request.count > 1:
        yield Finding(
            f"It fails to start on {nodes}: under MPS a task can use only one device.",
            f"Add the constraint {NO_MPS}",
            changes="" if len(under_mps) < len(groups) else "No node has such shares now.",
        )
    if len(task.requests) > 1:
        yield Finding(
            f"It can fail to start on {nodes}: under MPS, all its blocks must be of one device.",
            f"Use one device block, or add the constraint {NO_MPS}",
        )
    if task.mounts_volumes:
        yield Finding(
            f"It fails to start on {nodes}: under MPS a task cannot have a volume_mount.",
            f"Use the Docker driver's own mount block, or add the constraint {NO_MPS}",
        )
