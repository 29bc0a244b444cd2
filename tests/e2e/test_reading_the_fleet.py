"""How the whole cluster is read: in pages, by the servers' filters, and never node by node."""

from support.cluster import device, job
from support.faulty_proxy import faulty_proxy
from support.laptop import Laptop

from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.scheduling.constraints import attributes_meet, node_meets
from nomad_gpu.nomad import cluster as reading
from nomad_gpu.nomad import node_filters
from nomad_gpu.sim.nomad.cluster import NEVER_FINGERPRINTED

ODD = '/a "b" \\ ü\n'
METAS = [
    {"rack": "7", "tags": "fast, a.b", "tool": "1.10.0", "odd.key": ODD, "empty": ""},
    {"rack": "10", "tags": "axb", "tool": "1.9.0"},
    {"tool": "1.9.0"},
]
RULES = [
    *(("${meta.rack}", operator, "7") for operator in ("=", "!=", ">", "<=", "regexp")),
    *(("${meta.rack}", operator, "") for operator in ("is_set", "is_not_set")),
    ("${meta.rack}", "regexp", "("),
    ("${meta.tags}", "set_contains", "a.b,fast"),
    ("${meta.tags}", "set_contains_any", "a.b, slow"),
    ("${meta.tool}", "version", ">= 1.10"),
    ("${meta.odd.key}", "=", ODD),
    ("${meta.empty}", "=", ""),
    ("8", ">", "${meta.rack}"),
    ("${meta.rack}", "!=", "${node.unique.name}"),
    ("${attr.kernel.name}", "=", "linux"),
    ("${attr.no.such}", "!=", "x"),
]


def test_pages_and_filters_give_what_reading_each_node_does(cluster, monkeypatch):
    nodes = [cluster.node("l4", start=False, settings={"client": {"meta": m}}) for m in METAS]
    for node in nodes:
        node.start()
    for node in nodes:
        cluster.await_client(node)
    cluster.run(job("web", device(), count=3))
    for name in ("_NODES_A_PAGE", "_IDS_A_PAGE", "_ALLOCATIONS_A_PAGE"):
        monkeypatch.setattr(reading, name, 1)
    hosts = reading.read_gpu_nodes(cluster.api)
    assert [(host.name, len(host.allocations)) for host in hosts] == [(n.name, 1) for n in nodes]

    rules = [Constraint(*rule) for rule in RULES]
    for host in node_filters.with_verdicts(cluster.api, hosts, rules):
        facts = reading.read_attributes(cluster.api, host.id, stale=False)
        assert {r: node_meets(host, r) for r in rules} == {
            r: attributes_meet(facts, r) for r in rules
        }
    monkeypatch.setattr(node_filters, "MOST_VALUES", 2)
    judged = node_filters.with_verdicts(cluster.api, hosts, rules)
    assert [rule.operator for rule in node_filters.unjudged(judged, rules)] == [
        ">",
        "<=",
        "regexp",  # the bad pattern, which the servers refuse
        ">",
        "!=",
    ]

    monkeypatch.undo()  # the commands run in this process, and are to have their usual limits
    on_rack = [{"LTarget": "${meta.rack}", "Operand": "=", "RTarget": "7"}]
    cluster.submit(job("racked", device(), Constraints=on_rack))
    with faulty_proxy(cluster.server) as proxy:
        laptop = Laptop(cluster, address=proxy.address)
        assert "web.main" in laptop.run("explain racked", status=1).stdout
        for view in ("nodes", "health --cluster", "top --cluster", "devices --node-pool all"):
            laptop.run(view)
    named = [each for each in proxy.requests if nodes[2].node_id in each.partition("filter=")[0]]
    assert named == []


def test_a_node_s_summary_does_not_give_it_a_class_of_its_own(cluster):
    # Each agent lists its signals in another order, which alone would give it its own class.
    denied = {"fingerprint.denylist": f"{NEVER_FINGERPRINTED},signal"}
    nodes = [cluster.node("l4", settings={"client": {"options": denied}}) for _ in range(2)]
    for node in nodes:
        cluster.wait_for_healthy(node, [node.gpus.uuid(0)])
    first, second = (cluster.api.get(f"/v1/node/{node.node_id}", dict) for node in nodes)
    assert first["NodeResources"]["Devices"] != second["NodeResources"]["Devices"]
    if first["Attributes"].get("nomad.advertise.address") is None:  # older agents differ in that
        assert first["ComputedClass"] == second["ComputedClass"]
