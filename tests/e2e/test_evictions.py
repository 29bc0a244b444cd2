"""A node checks each order to evict, and its victims can read why. The test is the planner."""

import os
import re
import signal

import pytest
from support.cluster import device, granted, job, quick
from support.on_demand import NO_RETRY, ON_DEMAND, POLITE, batch, on_node, withdrawn_here
from support.processes import nomad_gpu
from support.running import User, finish, job_in, read_until
from support.secured import printed_block, token

from nomad_gpu.core.on_demand.messages import (
    FORMAT,
    LOCK,
    ORDERS,
    ROOM_REQUESTS,
    CardOrder,
    Eviction,
    Grounds,
    Kept,
    Orders,
    RoomRequest,
)
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.workflows.cluster.card_reports import read_report


def add_node(cluster, policy, *models, **config):
    node = cluster.node(*models, start=False)
    file = node.folder / "token"
    file.write_text(token(cluster, **{node.name: policy}))
    node.configure_plugin({"nomad": printed_block(cluster, node, file), **ON_DEMAND, **config})
    cluster.start_client(node)
    return node


def report(cluster, node):
    return wait_until("its report", lambda: read_report(cluster.api, node.node_id))


def order(cluster, node, allocations=(), grounds=Grounds.PRIORITY, waiting="urgent", cards=()):
    evictions = (Eviction(each["ID"], grounds, ("secret", waiting, "main")) for each in allocations)
    orders = Orders(FORMAT, report(cluster, node).edition, dict(cards), tuple(evictions))
    Variables(cluster.api).write(ORDERS + node.node_id, orders)


def waits(cluster, name, node, gpus):
    more = {"Namespace": "secret", "Priority": 100, "Constraints": on_node(node)}
    cluster.submit(batch(name, device(count=gpus), **more))


@pytest.mark.long
def test_a_node_stops_only_what_it_finds_cause_for_and_its_victims_run_again(secured):
    cluster, variables = secured, Variables(secured.api)
    assert variables.lock(LOCK, "the test", ttl=3600)
    policy = nomad_gpu("policy").stdout
    older = re.sub(r'path "nomad-gpu/make-room/\*" {.*?}', "", policy, flags=re.DOTALL)
    assert older != policy
    willing = add_node(cluster, older, *["h100"] * 3, make_room="preempt", min_run_time="1s")
    cluster.api.write("/v1/namespace/ml", {"Name": "ml"})
    own = token(cluster, ml=nomad_gpu("policy", "user", "ml").stdout)
    ann = User(cluster, NOMAD_TOKEN=own, NOMAD_NAMESPACE="ml")
    low = {"script": POLITE, "group": NO_RETRY, "Namespace": "ml", "Constraints": on_node(willing)}
    cluster.submit(batch("plain", device(), **low))
    cluster.submit(batch("sweep", device(), ParameterizedJob={}, **low))
    child = cluster.api.write("/v1/job/sweep/dispatch", {}, namespace="ml")["DispatchedJobID"]
    process = ann.start("--driver raw_exec /bin/sh -c", POLITE)
    names = "plain", child, job_in(read_until(process.stderr, "started on"))
    victims = [cluster.running(name)[0] for name in names]
    usual = add_node(cluster, policy, "h100", "h100")
    web = job("web", device(), group=quick(), Priority=1, Constraints=on_node(usual))
    (service,) = cluster.run(web)
    waits(cluster, "urgent", willing, 3)
    waits(cluster, "big", usual, 2)

    for count, grounds in enumerate([Grounds.PRIORITY, Grounds.SHARE, Grounds.MOVE], 1):
        order(cluster, usual, [service], grounds, "big")
        wait_until(
            "a refusal", lambda n=count: len(cluster.history(usual, "eviction-declined")) == n
        )
    wait_until("it to say so", lambda: report(cluster, usual).declined == (service["ID"],))
    assert (cluster.untouched(service), withdrawn_here(usual)) == (True, set())
    variables.write(ROOM_REQUESTS + "id", RoomRequest("secret", "big", (service["ID"],)))
    order(cluster, usual, [service], Grounds.REQUEST, "big")
    (moved,) = cluster.running("web", besides=[service])
    assert granted(moved) != granted(service)

    # A service that lands in the room which that has cleared is sent back, and runs later.
    (freed,) = granted(service)
    room = Kept("secret/big", 100, 0, (freed,), is_ready=True, is_cleared=True)
    order(cluster, usual, cards={freed: CardOrder(keep=(room,))})
    cluster.wait_for_healthy(usual, [freed, *granted(moved)])
    cluster.submit(job("late", device(), group=quick(), Constraints=on_node(usual)))
    wait_until("it to be turned away", lambda: cluster.history(usual, "turned-away"))
    order(cluster, usual)

    # A plugin that is killed half way leaves nothing withdrawn, and has to be ordered afresh.
    cluster.skip_unless_it_keeps_batch_jobs()
    order(cluster, willing, victims)
    wait_until("the withdrawal", lambda: withdrawn_here(willing))
    edition = report(cluster, willing).edition
    os.kill(cluster.plugin_pid(willing), signal.SIGKILL)
    wait_until("a new plugin", lambda: report(cluster, willing).edition != edition)
    assert (all(map(cluster.untouched, victims)), withdrawn_here(willing)) == (True, set())

    order(cluster, willing, victims)
    why = "preempted for another team's job, which has priority 100"
    assert why in read_until(process.stderr, "will run again from its beginning")
    for name, victim in zip(names, victims, strict=True):
        cluster.output(victim, "saved")
        said = nomad_gpu("explain", "--namespace", "ml", name, env=ann.env, status=None).stdout
        assert (why in " ".join(said.split()), "urgent" in said) == (True, False)
    cluster.stop("urgent", "secret")
    order(cluster, willing)
    for name, victim in zip(names, victims, strict=True):
        cluster.running(name, besides=[victim])
    read_until(process.stdout, "begun\nsaved\nbegun\n")
    process.terminate()
    finish(process, -signal.SIGTERM)
    cluster.running("late")
    assert set(cluster.failures()) == {"late.main[0]"}
