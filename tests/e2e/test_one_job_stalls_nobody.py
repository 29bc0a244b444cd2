"""A job, a node or a report that is odd, huge or unreadable holds up no other."""

import json

import msgspec
import pytest
from support.cluster import device, job, quick, rule, short_job
from support.faulty_proxy import FAIL, faulty_proxy
from support.on_demand import ON_DEMAND, instance, planner, queue

from nomad_gpu.cluster.node import unreadable_nodes
from nomad_gpu.config import NomadAccess
from nomad_gpu.core.on_demand.messages import REPORTS
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.cluster import read_gpu_nodes
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.sim.nomad.agent import wait_until

# Every route under a job's path in Nomad 1.11.
ROUTES = [
    *("evaluate", "allocations", "evaluations", "periodic/force", "plan", "summary", "dispatch"),
    *("dispatch/payload", "versions", "revert", "deployments", "deployment", "stable", "scale"),
    *("services", "submission", "actions", "action", "tag"),
]
UNTIDY = [".", "..", "a//b", "a/../b", "/a", "a/"]


def on_meta(key, operator, value):
    return {"LTarget": f"${{meta.{key}}}", "Operand": operator, "RTarget": value}


MANY_RULES = [on_meta(f"key{n}", "!=", "x") for n in range(300)]
MANY_VALUES = [on_meta("rack", "set_contains_any", ",".join(f"rack-{n}" for n in range(2000)))]


def with_tasks(name, requests):
    spec = job(name, None)
    (task,) = spec["TaskGroups"][0]["Tasks"]
    spec["TaskGroups"][0]["Tasks"] = [
        task | {"Name": f"task-{n}", "Resources": task["Resources"] | {"Devices": [each]}}
        for n, each in enumerate(requests)
    ]
    return spec


def read_once_all_wait(reader, count):
    def read():
        demands = reader.read()
        return demands if len(demands) + len(reader.unjudged) == count else None

    return wait_until("the jobs to wait", read)


def test_a_job_is_read_whatever_its_id(private_cluster):
    cluster = private_cluster
    ids = ["llm", *(f"llm/{route}" for route in ROUTES), "a?b#c%2F", "ü\n", *UNTIDY, "x" * 1001]
    cluster.submit(job("llm/deployment", device(count=5)))  # its older version
    for id_ in ids:
        cluster.submit(job(id_, device(count=2)))
    reader = QueueReader(cluster.api)
    demands = read_once_all_wait(reader, len(ids))
    assert {each.group.requests[0].count for each in demands} == {2}
    left_out = {each.job: each.problem.cause for each in reader.unjudged}
    assert left_out.pop("x" * 1001) == "its id has 1,001 characters, and the limit is 1,000"
    assert {each.job.id for each in demands} == set(ids[:-1]) - left_out.keys()
    if cluster.version() >= (1, 11):
        assert left_out == {}
    assert left_out.keys() <= set(UNTIDY)
    assert set(left_out.values()) <= {"this Nomad cannot be asked for its id"}


def test_a_job_that_nomad_fails_to_give_is_named_and_an_outage_is_an_error(cluster):
    for name in ("good", "bad"):
        cluster.submit(job(name, device()))
    with faulty_proxy(cluster.server) as proxy:
        http = NomadHttp(NomadAccess(address=proxy.address))
        reader = QueueReader(http)
        proxy.trouble = lambda method, path: FAIL if "/job/bad" in path else None
        assert [each.job.name for each in read_once_all_wait(reader, 2)] == ["good"]
        assert 'job "bad" was not judged, as it cannot be read' in str(reader.unjudged[0])
        of_a_forecast = QueueReader(http, folds_sweeps=True)
        of_a_forecast.read()
        assert of_a_forecast.unjudged == reader.unjudged
        proxy.trouble = lambda method, path: None if "status=blocked" in path else FAIL
        with pytest.raises(NomadError, match="No cluster leader"):
            reader.read()
        proxy.trouble = lambda method, path: None
        assert len(reader.read()) == 2
        assert reader.unjudged == []


def test_a_node_that_cannot_be_read_is_named_and_the_others_are_read(cluster):
    cluster.node("l4")
    (good,) = cluster.api.get("/v1/nodes", list, resources="true")
    bad = good | {"ID": "bad", "Name": "odd", "Drivers": {"exec": None}}

    class WithABadNode(NomadHttp):
        def each(self, path, item, page_size, **query):
            yield from super().each(path, item, page_size, **query)
            if path == "/v1/nodes":
                yield msgspec.Raw(json.dumps(bad))

    hosts = read_gpu_nodes(WithABadNode(NomadAccess(), cluster.env))
    assert [(host.name, len(host.device_groups)) for host in hosts] == [
        (good["Name"], 1),
        ("odd", 0),
    ]
    (warning,) = unreadable_nodes(hosts)
    assert warning.startswith("node odd was not judged, as it cannot be read: Expected `object`")


@pytest.mark.long
def test_the_planner_queue_explain_and_a_drain_go_on_and_name_what_they_leave_out(private_cluster):
    cluster = private_cluster
    meta = {"client": {"meta": {"rack": "rack-1999"}}}
    node = cluster.node("h100", "l4", "l4", "l4", "l4", settings=meta, **ON_DEMAND)
    planner(cluster)
    Variables(cluster.api).write(REPORTS + "0badc0de", "no report")
    l4 = device(rule("model", "=", "NVIDIA L4"))
    cluster.run(job("web/scale", l4, group=quick(), Constraints=MANY_VALUES))
    cluster.run(job("fussy", l4, group=quick(), Constraints=MANY_RULES))

    no_gpu = short_job("llm/deployment") | {"Constraints": [on_meta("rack", "=", "none")]}
    cluster.submit(no_gpu)
    cluster.submit(job("rules", instance("1g.10gb"), Constraints=MANY_RULES, Priority=90))
    sizes = [device(rule("memory", ">=", f"{n} GiB"), name="nvidia/gpu-mig") for n in range(60)]
    cluster.submit(with_tasks("tasks", sizes))
    cluster.submit(job("llm/summary", instance("2g.20gb")))
    cluster.submit(job("values", instance("3g.40gb"), Constraints=MANY_VALUES))
    cluster.running("llm/summary")
    cluster.running("values")

    causes = {
        "rules": "it has 301 different constraints and affinities, and the limit is 100",
        "tasks": "it has 60 different device blocks in one group, and the limit is 8",
    }
    unjudged = queue(cluster, node)["unjudged"]
    assert {each["job"]: each["status"].partition(";")[0] for each in unjudged} == causes
    listed, log = cluster.command(node, "queue"), node.log.read_text()
    assert "No job is waiting" not in listed.stdout
    for name, cause in causes.items():
        assert f'job "{name}" was not judged, as {cause}' in listed.stderr
        assert cause in cluster.command(node, "explain", name, status=1).stderr
        assert log.count(cause) == 1
    assert log.count("node 0badc0de, whose report was not judged") == 1
    assert "nothing left to place" in cluster.command(node, "explain", "llm/summary").stdout

    (web,), (fussy,) = cluster.running("web/scale"), cluster.running("fussy")
    held = [cluster.environment(each)["NOMAD_GPU_UUIDS"] for each in (web, fussy)]
    preview = cluster.command(node, "drain", *held, "--dry-run", status=None)
    said = " ".join((preview.stdout + preview.stderr).split())
    assert f"has room on {node.name}" in said
    assert f"may have nowhere to go: its job was not judged, as {causes['rules']}" in said
    cluster.command(node, "drain", held[0], "--yes")
    cluster.running("web/scale", besides=[web])
