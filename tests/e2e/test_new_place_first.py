"""Drains and updates of services whose next device has to be made on demand."""

import json

import pytest
from support.cluster import device, job, quick
from support.on_demand import ON_DEMAND, assert_no_harm, group_of, instance, on_node, planner

from nomad_gpu.sim.nomad.agent import wait_until


def was_ever_blocked(cluster, name):
    evaluations = cluster.api.get(f"/v1/job/{name}/evaluations", list)
    return any(each.get("FailedTGAllocs") for each in evaluations)


@pytest.mark.long
def test_a_drain_has_each_device_made_before_it_stops_a_service(cluster):
    layout = {0: "2g.20gb", 2: "1g.10gb"}
    fixed = cluster.node("h100", "h100", mig={0: layout, 1: layout})
    web = cluster.run(job("web", instance("2g.20gb") | {"Name": "nvidia/"}, 2, group=quick()))
    (api,) = cluster.run(job("api", instance("1g.10gb") | {"Name": "nvidia/"}, group=quick()))
    idle = cluster.node("h100", **ON_DEMAND)
    planner(cluster)
    reports = {"prefix": "nomad-gpu/on-demand/reports"}
    wait_until("the idle node's report", lambda: cluster.api.get("/v1/vars", list, **reports))

    preview = json.loads(cluster.command(fixed, "drain", "all", "--dry-run", "--json").stdout)
    assert [(m["destination"], m["node"]) for m in preview["moves"]] == [
        ("elsewhere", idle.name)
    ] * 3
    assert cluster.api.get("/v1/vars", list, prefix="nomad-gpu/on-demand/moves") == []

    said = " ".join(cluster.command(fixed, "drain", "all", "--yes").stdout.split())
    assert "where a device would be made for it" in said
    moved = [*cluster.running("web", 2, besides=web), *cluster.running("api", besides=[api])]
    assert {each["NodeID"] for each in moved} == {idle.node_id}
    assert not was_ever_blocked(cluster, "web")
    assert not was_ever_blocked(cluster, "api")
    assert cluster.failures() == []


@pytest.mark.long
def test_neither_a_finished_prestart_task_nor_an_update_s_own_past_is_in_the_way(cluster):
    node = cluster.node("h100", "h100", settings={"client": {"memory_total_mb": 2000}}, **ON_DEMAND)
    port = {"Networks": [{"ReservedPorts": [{"Label": "http", "Value": 18092}]}]}
    apart = {"Constraints": [{"Operand": "distinct_hosts", "RTarget": "true"}]}

    def spec(name, wants, memory, group=None):
        made = job(name, wants, group=group, Constraints=on_node(node))
        made["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = memory
        return made

    model = spec("model", device(), 600)
    tasks = model["TaskGroups"][0]["Tasks"]
    download = {"Name": "download", "Lifecycle": {"Hook": "prestart"}}
    tasks.append(
        tasks[0] | download | {"Config": {"command": "/bin/true"}, "Resources": {"MemoryMB": 600}}
    )
    cluster.run(model)

    # Together these take all but 100 MB, so no new version fits beside its old one.
    services = {"port": (200, port), "apart": (200, apart), "large": (900, None)}
    for name, needs in services.items():
        cluster.submit(spec(name, instance("1g.10gb"), *needs))
    old = {name: cluster.running(name) for name in services}
    for name, needs in services.items():
        cluster.submit(spec(name, instance("1g.20gb"), *needs))
    for name in services:
        (new,) = cluster.running(name, besides=old[name])
        assert group_of(new)[0].endswith("1g.20gb")
    wait_until("the old ones to end", lambda: not any(cluster.untouched(*a) for a in old.values()))
    assert_no_harm(cluster)


@pytest.mark.long
def test_only_a_drain_counts_on_a_device_being_made_on_its_own_node(cluster):
    """A reset or a re-partition keeps all of the node's GPUs from changing until it ends."""
    node = cluster.node("h100", "h100", mig={0: {0: "1g.10gb"}}, **ON_DEMAND)
    (old,) = cluster.run(job("api", instance("1g.10gb"), group=quick()))
    planner(cluster)
    wait_until(
        "its report", lambda: cluster.api.get("/v1/vars", list, prefix="nomad-gpu/on-demand/rep")
    )

    for command in (("reset", "0"), ("mig", "apply", "--gpu", "0", "--layout", "7g.80gb")):
        refused = cluster.command(node, *command, "--yes", status=1)
        assert "Nothing was changed" in " ".join(refused.stderr.split())
    assert cluster.untouched(old)

    cluster.command(node, "drain", "0", "--yes")
    cluster.running("api", besides=[old])
    assert not was_ever_blocked(cluster, "api")


@pytest.mark.long
def test_a_device_is_made_for_a_service_with_one_try_whose_node_has_none_left(cluster):
    node = cluster.node("h100", mig={0: {0: "2g.20gb"}})
    update = {"HealthCheck": "task_states", "MinHealthyTime": 250 * 10**9, "MaxParallel": 1}
    wants = instance("2g.20gb") | {"Name": "nvidia/"}
    old = cluster.run(job("web", wants, group=quick() | {"Update": update}))
    deployment = cluster.api.get("/v1/job/web/deployment", dict)
    cluster.cli("deployment", "fail", "-detach", deployment["ID"])
    cluster.node("h100", **ON_DEMAND)
    planner(cluster)

    node.gpus.partition(0, {})
    cluster.running("web", besides=old)
