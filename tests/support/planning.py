"""Reports and waiting jobs for the planner, made by the product's own code without a cluster."""

from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.job import Ask, Job, Phase, Task, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation, Amounts, Grant
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.on_demand.reporting import CardLimits, report_of
from nomad_gpu.core.records import AppliedLayout, Intent, Observed, OnDemand
from nomad_gpu.model import Epoch, Gpu, MigDevice, Partition, Profile, Scan
from nomad_gpu.sim.catalog import MODELS
from support.pools import ask, rule

ON_DEMAND = {"mig_on_demand": [{}]}
ROOMY = Amounts(10**6, 10**6, 10**6)
WHOLE_GPU = ask()


def instance(profile, count=1):
    return ask(rule("mig_profile", "=", profile), name="nvidia/gpu-mig", count=count)


def at_least(gib):
    return ask(rule("mig", "=", "true"), rule("memory", ">=", f"{gib} GiB"), name="nvidia/gpu-mig")


def sized(text, *rules, count=1):
    return ask(*rules, name=f"nvidia/{text}", count=count)


def profiles_of(kind):
    return [
        Profile(p.name, p.id, p.slices, p.most, p.starts, p.size, p.memory_mib)
        for p in MODELS[kind].profiles
    ]


def gpu(uuid, index=0, kind="h100", layout=None, **more):
    """A card of a simulated model. `layout` has profiles by start, or is None for MIG off."""
    model, profiles = MODELS[kind], {each.name: each for each in profiles_of(kind)}
    placed = [(start, profiles[name]) for start, name in sorted((layout or {}).items())]
    return Gpu(
        uuid,
        index,
        model.name,
        memory_mib=model.memory_mib,
        reserved_mib=model.reserved_mib,
        compute_capability=float("{}.{}".format(*model.capability)),
        mig_capable=bool(profiles),
        mig_enabled=layout is not None,
        # As with the driver, a UUID does not depend on the profile.
        mig_devices=tuple(
            MigDevice(f"MIG-{uuid}-{at}", slot, None, p.name, at, 0, p.slices, p.memory_mib)
            for slot, (at, p) in enumerate(placed)
        ),
        partitions=tuple(Partition(at, p.size, p.id, (p.slices,), p.name, at) for at, p in placed),
        **more,
    )


def limits_of(gpus):
    kinds = {model.name: kind for kind, model in MODELS.items()}
    return CardLimits({each.uuid: profiles_of(kinds[each.name]) for each in gpus})


def report(gpus, intent=None, stored=None, **config):
    """What a node with those cards would send, whose instances were all made on demand."""
    made = {each.uuid: AppliedLayout(each.partitions, Epoch()) for each in gpus}
    stored = replace(stored or Observed(), on_demand=OnDemand(frozenset(made), made=made))
    config, intent = parse_config(ON_DEMAND | config), intent or Intent()
    observed = advance(stored, intent, News(Scan(tuple(gpus))), config, 0.0).observed
    inventory = build_inventory(observed, config, intent)
    return report_of(observed, intent, inventory, config, limits_of(gpus), "life")


def host(name, allocations=(), groups=(), amounts=ROOMY, report=None):
    attributes = {"node.unique.id": name, "node.datacenter": "dc1", "node.pool": "default"}
    node = Node(name, tuple(groups), "", frozenset(["exec"]), attributes, amounts, report=report)
    return replace(node, allocations=tuple(allocations))


def holder(uuid, kind="batch", device_type="gpu-mig", **more):
    grants = (Grant(device_type, "", uuid),)
    return Allocation(uuid, "default", uuid, "main", uuid, kind, grants, **more)


def demand(name, *requests, queued=1, since=0.0, phase=Phase.BLOCKED, **more):
    """A task group that waits. `more` has fields of its job, or else of the group."""
    of_job = {key: more.pop(key) for key in ("priority", "version", "index", "kind") if key in more}
    tasks = tuple(Task(f"task-{n}", "exec", (each,)) for n, each in enumerate(requests))
    group = replace(TaskGroup("main", queued, tasks), **more)
    job = replace(Job(name, "default", "batch", ("*",), "default", (group,)), **of_job)
    return Ask(job, group, queued, phase=phase, since=since)


def offering(name, gpus, on_demand=True, amounts=ROOMY):
    """An idle node as the servers have it, with its report if its cards are on demand."""
    config = parse_config(ON_DEMAND)
    observed = advance(Observed(), Intent(), News(Scan(tuple(gpus))), config, 0.0).observed
    groups = [
        DeviceGroup(name, g.type, g.name, g.attributes, tuple(DeviceId(o.id) for o in g.offers))
        for g in build_inventory(observed, config, Intent()).groups
    ]
    return host(name, (), groups, amounts, report(gpus) if on_demand else None)
