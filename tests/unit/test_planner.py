"""The planner's rules, on reports that the product's own code has made."""

import sys
from dataclasses import replace
from itertools import permutations

import msgspec
import pytest
from support import pools
from support.planning import WHOLE_GPU, at_least, demand, gpu, holder, host, instance, report
from support.pools import ask, rule

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.job import Constraint, Phase
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import Plan, plan
from nomad_gpu.core.allocations import Amounts
from nomad_gpu.core.on_demand.following import change_for
from nomad_gpu.core.on_demand.messages import CardDevice, CardOrder, Kept, NodeReport, State
from nomad_gpu.core.records import Intent, LastReservation, Observed
from nomad_gpu.model import Vitals
from nomad_gpu.nomad.job_spec import translated

SMALL = instance("1g.10gb")
UNITS = [{"memory_unit": "1GiB", "on_demand": True}]


def site(*layouts, name="n", held=(), lasting=(), kind="h100", others=(), **config):
    """`held` and `lasting` have the card and start of each device of batch work, or a service."""
    gpus = [gpu(f"GPU-{name}{n}", n, kind, layout) for n, layout in enumerate(layouts)]

    def holders(places, of_kind):
        for card, start in places:
            whole = layouts[card] is None
            uuid = gpus[card].uuid if whole else f"MIG-{gpus[card].uuid}-{start}"
            yield holder(uuid, of_kind, "gpu" if whole else "gpu-mig")

    offered = DeviceGroup(
        name, "", "", {}, tuple(DeviceId(d.uuid) for each in gpus for d in each.devices)
    )
    tenants = [*holders(held, "batch"), *holders(lasting, "service")]
    return host(name, tenants, [offered, *others], report=report(gpus, **config))


def orders(planned, sites, what="make"):
    """By card, the pieces of one part of its order, as `form@start`."""
    found = {}
    for each in sites:
        own = planned.orders.get(each.id)
        for card in each.report.cards:
            forms = each.report.models[card.model].kinds
            order = own.cards.get(card.uuid, CardOrder()) if own else CardOrder()
            kept = [p for p in card.devices if any(p.uuid in room.devices for room in order.keep)]
            if pieces := kept if what == "keep" else getattr(order, what):
                found[card.uuid[4:]] = [f"{forms[p.kind]}@{p.start}" for p in pieces]
    return found


def made(sites, *demands, now=0.0, what="make"):
    return orders(plan(sites, demands, PlannerMemory(), now), sites, what)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (at_least(9), "1g.10gb@6"),
        (at_least(10), "1g.20gb@6"),  # a 1g.10gb has 9984 MiB
        (at_least(21), "3g.40gb@4"),
        (at_least(41), "7g.80gb@0"),
        (ask(name="nvidia/gpu-mig/NVIDIA H100 80GB HBM3 MIG 2g.20gb"), "2g.20gb@4"),
    ],
)
def test_the_smallest_that_suits_goes_where_it_costs_least_room(request_, expected):
    assert made([site(None)], demand("j", request_)) == {"n0": [expected]}


def test_only_allowed_profiles_are_made():
    assert made([site(None)], demand("j", instance("1g.10gb+me"))) == {}
    limited = site(None, mig_on_demand=[{"profiles": ["2g.20gb", "1G.10gb+me"]}])
    assert made([limited], demand("j", at_least(12))) == {"n0": ["2g.20gb@0"]}
    assert made([limited], demand("j", instance("1g.10gb+me"), queued=2)) == {
        "n0": ["1g.10gb+me@6"]
    }


def test_the_fullest_card_is_used_first_and_an_idle_one_last():
    cards = site(None, {0: "3g.40gb"}, {0: "4g.40gb", 4: "2g.20gb"}, held=[(1, 0), (2, 0), (2, 4)])
    assert made([cards], demand("j", SMALL)) == {"n2": ["1g.10gb@6"]}
    assert list(made([cards], demand("j", SMALL, queued=4))) == ["n1", "n2"]
    assert list(made([cards], demand("j", SMALL, queued=5))) == ["n0", "n1", "n2"]


def test_what_is_there_and_free_is_counted_before_more_is_made():
    cards = site({0: "1g.10gb", 1: "1g.10gb"}, held=[(0, 0)])
    assert made([cards], demand("j", SMALL)) == {}
    assert len(made([cards], demand("j", SMALL), demand("k", SMALL))["n0"]) == 1


def test_priority_comes_before_age():
    old, new = demand("old", instance("7g.80gb")), demand("new", instance("4g.40gb"), since=9)
    assert made([site(None)], new, old) == {"n0": ["7g.80gb@0"]}
    assert made([site(None)], replace(new, job=replace(new.job, priority=51)), old) == {
        "n0": ["4g.40gb@0"]
    }


def test_a_plain_job_is_given_a_whole_card_and_never_a_new_slice():
    config = {"mig_device_type": "gpu"}
    assert made([site({0: "3g.40gb"}, held=[(0, 0)], **config)], demand("j", WHOLE_GPU)) == {}
    assert made([site({0: "3g.40gb"})], demand("j", WHOLE_GPU)) == {"n0": ["a whole GPU@0"]}


def test_one_allocation_s_devices_are_all_on_one_node_or_not_made():
    half = {0: "4g.40gb"}
    sites = [site(half, name="a", held=[(0, 0)]), site(half, half, name="b", held=[(0, 0), (1, 0)])]
    two = instance("3g.40gb", count=2)
    assert list(made(sites, demand("j", two))) == ["b0", "b1"]
    assert made(sites, demand("j", two, SMALL)) == {}


def test_a_task_that_could_take_a_later_one_s_instance_gets_one_like_it():
    both = demand("j", at_least(12), instance("3g.40gb"))
    assert made([site(None)], both) == {"n0": ["3g.40gb@0", "3g.40gb@4"]}


def test_a_device_that_is_not_on_demand_can_be_part_of_an_allocation():
    both = demand("j", ask(name="nvidia/gpu/L4"), SMALL, queued=2)
    assert made([site(None)], both) == {}
    assert made([site(None, others=[pools.whole("L4", 23000)])], both) == {"n0": ["1g.10gb@6"]}


def test_a_node_s_cpu_ports_and_distinct_hosts_limit_what_is_made():
    for limited in (
        demand("j", SMALL, queued=3, amounts=Amounts(cpu_mhz=600_000)),
        demand("j", SMALL, queued=3, ports=frozenset([80])),
        demand("j", SMALL, queued=3, apart_from=frozenset(["main"])),
    ):
        sites = [site(None, name="a"), site(None, name="b")]
        assert made(sites, limited) == {"a0": ["1g.10gb@6"], "b0": ["1g.10gb@6"]}


def test_a_job_that_names_a_card_gets_that_one():
    cards = site({0: "3g.40gb"}, {0: "3g.40gb"}, share=UNITS)
    by_id = ask(Constraint("${device.ids}", "set_contains", "GPU-n1"))
    assert made([cards], demand("j", by_id)) == {"n1": ["a whole GPU@0"]}
    by_index = ask(rule("index", "=", "1"), name="nvidia/gpu-memory", count=3)
    assert made([cards], demand("j", by_index)) == {"n1": ["a whole GPU shared as 1GiB units@0"]}


def test_sixteen_servers_of_10_gib_leave_five_of_eight_cards_whole():
    servers = demand("j", ask(name="nvidia/gpu-memory", count=10), queued=16)
    assert list(made([site(*[None] * 8, share=UNITS)], servers)) == ["n0", "n1", "n2"]


def test_replicas_of_two_devices_share_two_cards():
    cards = site(None, None, None, kind="l4", share=[{"replicas": 2, "on_demand": True}])
    pairs = demand("j", ask(name="nvidia/gpu-shared", count=2), queued=3)
    planned = plan([cards], [pairs], PlannerMemory(), 0)
    assert (list(orders(planned, [cards])), planned.notes[0].served) == (["n0", "n1"], 2)


def test_an_instance_of_a_fixed_layout_can_be_shared_and_is_never_removed():
    halves = [{"replicas": 2, "on_demand": True}]
    cards = site({0: "3g.40gb", 4: "3g.40gb"}, held=[(0, 0)], mig_on_demand=[], share=halves)
    shared = demand("j", ask(name="nvidia/gpu-shared"), queued=2)
    assert made([cards], shared, demand("k", SMALL)) == {"n0": ["3g.40gb shared as 2 replicas@1"]}


def test_a_card_is_given_back_once_all_of_it_has_been_idle_for_a_while():
    sites = [site({0: "3g.40gb"}, {0: "3g.40gb", 4: "3g.40gb"}, held=[(1, 0)])]
    first = plan(sites, [], PlannerMemory(), 100.0)
    assert orders(plan(sites, [], first.memory, 119.0), sites) == {}
    later = plan(sites, [], first.memory, 120.0)
    assert orders(later, sites) == {"n0": ["a whole GPU@0"]}
    assert orders(later, sites, "remove") == {"n0": ["3g.40gb@0"]}


def test_room_is_kept_where_least_batch_work_is_and_never_under_a_service():
    two, one = {0: "1g.10gb", 1: "1g.10gb"}, {0: "1g.10gb"}
    sites = [
        site(one, two, one, two, held=[(1, 0), (1, 1), (2, 0), (3, 0), (3, 1)], lasting=[(0, 0)])
    ]
    big, small = demand("big", WHOLE_GPU, queued=3), demand("small", SMALL, since=1, queued=30)
    assert made(sites, big, now=299, what="keep") == {}
    assert made(sites, big, now=300, what="keep") == {"n2": ["1g.10gb@0"]}
    assert list(made(sites, big, small, now=300)) == ["n0", "n1", "n3"]


def test_whole_cards_are_kept_for_a_job_that_needs_several_but_not_for_one():
    sites = [site(None, None, held=[(0, 0)])]
    assert list(made(sites, demand("j", ask(count=2)), now=300, what="keep")) == ["n0", "n1"]
    assert made(sites, demand("j", WHOLE_GPU, queued=2), now=300, what="keep") == {}


def test_room_that_is_ready_is_still_kept_until_its_job_has_lost_it_five_times():
    big, largest = demand("big", at_least(41)), {0: "7g.80gb"}
    planned = Plan()

    def rooms(*layouts, **held):
        nonlocal planned
        planned = plan([site(*layouts, **held)], [big], planned.memory, 300)
        cards = planned.orders["n"].cards.values() if planned.orders else ()
        return ["ready" if room.is_ready else "kept" for card in cards for room in card.keep]

    assert rooms(largest, held=[(0, 0)]) == rooms(largest) == []
    assert rooms({0: "1g.10gb"}, held=[(0, 0)]) == ["kept"]
    assert rooms({0: "1g.10gb"}) == ["ready"]
    for _ in range(5):
        assert rooms(largest) == ["ready"]
        rooms({0: "1g.10gb"}, held=[(0, 0)])
    assert (planned.orders, planned.notes[0].state) == ({}, State.BACKED_OFF)


def test_a_job_that_is_getting_the_same_device_is_let_into_a_big_job_s_room():
    big, other = demand("big", WHOLE_GPU, index=1), demand("k", WHOLE_GPU, since=1, index=2)
    memory = plan([site({0: "1g.10gb"}, held=[(0, 0)])], [big], PlannerMemory(), 300).memory
    (order,) = plan([site(None, None)], [big, other], memory, 301).orders["n"].cards.values()
    assert [(room.job, room.job_index) for room in order.keep] == [("big", 2)]


def test_a_large_instance_is_kept_from_a_small_job_only_once_that_has_waited_long():
    sites = [site({0: "3g.40gb", 4: "3g.40gb"}, held=[(0, 0)], lasting=[(0, 4)])]
    small, exact = demand("j", at_least(9), index=7), demand("k", at_least(39))
    assert (
        made(sites, small, now=299, what="keep") == made(sites, exact, now=300, what="keep") == {}
    )
    (order,) = plan(sites, [small], PlannerMemory(), 300).orders["n"].cards.values()
    assert order == CardOrder(keep=(Kept("j", 50, 7, ("MIG-GPU-n0-0",), too_large_for=(7,)),))


@pytest.mark.parametrize("sizes", list(permutations([9, 19, 39])))
def test_larger_instances_are_withheld_until_the_smaller_jobs_have_their_own(sizes):
    jobs = {gib: demand(f"j{gib}", at_least(gib), since=at) for at, gib in enumerate(sizes)}

    def withheld(*waiting):
        found = made([site(None)], *(jobs[gib] for gib in waiting), now=5, what="withhold")
        return sorted(each.partition("@")[0] for each in found.get("n0", ()))

    assert withheld(9, 19, 39) == ["1g.20gb", "3g.40gb"]
    assert withheld(19, 39) == ["3g.40gb"]
    assert withheld(39) == []


def test_an_instance_is_withheld_only_from_a_real_rival_and_not_for_long():
    sites, big = [site(None, name="a"), site(None, name="b")], demand("big", at_least(39))
    on_b = (Constraint("${node.unique.id}", "=", "b"),)
    for harmless in (
        demand("exact", SMALL, since=1),
        demand("same", at_least(30), since=1),
        demand("elsewhere", at_least(9), since=1, constraints=on_b),
        demand("failed", at_least(9), since=1, phase=Phase.RETRYING),
    ):
        assert made(sites, big, harmless, now=1, what="withhold") == {}
    jobs = [big, demand("small", at_least(9), since=1)]
    first = plan(sites, jobs, PlannerMemory(), 1)
    assert orders(first, sites, "withhold") == {"a0": ["3g.40gb@4"]}
    later = plan(sites, jobs, PlannerMemory(first.memory.waits), 61)
    assert orders(later, sites, "withhold") == {}


def test_a_retry_keeps_its_instance_however_long_it_is_in_coming():
    sites, memory = [site({0: "1g.10gb"})], PlannerMemory()
    for now in range(0, 300, 10):
        planned = plan(sites, [demand("j", SMALL, phase=Phase.RETRYING)], memory, now)
        memory = planned.memory
        assert (planned.orders, planned.notes[0].state) == ({}, State.MAKING)


def test_a_job_that_does_not_take_its_device_is_left_alone_for_longer_each_time():
    sites, waiting, memory, states = (
        [site({0: "1g.10gb", 1: "1g.10gb"}, held=[(0, 1)])],
        demand("j", SMALL),
        PlannerMemory(),
        [],
    )
    for now in range(0, 430, 10):
        planned = plan(sites, [waiting], memory, now)
        memory = planned.memory
        states.append("x" if planned.notes[0].state is State.BACKED_OFF else ".")
    assert "".join(states) == "." * 4 + "x" * 11 + "." * 4 + "x" * 23 + "."
    planned = plan(
        sites, [demand("j", SMALL, version=2)], plan(sites, [waiting], memory, 450).memory, 451
    )
    assert planned.notes[0].state is State.MAKING


def test_a_job_that_has_lost_a_race_keeps_its_device_until_nomad_has_tried_it_again():
    sites, memory = [site({0: "1g.10gb", 1: "1g.10gb"}, held=[(0, 1)])], PlannerMemory()
    for now in range(0, 130, 10):
        planned = plan(sites, [replace(demand("j", SMALL), has_lost_a_race=True)], memory, now)
        memory = planned.memory
        assert planned.notes[0].state is State.MAKING


def test_nodes_that_do_not_follow_their_orders_are_passed_over_and_the_job_is_not_blamed():
    sites, memory, tried = [site(None, None, name=name) for name in "abcde"], PlannerMemory(), []
    for now in range(0, 300, 5):
        planned = plan(sites, [demand("j", SMALL)], memory, now)
        memory = planned.memory
        tried += orders(planned, sites)
    assert list(dict.fromkeys(tried)) == ["a0", "b0", "c0", "d0", "e0"]
    sites[0] = site(None, name="a")  # a new report shows that it is alive
    assert list(orders(plan(sites, [demand("j", SMALL)], memory, 300), sites)) == ["a0"]


def test_a_pattern_that_python_s_own_matcher_never_finishes_holds_up_no_pass():
    slow = ask(Constraint("${device.model}", "regexp", r"^(\w| |\w\w|.)+x$"), name="nvidia/gpu-mig")
    assert made([site(None)], demand("j", slow), demand("k", SMALL)) == {"n0": ["1g.10gb@6"]}


def test_room_is_kept_on_a_quarter_of_each_make_and_not_where_it_cannot_help():
    busy = site(*[{0: "1g.10gb"}] * 4, held=[(card, 0) for card in range(4)])
    others = site(*[None] * 16, name="l", kind="l4", share=UNITS)
    big = demand("big", instance("7g.80gb"), queued=4)
    assert len(made([busy, others], big, now=300, what="keep")) == 1
    media = site({0: "1g.10gb+me"}, lasting=[(0, 0)], mig_on_demand=[{"profiles": ["1g.10gb+me"]}])
    planned = plan([media], [demand("j", instance("1g.10gb+me"))], PlannerMemory(), 300)
    assert planned.notes[0].state is State.NO_ROOM


def test_a_card_that_is_not_on_demand_counts_for_any_request_and_for_part_of_one():
    fixed = pools.whole("NVIDIA H100 80GB HBM3", 81559)
    assert made([site(None, others=[fixed])], demand("j", WHOLE_GPU, SMALL)) == {
        "n0": ["1g.10gb@6"]
    }
    sliced = site({0: "1g.10gb"}, others=[fixed])
    assert made([sliced], demand("j", ask(count=2))) == {"n0": ["a whole GPU@0"]}


def test_a_set_is_not_begun_with_a_larger_instance_that_has_no_second():
    cards = site({0: "4g.40gb", 4: "2g.20gb"}, held=[(0, 0)])
    two = replace(at_least(10), count=2)
    assert made([cards], demand("j", two)) == {"n0": ["1g.20gb@4", "1g.20gb@6"]}


@pytest.mark.parametrize(
    ("request_", "config", "said"),
    [
        (
            ask(rule("mig", "=", "true")),
            {},
            'change device "nvidia/gpu" to device "nvidia/gpu-mig"',
        ),
        (SMALL, {"mig_device_type": "gpu"}, 'to device "nvidia/gpu"'),
        (SMALL, {"share": [{"replicas": 2}]}, 'to device "nvidia/gpu-shared"'),
        (SMALL, {"mig_on_demand": [{"profiles": ["3g.40gb"]}]}, "see mig_on_demand.profiles"),
        (SMALL, {"mig_on_demand": [{"profiles": ["3g.40gb", "1g.1gb"]}]}, "no profile 1g.1gb"),
    ],
)
def test_a_job_that_the_config_rules_out_is_told_so(request_, config, said):
    (note,) = plan([site(None, **config)], [demand("j", request_)], PlannerMemory(), 0).notes
    assert note.state is State.UNSUITED
    assert said in str(note)


def test_a_job_that_only_avoids_a_device_is_served():
    rules = (*SMALL.constraints, Constraint("${device.ids}", "!=", "MIG-bad"))
    assert made([site(None)], demand("j", replace(SMALL, constraints=rules))) == {
        "n0": ["1g.10gb@6"]
    }


def test_an_instance_that_was_handed_out_by_index_is_not_renumbered_after_a_change_of_config():
    card = gpu("GPU-0", layout={4: "3g.40gb"})
    before = Observed(handovers={"MIG-GPU-0-4": LastReservation(0, "3g.40gb", "0:0")})
    assert report([card], stored=before).models[0].renumbers
    assert not report([card]).models[0].renumbers


def test_with_indexes_handed_out_only_idle_cards_change():
    cards = site({0: "3g.40gb"}, {0: "3g.40gb"}, held=[(0, 0)], device_id_strategy="index")
    assert list(made([cards], demand("j", SMALL))) == ["n1"]
    card, model = cards.report.cards[0], cards.report.models[0]
    change = change_for(
        gpu("GPU-n0", layout={0: "3g.40gb"}), card, model, CardOrder(make=(CardDevice(1, 6),))
    )
    assert change.leaving == {"MIG-GPU-n0-0"}


def test_a_card_in_a_vm_works_within_its_mode():
    def in_vm(layout):
        card = gpu("GPU-n0", 0, "a100", layout, vitals=Vitals(passed_through=True))
        return [host("n", report=report([card], mig_device_type="gpu"))]

    assert made(in_vm(None), demand("j", ask(rule("mig", "=", "true")))) == {}
    assert made(in_vm({}), demand("j", WHOLE_GPU)) == {"n0": ["7g.40gb@0"]}
    assert made(in_vm({}), demand("j", ask(rule("mig", "=", "false")))) == {}


def test_a_layout_from_node_meta_is_left_alone():
    intent = Intent(meta_layouts={"gpu.mig.layout": "off"})
    sites = [host("n", report=report([gpu("GPU-n0")], intent, mig_from_meta=True))]
    planned = plan(sites, [demand("j", SMALL)], PlannerMemory(), 0)
    assert planned.orders == {}
    assert "node meta" in sites[0].report.cards[0].limit


@pytest.mark.parametrize(
    "order",
    [
        CardOrder(make=(CardDevice(99, 0),)),  # no such form
        CardOrder(make=(CardDevice(1, 7),)),  # no such start
        CardOrder(make=(CardDevice(1, 1),)),  # on an instance that is not removed
        CardOrder(make=(CardDevice(2, 6),)),  # a profile that the config does not allow
        CardOrder(make=(CardDevice(0, 0),)),  # whole, beside an instance
        CardOrder(
            remove=(CardDevice(1, 0, "MIG-GPU-n0-0"),)
        ),  # that UUID is another profile's by now
    ],
)
def test_a_node_ignores_an_order_that_does_not_fit(order):
    card = gpu("GPU-n0", layout={0: "3g.40gb"})
    own = report([card])
    assert change_for(card, own.cards[0], own.models[0], order) is None


def test_a_report_that_points_past_its_tables_is_not_read():
    text = msgspec.json.encode(report([gpu("GPU-0")]))
    assert msgspec.json.decode(text, type=NodeReport) == report([gpu("GPU-0")])
    for old, new in (
        (b'"model":0', b'"model":1'),
        (b"[[0,0,", b"[[8,0,"),
        (b'"size":1,', b'"size":999,'),
    ):
        with pytest.raises(msgspec.ValidationError):
            msgspec.json.decode(text.replace(old, new), type=NodeReport)


def test_tasks_that_run_at_different_times_share_their_amounts():
    def task(name, cpu, **lifecycle):
        resources = {"CPU": cpu, "MemoryMB": 10, "Devices": [{"Name": "nvidia/gpu"}]}
        return {"Name": name, "Driver": "exec", "Resources": resources, "Lifecycle": lifecycle}

    tasks = [task("main", 100), task("init", 500, Hook="prestart")]
    tasks += [task("proxy", 7, Hook="prestart", Sidecar=True), task("end", 50, Hook="poststop")]
    spec = {"ID": "j", "Namespace": "n", "TaskGroups": [{"Name": "g", "Tasks": tasks}]}
    assert [each.amounts for each in translated(spec).groups] == [Amounts(507, 20, 300)]
    system = demand("j", SMALL, kind="system")
    assert made([site(None)], system) == {}


def test_a_pass_keeps_no_copy_of_a_model_that_it_has_seen_before():
    made([site({})], demand("first", SMALL))
    fresh = site({5: "1g.10gb"}, held=[(0, 5)])
    (model,) = fresh.report.models
    references = sys.getrefcount(model)
    assert made([fresh], demand("second", at_least(17.5)))
    assert sys.getrefcount(model) == references


@pytest.mark.parametrize(("count", "is_advised"), [(7, True), (8, False)])
def test_another_type_is_advised_only_if_a_node_could_then_meet_the_request(count, is_advised):
    wanted = demand("j", replace(SMALL, name="nvidia/gpu", count=count))
    (note,) = plan([site(None, held=[(0, 0)])], [wanted], PlannerMemory(), 0).notes
    assert ("nvidia/gpu-mig" in note.fix) is is_advised
