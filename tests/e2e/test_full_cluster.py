"""Drains and layouts where replacements have little or no room, and the outlook before them."""

import json

from support.cluster import HALVES, device, granted, job, only, quick, rule

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store

FOUR = dict.fromkeys(range(4), "1g.5gb")
WHOLE = device(rule("mig", "=", "false"))


def outlook(cluster, node, *gpus):
    printed = cluster.command(node, "drain", *gpus, "--dry-run", "--json").stdout
    return {each["name"]: each for each in json.loads(printed)["moves"]}


def read_until(process, text, times=1):
    lines = []
    while sum(text in line for line in lines) < times:
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def test_a_drain_keeps_three_of_four_up_until_there_is_room(cluster):
    node = cluster.node("a100", "a100", mig={0: FOUR, 1: FOUR})
    old = [each for name in "ab" for each in cluster.run(job(name, device(), 4, group=quick()))]
    assert cluster.command(node, "drain", "all", "--dry-run").stdout.count("has nowhere to go") == 8
    assert not cluster.history(node, "cordon")

    drain = cluster.spawn(node, "drain", "all", "--yes", "--deadline", "1h")
    said = read_until(drain, "Waiting for the other allocations of its group", times=2)
    assert said.count("has nowhere to go") == 8
    for name in "ab":
        cluster.wait_until_blocked(name)
    assert sum(map(cluster.untouched, old)) == 6

    cluster.node("a100", "a100", mig={0: FOUR, 1: FOUR})
    output = drain.communicate()[0]
    assert drain.returncode == 0, output
    for name in "ab":
        cluster.running(name, 4, besides=old)


def test_a_replacement_that_is_judged_unhealthy_does_not_hold_a_drain_up(cluster):
    node = cluster.node("a100", mig={0: HALVES})
    slow = quick()
    slow["Migrate"] |= {"HealthyDeadline": 3 * 10**9, "MinHealthyTime": 3 * 10**9 - 1}
    old = cluster.run(job("web", device(), 2, group=slow))
    cluster.node("a100", mig={0: HALVES})
    cluster.command(node, "drain", "0", "--yes", "--deadline", "1h")
    new = [each for each in cluster.running("web", 2, besides=old) if each["DeploymentStatus"]]
    assert False in [each["DeploymentStatus"]["Healthy"] for each in new]


def test_the_outlook_agrees_with_what_nomad_then_does(cluster, tmp_path):
    node = cluster.node("a100", mig={0: dict.fromkeys(range(7), "1g.5gb")}, start=False)
    volume = f'client {{ host_volume "models" {{ path = "{tmp_path}" }} }}'
    (node.config_dir / "volume.hcl").write_text(volume)
    cluster.start_client(node)
    port = {"Networks": [{"ReservedPorts": [{"Label": "http", "Value": 18080}]}]}
    specs = [
        job("free", device()),
        job(
            "pinned",
            device(),
            Constraints=[{"LTarget": "${node.unique.name}", "RTarget": node.name}],
        ),
        job("volume", device(), group={"Volumes": {"v": {"Type": "host", "Source": "models"}}}),
        job("port", device(), group=port),
        job("large", device()),
        job("profile", device(rule("mig_profile", "=", "1g.5gb"))),
    ]
    specs[1]["Constraints"][0]["Operand"] = "="
    specs[4]["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 2000
    old = [each for spec in specs for each in cluster.run(spec)]
    other = cluster.node(*["l4"] * 7, settings={"client": {"memory_total_mb": 1000}})
    cluster.submit(job("neighbour", WHOLE, 3, group=port))  # Nomad may give it on each address
    cluster.wait_until_blocked("neighbour")

    found = outlook(cluster, node, "0")
    places = {name.partition(".")[0]: each["node"] for name, each in found.items()}
    assert places == dict.fromkeys(places) | {"free": other.name}
    assert "too little memory" in found["large.main[0]"]["why"]
    cluster.command(node, "drain", "0", "--yes", "--deadline", "1h")
    cluster.running("free", besides=old)
    for name in places.keys() - {"free"}:
        cluster.wait_until_blocked(name)


def test_a_service_that_fits_the_new_layout_is_not_waited_for(cluster):
    node = cluster.node("h100", "h100")
    (pair,) = cluster.run(job("pair", device(count=2)))
    switch = ["--gpu", "all", "--layout", "1g.10gb:max"]
    plan = cluster.command(node, "mig", "plan", *switch)
    assert "which fits on the new layout" in plan.stdout
    assert "slices of one card" in plan.stderr
    cluster.command(node, "mig", "apply", *switch, "--yes")
    cluster.running("pair", besides=[pair])

    web = cluster.run(job("web", device(), 4, group=quick()))
    cluster.stop("pair")
    back = ["--gpu", "all", "--layout", "3g.40gb:2", "--deadline", "1h", "--yes"]
    assert "at the deadline" not in cluster.command(node, "mig", "apply", *back).stdout
    cluster.running("web", 4, besides=web)


def test_a_shutdown_delay_is_waited_out_and_force_skips_it(cluster):
    node = cluster.node("l4", "l4")
    slow = {"ShutdownDelay": 3600 * 10**9, "Services": [{"Name": "web", "Provider": "nomad"}]}
    jobs = [job(f"web{n}", device(only(node.gpus.uuid(n))), group=slow) for n in range(2)]
    old = [each for spec in jobs for each in cluster.run(spec)]

    with cluster.spawn(node, "drain", "0", "--yes", "--deadline", "1s") as patient:
        read_until(patient, "to end")
        assert cluster.refreshed(old[0])["ClientStatus"] == "running"
        cluster.command(node, "drain", "all", "--yes", "--force")
        assert patient.wait() == 0
    assert [cluster.refreshed(each)["ClientStatus"] for each in old] == ["complete"] * 2
    assert len(cluster.history(node, "stop")) == 2


def test_with_index_ids_adding_an_instance_needs_nomads_answer(cluster):
    node = cluster.node("a100", mig={0: {4: "3g.20gb"}}, device_id_strategy="index")
    cluster.run(job("web", device()))
    wait_until("its record", lambda: Store(node.folder / "state").read_observed().handovers)
    node.configure_plugin({"device_id_strategy": "index", "nomad": {"address": "unix:///no/agent"}})
    add = ["mig", "apply", "--gpu", "0", "--layout", "3g.20gb:2", "--yes"]
    assert "cannot tell which allocations" in cluster.command(node, *add, status=1).stderr
    assert len(node.gpus.mig_uuids(0)) == 1


def test_a_batch_job_that_is_stopped_with_no_room_comes_back_or_its_loss_is_foretold(cluster):
    node, is_lost = cluster.node("l4"), not cluster.keeps_batch_jobs()
    (stopped,) = cluster.run(job("train", device(), Type="batch"))
    assert "can be lost" not in cluster.command(node, "drain", "0", "--dry-run").stderr
    drain = cluster.command(node, "drain", "0", "--dry-run", "--deadline", "1h")
    assert ("can be lost if the deadline stops it" in drain.stderr) == is_lost
    assert ("Nomad 1.10.3 or newer" in cluster.command(node, "doctor").stdout) == is_lost
    drain = cluster.command(node, "drain", "0", "--yes", "--deadline", "0s")
    assert ("only if there is room now" in drain.stdout) == is_lost
    (entry,) = cluster.history(node, "stop")
    assert ("as finished" in entry.reason) == is_lost

    assert "Uncordoned GPU 0.\n" in cluster.command(node, "uncordon", "0").stdout
    if is_lost:
        wait_until("its end", lambda: cluster.api.get("/v1/job/train", dict)["Status"] == "dead")
        assert len(cluster.allocations("train")) == 1
    else:
        cluster.running("train", besides=[stopped])


def test_explain_says_that_a_job_has_ended(cluster):
    node = cluster.node("l4")
    cluster.submit(job("brief", device(), script="true", Type="batch"))
    wait_until("its end", lambda: cluster.api.get("/v1/job/brief", dict)["Status"] == "dead")
    assert "counts the job as ended" in cluster.command(node, "explain", "brief").stderr


def test_drain_node_loses_no_batch_job(cluster):
    node = cluster.node("a100", "l4", on_mig_change="drain_node", drain_deadline="5s")
    (bystander,) = cluster.run(job("bystander", device(only(node.gpus.uuid(1))), Type="batch"))
    (stranded,) = cluster.run(job("stranded", device(), Type="batch"))
    node.gpus.partition(0, HALVES)

    (entry,) = wait_until("the drain's end", lambda: cluster.history(node, "drain-node-failed"))
    if cluster.keeps_batch_jobs():
        (replacement,) = cluster.running("stranded", besides=[stranded])
        assert granted(replacement)[0] in node.gpus.mig_uuids(0)
    else:
        assert "as finished" in cluster.history(node, "stop")[0].reason
    assert cluster.untouched(bystander)
    assert "bystander" in entry.reason


def test_an_over_budget_service_is_spared_while_it_has_nowhere_to_go(cluster):
    node = cluster.node("l4", share=[{"replicas": 2, "over_budget": "stop"}])
    (hog,) = cluster.run(job("hog", device(name="nvidia/gpu-shared")))
    cluster.command(node, "cordon", "0")
    cluster.on_gpu(hog, memory_mib=20000)
    (entry,) = wait_until("the report", lambda: cluster.history(node, "over-budget"))
    assert "has nowhere to go" in entry.reason
    assert cluster.untouched(hog)


def test_drain_node_takes_no_service_down_for_as_long_as_a_batch_job_runs(cluster):
    node = cluster.node("a100", "l4", "l4", on_mig_change="drain_node")
    (web,) = cluster.run(job("web", device(only(node.gpus.uuid(1)))))
    cluster.run(job("train", device(only(node.gpus.uuid(2))), Type="batch"))
    (stranded,) = cluster.run(job("stranded", device()))
    node.gpus.partition(0, HALVES)

    cluster.running("stranded", besides=[stranded])
    assert cluster.untouched(web)
    assert not cluster.history(node, "drain-node")
    assert "train.main[0]" in cluster.history(node, "drain-node-skipped")[0].reason
