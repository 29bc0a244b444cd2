"""The fleet's pure rules: what a node says of itself, which are meant, and a rollout's turns."""

import shlex
import time
from dataclasses import replace

import msgspec
import pytest
from support.controllers import PARTITIONED, WHOLE, allocation
from support.stand_in import DENIED
from support.stand_in.remote import AnsweringNodes

from nomad_gpu.cli.views.idle import idle_jobs
from nomad_gpu.cli.views.nodes import top_table
from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.fleet import room
from nomad_gpu.cluster.fleet.aiming import aimed
from nomad_gpu.cluster.fleet.targets import Targets, choose, why_unavailable
from nomad_gpu.cluster.node import HASHICORP, Node, with_allocations
from nomad_gpu.cluster.remote.previews import GpuName, Move, Preview
from nomad_gpu.cluster.scheduling.forecast import Destination
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.offers.inventory import Attribute, build_inventory
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.offers.summary import NodeSummary, summarize
from nomad_gpu.core.records import Cordon, Intent, Observed
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.model import Event, EventType, Failure, Scan
from nomad_gpu.workflows.cluster.fleet import FleetSurvey
from nomad_gpu.workflows.remote.rollout import NodeResult, Part, Rollout, RolloutHooks, may_compete
from nomad_gpu.workflows.reports.fleet import fleet_health, node_row

XID = Event("GPU-0", EventType.XID, 119)
POOL = DeviceGroup("node", "gpu", "L4", {}, (DeviceId("GPU-0"),))


def host(name, *pools, pool="default", node_id=None, **more):
    facts = {"node.unique.id": node_id or f"{name}-id", "node.pool": pool, "node.datacenter": "dc1"}
    return Node(name, pools, attributes=facts, **more)


def as_servers_have(gpu, events=(), cordon=None, failures=(), step=0, **settings):
    config, intent = parse_config(settings), Intent(cordons={gpu.uuid: cordon} if cordon else {})
    migs = tuple(replace(mig, memory_mib=40000) for mig in gpu.mig_devices)
    gpu = replace(gpu, pci_bus_id="00000000:0A:00.0", mig_devices=migs)
    observed = advance(Observed(), intent, News(Scan((gpu,)), events=events), config, 1000).observed
    inventory = build_inventory(observed, config, intent)
    pools = []
    for group in inventory.groups:
        slots = [DeviceId(o.id, o.unavailable, None, gpu.pci_bus_id.lower()) for o in group.offers]
        pools.append(DeviceGroup("node", group.type, group.name, group.attributes, tuple(slots)))
    summary = summarize(observed, intent, inventory, config, failures, step)
    return host("node", *pools, summary_text=summary)


def test_a_fault_is_listed_with_its_jobs_even_where_it_is_only_reported():
    node = as_servers_have(WHOLE, [XID], step=50, health={"on_fault": "report"})
    (node,) = with_allocations([node], [allocation("train", node="node-id")])
    ((card, trouble),) = node.troubles
    assert (card.gpu.status, trouble.since, trouble.remedy) == (
        Status.FAULTY,
        1050,
        "nomad-gpu reset 0",
    )
    assert "Xid 119" in trouble.reason and not card.devices[0].unavailable
    assert [each.job for each in fleet_health(FleetSurvey([node], [])).gpus[0].allocations] == [
        "train"
    ]


def test_gpus_that_offer_nothing_are_listed():
    empty = replace(PARTITIONED, mig_devices=())
    node = as_servers_have(empty, failures=[Failure(1, "it is lost")])
    assert [(card.name, card.gpu.status) for card in node.cards] == [
        ("0", Status.EMPTY),
        ("1", Status.UNKNOWN),
    ]


@pytest.mark.parametrize("gpu", [WHOLE, PARTITIONED])
@pytest.mark.parametrize("share", [[], [{"replicas": 2}], [{"memory_unit": "8GiB"}]])
@pytest.mark.parametrize("trouble", [{}, {"events": [XID]}, {"cordon": Cordon("fault: (no)", 5)}])
def test_a_node_with_no_summary_is_pieced_together_the_same(gpu, share, trouble):
    whole = as_servers_have(gpu, share=share, **trouble)
    (said,), (pieced,) = whole.cards, replace(whole, summary_text="").cards
    # Only a summary says whether an unhealthy device has a fault, so without one it may have.
    assert pieced.gpu.status == (Status.UNKNOWN if trouble else said.gpu.status)
    assert pieced.gpu.layout == said.gpu.layout
    assert [each.uuid for each in pieced.devices] == [each.uuid for each in gpu.devices]
    assert [each.uuid for each in said.devices] == [each.uuid for each in gpu.devices]
    if trouble:
        assert pieced.gpu.trouble.reason == said.gpu.trouble.reason
        assert pieced.gpu.trouble.devices == said.gpu.trouble.devices


def test_the_largest_fit_is_one_request():
    def pool(kind, name, mib, *ids):
        return DeviceGroup(
            "node", kind, name, {"memory": Attribute(mib, "MiB")}, tuple(map(DeviceId, ids))
        )

    slices = pool("gpu", "H100 MIG 3g.40gb", 40, "MIG-0", "MIG-1", "MIG-2")
    cards = pool("gpu", "L4", 24, "GPU-0", "GPU-1")
    units = pool("gpu-memory", "T4 GPU-2", 16, *(f"GPU-2::16mib-{n}" for n in range(4)))
    for pools, expected in (
        ([slices], (1, 40)),
        ([slices, cards], (2, 48)),
        ([cards, units], (4, 64)),
    ):
        fit = room.largest_fit(host("node", *pools))
        assert (fit.count, fit.memory_mib) == expected
    assert room.largest_fit(host("node", cards, closed="is draining")) is None


FLEET = [
    host("cpu-1"),
    host("gpu-1", POOL, node_id="aaaa1111"),
    host("gpu-1", POOL, node_id="aaaa2222", status="down"),
    host("gpu-2", POOL, pool="serve"),
    host("gpu-empty", pool="serve"),
]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (Targets(("gpu-1",)), ["aaaa1111"]),
        (Targets(("AAAA2", "cpu-1")), ["cpu-1-id", "aaaa2222"]),
        (Targets(("*-2", "gpu-2")), ["gpu-2-id"]),
        (Targets(node_pools=("serve",)), ["gpu-2-id", "gpu-empty-id"]),
        (Targets(("gpu-?",), ("serve", "default")), ["aaaa1111", "aaaa2222", "gpu-2-id"]),
        (Targets(("*-1",), ("default",)), ["aaaa1111", "aaaa2222"]),
        (Targets(("aaaa",)), "means 2 nodes"),
        (Targets(("gpu-2", "gpu3")), "did you mean"),
        (Targets(("cpu-*",)), "no GPU node matches"),
        (Targets(("gpu-1",), ("serve",)), "none of those nodes"),
        (Targets(node_pools=("default", "srve")), "default, serve"),
    ],
)
def test_which_nodes_are_meant(targets, expected):
    if isinstance(expected, str):
        with pytest.raises(RefusedError, match=expected):
            choose(FLEET, targets, {"gpu-empty-id"})
    else:
        assert [each.id for each in choose(FLEET, targets, {"gpu-empty-id"})] == expected


def test_why_a_node_cannot_take_a_command():
    opted_in = as_servers_have(WHOLE, remote_control=True)
    assert host("node", POOL).plugin == HASHICORP
    for node, listens, expected in [
        (opted_in, True, "None"),
        (host("no-devices"), True, "None"),
        (replace(opted_in, summary_text='{"format": 2}'), True, "None"),
        (opted_in, False, "has not begun to listen"),
        (replace(opted_in, status="down"), True, "it is down"),
        (replace(opted_in, summary_text=""), True, "takes no commands"),
        (as_servers_have(WHOLE), True, "not opted in"),
        (host("node", POOL), False, "HashiCorp's"),
    ]:
        assert expected in str(why_unavailable(replace(node, listens=listens)))


def plan(job=None, destination=Destination.ELSEWHERE, uuid="GPU-0"):
    moves = [Move("id", "default", job, job, job, destination)] if job else []
    return Preview([GpuName(0, uuid)], moves=moves)


def roll_out(nodes, max_parallel=1):
    def decline(part, moves):
        raise RefusedError(f"asked about {moves[0].job}")

    parts = [Part(host(name, node_id=name)) for name in nodes.plans]
    rollout = Rollout(nodes.exchange, parts, RolloutHooks(print, lambda part: None, decline))
    rollout.plan()
    rollout.run(max_parallel, stops_anything=False)
    return parts


@pytest.mark.parametrize(
    ("at_its_turn", "error"),
    [
        (plan("web"), ""),  # it was moved here off the first node
        (plan("web", Destination.NOWHERE), "asked about web"),
        (plan("train"), "asked about train"),
        (plan(uuid="GPU-other"), "other GPUs"),
        (replace(plan(), obstacle="in use"), "in use"),
    ],
)
def test_a_node_runs_only_what_was_agreed(at_its_turn, error):
    nodes = AnsweringNodes({"a": [plan("web")], "b": [plan(), at_its_turn], "c": [plan()]})
    _, second, third = roll_out(nodes)
    assert error in second.error
    assert (nodes.ran, third.result) == (
        (["a"], NodeResult.NOT_STARTED) if error else (["a", "b", "c"], NodeResult.DONE)
    )


def test_a_node_that_was_told_to_run_and_never_answered_may_have_changed():
    nodes = AnsweringNodes({"a": [plan()], "b": [plan()]})
    parts = [Part(host(name, node_id=name)) for name in "ab"]
    rollout = Rollout(nodes.exchange, parts, RolloutHooks(print, print, print))
    rollout.plan()
    nodes.nomad.fail("GET /v1/vars", DENIED)  # as when the laptop's token expires
    with pytest.raises(NomadError):
        rollout.run(1, stops_anything=False)
    rollout.leave()
    assert [(p.result, p.changed) for p in parts] == [
        (NodeResult.FAILED, True),
        (NodeResult.NOT_STARTED, False),
    ]


@pytest.mark.parametrize(
    ("places", "expected"), [("ab", False), ("cd", False), ("cc", True), ("bb", True)]
)
def test_nodes_compete_if_they_count_on_the_same_node_or_on_each_other(places, expected):
    parts = []
    for name, place in zip("ab", places, strict=True):
        moves = [replace(plan("web").moves[0], node=place)]
        parts.append(Part(host(name), preview=replace(plan(), moves=moves)))
    assert may_compete(parts) == expected


def test_max_parallel_holds_and_a_late_ticket_is_renewed_a_few_times():
    nodes = AnsweringNodes({name: [plan()] for name in "abcde"}, expired="aeeee")
    parts = roll_out(nodes, max_parallel=2)
    assert (sorted(nodes.ran), nodes.most_at_once) == (list("abcd"), 2)
    assert "never ran" in parts[-1].error


def test_a_job_that_is_idle_on_only_some_of_its_devices_says_so():
    grants = tuple(Grant("gpu", "L4", f"GPU-{n}") for n in range(3))
    tenants = replace(allocation("pair"), grants=grants[:2]), allocation("nap", grants[2])
    since = round(time.time()) - 9000
    idle = {holder_key("pair", "GPU-1"): since + 1, holder_key("nap", "GPU-2"): since}
    summary = msgspec.json.encode(NodeSummary(1, "0.2.0", False, (), idle=idle)).decode()
    node = host("node", allocations=tenants, summary_text=summary)
    assert idle_jobs([node]) == "nap (2h), pair (1 of 2, 2h)"
    _, line = top_table([(node, node_row(node))], with_jobs=True)
    assert "pair (partly idle), nap (idle)" in line.plain
    assert replace(node, status="down").idlers == []


@pytest.mark.parametrize("reason", ["waits for nomad-gpu reset", "it's `nomad-gpu drain 0`"])
def test_advice_for_another_node_leaves_the_operator_s_words_alone(reason):
    node, option = as_servers_have(WHOLE, remote_control=True), f"--reason {shlex.quote(reason)}"
    advice = aimed(f"Cordoned ({reason}). Run: nomad-gpu uncordon 0 {option}", node, [reason])
    assert advice == f"Cordoned ({reason}). Run: nomad-gpu uncordon --node {node.name} 0 {option}"
    assert aimed(reason, as_servers_have(WHOLE), [reason]) == reason
