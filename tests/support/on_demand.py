"""Jobs and questions for a real cluster whose GPUs follow the queue."""

import json

from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.sim.nomad.agent import wait_until
from support.cluster import device, job, rule

H100 = "NVIDIA H100 80GB HBM3"
ON_DEMAND = {"mig_on_demand": [{}]}
UNITS_ON_DEMAND = {"share": [{"match": ["NVIDIA L4"], "memory_unit": "1GiB", "on_demand": True}]}
NO_RETRY = {"ReschedulePolicy": {"Attempts": 0, "Unlimited": False}}
# A script that takes a while over its last words, and then claims success.
POLITE = "trap 'sleep 2; echo saved; exit 0' INT TERM; echo begun; while true; do sleep 0.2; done"
SOON_GIVEN_BACK = {"timers": [PlannerTimers(idle_for=3)]}


def instance(profile, count=1):
    return device(rule("mig_profile", "=", profile), name="nvidia/gpu-mig", count=count)


def at_least(gib):
    rules = rule("mig", "=", "true"), rule("memory", ">=", f"{gib} GiB")
    return device(*rules, name="nvidia/gpu-mig")


def sized(text, *rules, count=1, affinities=()):
    return device(*rules, name=f"nvidia/{text}", count=count, affinities=affinities)


def batch(name, wants, count=1, **more):
    return job(name, wants, count, Type="batch", **more)


def on_node(client):
    """For a job's `Constraints`."""
    return [{"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": client.name}]


def layouts(client):
    """Each card's profiles in order, or None where MIG is off."""
    return [
        sorted(each.profile for each in card.instances) if card.mig else None
        for card in client.gpus.read().cards
    ]


def group_of(allocation):
    tasks = allocation["AllocatedResources"]["Tasks"].values()
    return sorted(each["Name"] for task in tasks for each in task["Devices"] or ())


def queue(cluster, client, **options):
    return json.loads(cluster.command(client, "queue", "--json", **options).stdout)


def wait_for_state(cluster, client, name, state, **options):
    """The job's entry in `queue`, once it is in that state."""

    def entry():
        waiting = queue(cluster, client, **options)["waiting"]
        return next((e for e in waiting if (e["job"], e["state"]) == (name, state)), None)

    return wait_until(f"{name} to be {state}", entry)


def planner(cluster):
    """The client that the planner runs on."""

    def elected():
        name = queue(cluster, cluster.clients[0])["planner"]
        return next((c for c in cluster.clients if c.name == name), None)

    return wait_until("a planner", elected)


def withdrawn_here(client):
    """The devices that the plugin has withdrawn, whether or not the servers have heard."""
    memory = json.loads((client.folder / "state/memory.json").read_text())
    return set(memory["contents"]["on_demand"]["withdrawn"])


def assert_no_harm(cluster):
    """No reservation failed, and nothing was stopped."""
    assert cluster.failures() == []
    for client in cluster.clients:
        assert cluster.history(client, "stop") == []
        assert "refused a task" not in client.log.read_text()
        assert ": unexpected " not in client.log.read_text()
