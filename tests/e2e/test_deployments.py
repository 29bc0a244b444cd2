"""Services whose deployment is failed, paused or unpromoted get one try at a place, and no more."""

import json
from urllib.parse import quote

from support.cluster import HALVES, device, granted, job, only, quick, rule
from support.laptop import read_until

from nomad_gpu.config import NomadAccess
from nomad_gpu.nomad.deployments import Deployments
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.sim.nomad.agent import wait_until

FOUR = dict.fromkeys(range(4), "1g.5gb")


def deployed(name, wants, healthy_after=250, canaries=0):
    """A service with a deployment, which goes on running unless it is healthy soon."""
    times = {"MinHealthyTime": healthy_after * 10**9, "HealthyDeadline": 300 * 10**9}
    update = {"MaxParallel": 1, "HealthCheck": "task_states", "Canary": canaries, **times}
    return job(name, wants, group=quick() | {"Update": update})


def deployment(cluster, name):
    return cluster.api.get(f"/v1/job/{quote(name, safe='')}/deployment", dict)


def fail(cluster, name):
    cluster.cli("deployment", "fail", "-detach", deployment(cluster, name)["ID"])
    return f"deployment {deployment(cluster, name)['ID'][:8]} has failed"


def pause(cluster, name):
    cluster.cli("deployment", "pause", deployment(cluster, name)["ID"])
    return f"deployment {deployment(cluster, name)['ID'][:8]} is paused"


def flat(text):
    return " ".join(text.split())


def test_a_new_layout_is_no_place_for_them_and_explain_names_the_deployment(cluster):
    node = cluster.node("a100", mig={0: FOUR}, mig_from_meta=True)
    names = "failed", "paused", "canary"
    old = [cluster.run(deployed(name, device()))[0] for name in names[:2]]
    old += cluster.run(deployed("canary", device(), healthy_after=1, canaries=1))
    wait_until("success", lambda: deployment(cluster, "canary")["Status"] == "successful")
    cluster.run(deployed("canary", device(rule("mig", "=", "true")), 1, canaries=1), count=2)
    causes = {"failed": fail(cluster, "failed"), "paused": pause(cluster, "paused")}
    causes["canary"] = f"nomad deployment promote {deployment(cluster, 'canary')['ID'][:8]}"

    switch = ["--gpu", "0", "--layout", "3g.20gb:2"]
    (plan,) = json.loads(cluster.command(node, "mig", "plan", *switch, "--json").stdout)["gpus"]
    assert len(plan["moves"]) == 4
    for move in plan["moves"]:
        assert (move["destination"], causes[move["job"]] in move["why"]) == ("nowhere", True)
    refusal = cluster.command(node, "mig", "apply", *switch, "--yes", status=1).stderr
    assert "Nomad will not place it later" in refusal
    cluster.set_meta(node, "gpu.mig.layout=3g.20gb:2")
    wait_until("a refusal", lambda: "its deployment" in cluster.meta(node).get("gpu.mig.state", ""))
    assert all(map(cluster.untouched, old))
    assert causes["paused"] in flat(cluster.command(node, "explain", "paused").stderr)

    # An operator may insist, and is told what that means. Nomad then does as was foretold.
    said = cluster.command(node, "mig", "apply", *switch, "--yes", "--deadline", "1s").stdout
    assert f"only if there is room now, since its {causes['failed']}" in said
    assert any(causes["paused"] in each.reason for each in cluster.history(node, "stop"))
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(0))
    for name in names[:2]:
        assert causes[name] in flat(cluster.command(node, "explain", name, status=1).stdout)
        assert len(cluster.allocations(name)) == 1
    cluster.cli("deployment", "resume", "-detach", deployment(cluster, "paused")["ID"])
    cluster.running("paused", besides=old)


def test_a_drain_checks_at_the_stop_and_gives_the_only_place_to_the_one_that_cannot_wait(cluster):
    node = cluster.node("a100", "l4", "l4", mig={0: HALVES})
    cluster.command(node, "cordon", "1", "2")
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(0))
    (able,) = cluster.run(job("able", device(), group=quick()))
    (web,) = cluster.run(deployed("web", device()))

    # At the forecast its deployment is sound, so the deadline would let it be stopped at once.
    cluster.command(node, "uncordon", "1")
    with cluster.spawn(node, "drain", "0", "--yes", "--deadline", "1h") as drain:
        assert "deployment" not in read_until(drain, "Cordoned GPU 0")
        fail(cluster, "web")
        said = drain.communicate()[0]
    assert drain.returncode == 0, said
    (web,) = cluster.running("web", besides=[web])
    assert granted(web) == [node.gpus.uuid(1)]
    cluster.wait_until_blocked("able")

    # Now the forecast finds a place, which another job takes before the stop.
    cluster.stop("able")
    cluster.command(node, "uncordon", "2")
    cluster.wait_for_healthy(node, [node.gpus.uuid(1), node.gpus.uuid(2)])
    with cluster.spawn(node, "drain", "1", "--yes") as drain:
        assert "has room on" in read_until(drain, "Cordoned GPU 1")
        cluster.submit(job("rival", device(only(node.gpus.uuid(2)))))
        read_until(drain, "Waiting for a place for web.main[0]")
        assert cluster.untouched(web)
        cluster.stop("rival")
        said = drain.communicate()[0]
    assert drain.returncode == 0, said
    assert granted(cluster.running("web", besides=[web])[0]) == [node.gpus.uuid(2)]
    assert not cluster.untouched(able)


def test_during_canaries_the_forecast_is_for_the_version_that_nomad_places(cluster):
    node = cluster.node("l4", "l4", "a100", "a100")
    on_l4, on_a100 = (device(rule("model", "regexp", name)) for name in ("L4", "A100"))
    (old,) = cluster.run(deployed("web", on_l4, healthy_after=1, canaries=1))
    wait_until("success", lambda: deployment(cluster, "web")["Status"] == "successful")
    cluster.submit(deployed("web", on_a100, healthy_after=1, canaries=1))
    (canary,) = cluster.running("web", besides=[old])

    def destination(*gpus):
        printed = cluster.command(node, "drain", *gpus, "--dry-run", "--json").stdout
        return [each["destination"] for each in json.loads(printed)["moves"]]

    assert destination("0", "1") == destination("2", "3") == ["nowhere"]
    cluster.command(node, "drain", *granted(old), *granted(canary), "--yes")
    new = cluster.running("web", 2, besides=[old, canary])
    on_an_l4 = {each["JobVersion"]: granted(each)[0] in map(node.gpus.uuid, (0, 1)) for each in new}
    assert on_an_l4 == {0: True, 1: False}


def test_off_a_faulty_or_vanished_device_they_wait_for_room_and_come_back(cluster):
    config = {"health": {"on_fault": "evict"}, "on_mig_change": "drain_node"}
    node = cluster.node("l4", "a100", "l4", "l4", **config)
    cluster.command(node, "cordon", "2", "3")
    cluster.wait_for_healthy(node, [node.gpus.uuid(0), node.gpus.uuid(1)])
    old = {name: cluster.run(deployed(name, device()))[0] for name in ("a", "b")}
    for name in old:
        fail(cluster, name)

    node.gpus.xid(0, 119)
    node.gpus.partition(1, HALVES)
    cluster.wait_for_log(node, "Waiting for a place for")
    (entry,) = wait_until("the report", lambda: cluster.history(node, "stranded"))
    assert "has failed" in entry.reason
    assert "only one try" in cluster.history(node, "drain-node-skipped")[0].reason
    assert all(map(cluster.untouched, old.values()))

    cluster.command(node, "uncordon", "2", "3")
    for name in old:
        cluster.running(name, besides=old.values())
    assert not cluster.history(node, "drain-node")


def test_one_over_its_budget_gets_its_share_again_and_any_id_can_be_read(private_cluster):
    cluster = private_cluster  # a job with such an id cannot be purged by its path
    node = cluster.node("l4", "a100", share=[{"replicas": 2, "over_budget": "stop"}])
    cluster.command(node, "cordon", "1")
    wait_until("the cordon", lambda: len(cluster.healthy(node)) == 2)
    shared = device(name="nvidia/gpu-shared")
    (hog,) = cluster.run(deployed("hog", shared))
    cluster.run(deployed("llm/deployment", shared))
    fail(cluster, "hog")
    cluster.on_gpu(hog, memory_mib=20000)

    def problem(name):
        return Deployments(NomadHttp(NomadAccess(node.address)), "default", name).problem("main")

    assert problem("llm/deployment") is problem("purged") is None
    assert pause(cluster, "llm/deployment") in problem("llm/deployment").cause
    assert granted(cluster.running("hog", besides=[hog])[0]) == granted(hog)


def test_there_is_no_place_for_a_new_version_that_is_too_large_or_has_failed(cluster):
    node = cluster.node("l4", "l4", "l4", "l4")
    for name in ("large", "broken"):
        cluster.run(deployed(name, device(), healthy_after=1))
        wait_until("success", lambda n=name: deployment(cluster, n)["Status"] == "successful")
        spec = deployed(name, device(), healthy_after=1)
        spec["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 4_000_000
        cluster.submit(spec)
        cluster.wait_until_blocked(name)

    def forecast(name):
        (old,) = cluster.running(name)
        return flat(cluster.command(node, "drain", *granted(old), "--dry-run").stdout)

    assert "has nowhere to go" in forecast("large")
    assert "too little memory" in forecast("large")

    # With nowhere to place it, the small new version never replaces the old one before it fails.
    cluster.api.write(f"/v1/node/{node.node_id}/eligibility", {"Eligibility": "ineligible"})
    cluster.submit(deployed("broken", device(rule("mig", "=", "false"))))
    wait_until("its deployment", lambda: deployment(cluster, "broken")["JobVersion"] == 2)
    cause = fail(cluster, "broken")
    cluster.api.write(f"/v1/node/{node.node_id}/eligibility", {"Eligibility": "eligible"})
    assert f"would run version 2, whose {cause}" in forecast("broken")


def test_with_force_the_one_free_device_goes_to_the_service_that_cannot_wait(cluster):
    node = cluster.node("a100", "l4", mig={0: FOUR})
    cluster.command(node, "cordon", "1")
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(0))
    for name in "abc":
        cluster.submit(job(name, device(), group=quick()))
    old = cluster.run(deployed("web", device()))
    fail(cluster, "web")
    cluster.running("a"), cluster.running("b"), cluster.running("c")
    cluster.command(node, "uncordon", "1")
    wait_until("the free device", lambda: node.gpus.uuid(1) in cluster.healthy(node))
    cluster.command(node, "drain", "0", "--yes", "--force")
    assert granted(cluster.running("web", besides=old)[0]) == [node.gpus.uuid(1)]
