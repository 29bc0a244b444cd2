"""`queue` and `explain` name the services in a job's way, and `make-room` moves them."""

import json
import signal

import pytest
from support.cluster import job, quick
from support.manual import PAGE_WIDTH, assert_shown
from support.on_demand import ON_DEMAND, batch, on_node, sized, wait_for_state, withdrawn_here
from support.processes import nomad_gpu

from nomad_gpu.core.on_demand.messages import ROOM_REQUESTS
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store


def requests(cluster):
    return Variables(cluster.api).under(ROOM_REQUESTS)


def says(cluster, *arguments, status=0):
    result = nomad_gpu(*arguments, env=cluster.env, status=status)
    return " ".join((result.stdout + result.stderr).split())


@pytest.mark.long
def test_small_services_that_pin_three_cards_are_named_and_moved(three_servers, monkeypatch):
    cluster, pinned = three_servers, {"Meta": {"gpu_movable": "false"}}
    monkeypatch.setenv("NOMAD_ADDR", cluster.env["NOMAD_ADDR"])  # for the commands that are spawned
    first = cluster.node("h100", "h100", **ON_DEMAND)
    second = cluster.node("h100", **ON_DEMAND)

    # Batch work, which then ends, spreads four small services over all three cards.
    here = {"Constraints": on_node(first)}
    cluster.submit(job("search", sized("10GB@search"), Constraints=on_node(second), **pinned))
    cluster.submit(batch("filler", sized("40GB@filler"), **here))
    cluster.submit(job("chat", sized("20GB@chat"), group=quick(), **here))
    cluster.submit(job("embed", sized("20GB@embed"), group=quick(), **here))
    others = [cluster.running(name)[0] for name in ("search", "chat", "embed")]
    cluster.running("filler")
    # Its own pace would let both go at once, but the plan says that it stays up.
    replicas = cluster.run(job("web", sized("20GB@web"), 2, group=quick(max_parallel=2), **here))
    cluster.stop("filler")
    wait_until("the filler", lambda: cluster.allocations("filler")[0]["ClientStatus"] == "complete")
    wait_until(
        "web's health", lambda: all(a["DeploymentStatus"] for a in cluster.allocations("web"))
    )

    cluster.submit(batch("train", sized("gpu@train")))
    found = wait_until(
        "who is in the way",
        lambda: wait_for_state(cluster, first, "train", "no_room")["in_the_way"],
    )
    assert {each["allocation"] for each in found["holders"]} == {each["ID"] for each in replicas}
    assert {(h["node"], *h["gpus"], h["fate"]) for h in found["holders"]} == {
        (first.name, "1", "moves")
    }
    assert found["command"] == "nomad-gpu make-room train"
    explained = nomad_gpu("explain", "train", "--json", env=cluster.env, status=1).stdout
    assert json.loads(explained)["in_the_way"]["command"] == found["command"]
    for said in (says(cluster, "queue"), says(cluster, "explain", "train", status=1)):
        assert said.count("on GPU 1 of gpu-node-1: a service that can move to GPU 0") == 2
        assert "Next: run `nomad-gpu make-room train`" in said

    printed = nomad_gpu("make-room", "train", "--dry-run", env=cluster.env | PAGE_WIDTH).stdout
    assert_shown("docs/scheduling.md", "nomad-gpu make-room train --dry-run", printed)
    assert "no terminal to ask on. Add --yes" in says(cluster, "make-room", "train", status=1)
    assert "does not wait for a GPU" in says(cluster, "make-room", "web", status=1)
    assert "is no job in namespace default" in says(cluster, "make-room", "trian", status=1)
    assert not requests(cluster)
    interrupted = cluster.spawn(first, "make-room", "train", "--yes")
    wait_until("its request", lambda: any("train" in text for text in request_texts(cluster)))
    interrupted.send_signal(signal.SIGTERM)
    assert "Aborted" in interrupted.stdout.read()
    assert (interrupted.wait(), requests(cluster)) == (1, {})
    assert all(map(cluster.untouched, replicas + others))

    process, up = cluster.spawn(first, "make-room", "train", "--yes", "--json"), []

    def has_ended():
        web = cluster.allocations("web")
        up.append(sum((e["DesiredStatus"], e["ClientStatus"]) == ("run", "running") for e in web))
        return process.poll() is not None

    wait_until("make-room to end", has_ended, 300)
    said = process.stdout.read()
    outcome = json.loads(said[said.index("{\n") :])
    assert (process.returncode, outcome["changed"], outcome["running"]) == (0, True, True), said
    assert sorted(outcome["moved"]) == sorted(each["ID"] for each in replicas)
    assert min(up) in ((1,) if cluster.version() >= (1, 11) else (1, 2))  # 1.7.7 has shown no dip
    assert said.count("which runs") == 2
    cluster.running("train")
    cluster.running("web", 2, besides=replicas)
    assert (all(map(cluster.untouched, others)), cluster.failures()) == (True, [])
    assert not requests(cluster)
    for node in (first, second):
        assert not Store(node.folder / "state").read_intent().cordons
        wait_until("nothing to be withdrawn", lambda node=node: not withdrawn_here(node))


def request_texts(cluster):
    documents = (Variables(cluster.api).read(ROOM_REQUESTS + name) for name in requests(cluster))
    return [each.json.decode() for each in documents if each]
