"""GPUs that follow the queue, on two clients of a real server: what is made, and what is shown."""

import copy
import json
import re
import urllib.request

import pytest
from support.cluster import device, granted, job, rule
from support.manual import PAGE_WIDTH, assert_shown
from support.on_demand import (
    H100,
    ON_DEMAND,
    SOON_GIVEN_BACK,
    assert_no_harm,
    at_least,
    batch,
    group_of,
    instance,
    layouts,
    on_node,
    planner,
    queue,
    wait_for_state,
)

from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.sim.nomad.agent import free_port, wait_until


def with_tasks(spec, *requests):
    """The job with one more task for each request."""
    tasks = spec["TaskGroups"][0]["Tasks"]
    for number, request in enumerate(requests):
        task = copy.deepcopy(tasks[0])
        task["Name"], task["Resources"]["Devices"] = f"more-{number}", [request]
        tasks.append(task)
    return spec


@pytest.mark.long
def test_instances_are_made_packed_and_given_back(cluster):
    nodes = [cluster.node("h100", "h100", **ON_DEMAND) for _ in range(2)]
    cluster.api.write("/v1/namespace/team", {"Name": "team"})
    planner(cluster)
    small = job("small", instance("1g.10gb"), 3, Namespace="team")
    explained = cluster.command(nodes[0], "explain", "-", stdin=json.dumps({"Job": small})).stdout
    assert "were to wait: making 3 of 1g.10gb on GPU 0 of gpu-node-1" in " ".join(explained.split())
    assert "can be placed, once its devices have been made on demand" in explained
    assert "mig apply" not in explained
    untyped = json.dumps({"Job": job("untyped", device(rule("mig", "=", "true")))})
    explained = cluster.command(nodes[0], "explain", "-", stdin=untyped, status=1).stdout
    assert 'change device "nvidia/gpu" to device "nvidia/gpu-mig"' in " ".join(explained.split())

    cluster.submit(small)
    cluster.submit(job("named", device(name=f"nvidia/gpu-mig/{H100} MIG 4g.40gb")))
    cluster.submit(with_tasks(job("pair", instance("3g.40gb")), at_least(12)))
    assert "making" in wait_for_state(cluster, nodes[1], "small", "making")["status"]
    cluster.running("small", 3)
    cluster.running("named")
    (pair,) = cluster.running("pair")
    assert group_of(pair) == [f"{H100} MIG 1g.20gb", f"{H100} MIG 3g.40gb"]
    assert layouts(nodes[0]) == [["1g.10gb"] * 3 + ["4g.40gb"], ["1g.20gb", "3g.40gb"]]
    assert layouts(nodes[1]) == [None, None]
    history = " ".join(cluster.command(nodes[0], "history").stdout.split())
    assert re.search(r"on-demand GPU 0 made .*3 of 1g.10gb .*, for (named, )?team/small", history)
    assert cluster.command(nodes[0], "doctor").returncode == 0

    # A plain job never takes a slice, and has a card made whole as soon as that is idle.
    cluster.submit(job("whole", device(), 3))
    cluster.running("whole", 2)
    wait_for_state(cluster, nodes[0], "whole", "no_room")
    cluster.stop("pair")
    assert {group_of(each)[0] for each in cluster.running("whole", 3)} == {H100}
    cluster.stop("small", "team")
    cluster.stop("named")
    cluster.wait_for_healthy(nodes[0], [nodes[0].gpus.uuid(0), nodes[0].gpus.uuid(1)])
    assert queue(cluster, nodes[0])["waiting"] == []
    assert_no_harm(cluster)


@pytest.mark.long
def test_nothing_is_made_for_a_job_that_could_not_run_and_one_that_refuses_is_dropped(cluster):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    soon = [PlannerTimers(idle_for=3, takes_within=3)]
    nodes = [
        cluster.node("h100", timers=soon, metrics_address=each, **ON_DEMAND) for each in addresses
    ]
    cluster.api.write("/v1/node/pool/other", {"Name": "other"})
    wants = instance("1g.10gb")
    rack = [{"LTarget": "${meta.rack}", "Operand": "=", "RTarget": "7"}]
    hopeless = {
        "too little CPU": (job("cpu", wants), {"CPU": 10**7}),
        "too little CPU left": (job("cores", wants), {"CPU": 0, "Cores": 999}),
        "too little memory": (job("memory", wants), {"MemoryMB": 10**8}),
        "${meta.rack}": (job("rack", wants, Constraints=rack), {}),
        'node pool "default"': (job("pool", wants, NodePool="other"), {}),
        'datacenter "dc1"': (job("far", wants, Datacenters=["far"]), {}),
        "can be made to suit it": (job("odd", instance("1g.5gb")), {}),
    }
    for spec, resources in hopeless.values():
        spec["TaskGroups"][0]["Tasks"][0]["Resources"] |= resources
        cluster.submit(spec)

    def statuses():
        waiting = queue(cluster, nodes[0])["waiting"]
        found = {each["job"]: each["status"] for each in waiting if each["state"] != "unplanned"}
        return found if len(found) == len(hopeless) else None

    found = wait_until("the planner's word on each", statuses)
    for reason, (spec, _) in hopeless.items():
        assert reason in found[spec["ID"]]
    assert re.search(
        r"odd +main +50 +1 +\d+s +1 gpu-mig \(1g.5gb\)", cluster.command(nodes[0], "queue").stdout
    )
    address = addresses[nodes.index(planner(cluster))]
    with urllib.request.urlopen(f"http://{address}/metrics") as response:
        metrics = response.read().decode()
    assert "nomad_gpu_planner 1.0" in metrics
    assert re.search(r'waiting_allocations{job_id="odd",.*state="unsuited".*} 1.0', metrics)
    assert re.search(r'waiting_seconds{job_id="odd",.*} \d+', metrics)
    assert [cluster.history(node, "on-demand") for node in nodes] == [[], []]

    # The planner does not judge this constraint, which no node can meet.
    spread = [{"LTarget": "${meta.absent}", "Operand": "distinct_property"}]
    cluster.submit(job("refuses", wants, Constraints=spread))
    wait_until("its instance", lambda: layouts(nodes[0]) == [["1g.10gb"]])
    assert "did not take" in wait_for_state(cluster, nodes[0], "refuses", "backed_off")["status"]
    assert "did not take" in cluster.command(nodes[0], "explain", "refuses", status=1).stdout
    wait_until("the card to be whole", lambda: layouts(nodes[0]) == [None])
    assert layouts(nodes[1]) == [None]


@pytest.mark.long
def test_shares_pack_onto_few_cards_and_half_a_slice_can_be_had(cluster):
    units = [{"memory_unit": "1GiB", "on_demand": True}]
    halves = [{"match": ["3g.40gb"], "replicas": 2, "on_demand": True}]
    plain = cluster.node("l40s", "l40s", "l40s", share=units, **SOON_GIVEN_BACK)
    sliced = cluster.node("h100", share=halves, **ON_DEMAND, **SOON_GIVEN_BACK)
    cards = [plain.gpus.uuid(index) for index in range(3)]
    assert cluster.healthy(plain) == set(cards)

    cluster.submit(job("servers", device(name="nvidia/gpu-memory", count=10), 6))
    half = device(rule("mig_profile", "=", "3g.40gb"), name="nvidia/gpu-shared")
    cluster.submit(job("halves", half, 2))
    servers = cluster.running("servers", 6)
    assert {granted(each)[0].partition("::")[0] for each in servers} == set(cards[:2])
    assert cluster.environment(servers[0])["NOMAD_GPU_MEMORY_MIB"] == "10240"
    (whole,) = cluster.run(job("whole", device(), Constraints=on_node(plain)))
    assert granted(whole) == [cards[2]]
    assert "TF_FORCE_GPU_ALLOW_GROWTH" not in cluster.environment(whole)
    (uuid,) = {granted(each)[0].partition("::")[0] for each in cluster.running("halves", 2)}
    assert (layouts(sliced), sliced.gpus.mig_uuids(0)) == ([["3g.40gb"]], [uuid])

    cluster.stop("servers")
    cluster.stop("halves")
    cluster.wait_for_healthy(plain, cards)
    cluster.wait_for_healthy(sliced, [sliced.gpus.uuid(0)])
    assert cluster.untouched(whole)
    assert_no_harm(cluster)


@pytest.mark.long
def test_room_is_kept_for_a_big_job_while_small_ones_go_on(cluster):
    nodes = [cluster.node("h100", make_room_after="5s", **ON_DEMAND) for _ in range(2)]
    cluster.submit(job("service", instance("3g.40gb"), Constraints=on_node(nodes[0])))
    (ending,) = cluster.run(batch("ending", instance("1g.10gb"), Constraints=on_node(nodes[1])))
    (service,) = cluster.running("service")

    cluster.submit(batch("older", device(), Priority=40))
    cluster.submit(batch("urgent", device(), Priority=80))
    kept = wait_for_state(cluster, nodes[0], "urgent", "keeping_room")
    assert "GPU 0 of gpu-node-2" in kept["status"]
    wait_for_state(cluster, nodes[0], "older", "no_room")
    printed = cluster.command(nodes[0], "queue", env=PAGE_WIDTH).stdout
    assert_shown("docs/on-demand.md", "nomad-gpu queue", printed)
    (small,) = cluster.run(batch("small", instance("1g.10gb")))
    assert small["NodeID"] == nodes[0].node_id
    assert cluster.healthy(nodes[1]) == set(granted(ending))
    assert set(granted(service)) <= cluster.healthy(nodes[0])
    assert cluster.command(nodes[0], "health", "--cluster").returncode == 0
    assert cluster.untouched(ending)

    cluster.stop("ending")
    (urgent,) = cluster.running("urgent")
    assert granted(urgent) == [nodes[1].gpus.uuid(0)]
    assert "urgent" in cluster.history(nodes[1], "keep-room")[0].reason
    assert_no_harm(cluster)
