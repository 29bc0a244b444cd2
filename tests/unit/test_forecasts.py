"""Where replacements would go. tests/e2e/test_full_cluster.py checks that Nomad agrees."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.job import Ask, Constraint, DeviceRequest, Job, Task, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.forecast import Destination, forecast
from nomad_gpu.core.allocations import Allocation, Amounts
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.errors import Problem

ELSEWHERE, NEW_LAYOUT, NOWHERE, UNKNOWN = Destination


def host(name, *devices, **more):
    """A node with one free device for each model or MIG profile named."""
    pools = []
    for kind, count in Counter(devices).items():
        slots = tuple(DeviceId(f"{name}-{kind}-{n}", pci_bus_id="07") for n in range(count))
        attributes = {"mig_profile": Attribute(kind)} if "g." in kind else {}
        pools.append(DeviceGroup(name, "gpu", kind, attributes, slots))
    facts = {"node.unique.id": name, "node.datacenter": "dc1", "node.pool": "default"}
    usual = {
        "drivers": frozenset(["docker"]),
        "attributes": facts,
        "amounts": Amounts(1000, 1000, 1000),
    }
    return Node(name, tuple(pools), **usual | more)


def mover(name, wants="gpu", kind="service", number=0, count=1, rules=(), **needs):
    request = DeviceRequest(wants if wants == "gpu" else f"nvidia/gpu/{wants}", count)
    group = TaskGroup(
        "g", 1, (Task("t", "docker", (request,)),), rules, (), Amounts(1, 400, 1), **needs
    )
    allocation = Allocation(
        f"{name}{number}", "default", name, "g", name, kind, node="here", amounts=Amounts(1, 400, 1)
    )
    job = Job(name, "default", kind, ("*",), "default", (group,))
    return Ask(job, group, 1, (allocation,))


def tenant(name="other", **more):
    return (Allocation("tenant", "default", name, "g", name, **more),)


def look(movers, *hosts, future=None, here=None, queue=()):
    return forecast(movers, [here or host("here"), *hosts], future, queue)


def destinations(*arguments, **more):
    return [each.destination for each in look(*arguments, **more)]


def test_a_free_device_comes_before_the_new_layout_and_is_given_out_once():
    web = [mover("web", number=n) for n in range(3)]
    found = destinations(web, host("b", "L4"), future=host("here", "1g.5gb"))
    assert found == [ELSEWHERE, NEW_LAYOUT, NOWHERE]


@pytest.mark.parametrize(
    ("moving", "node", "why"),
    [
        ({}, {"closed": "is draining"}, "is draining"),
        ({}, {"drivers": frozenset()}, "no working docker driver"),
        ({}, {"allocations": tenant(amounts=Amounts(0, 700, 0))}, "too little memory"),
        ({"rules": (Constraint("${meta.rack}", "=", "7"),)}, {}, "fails the constraint"),
        ({"ports": frozenset([80])}, {"allocations": tenant(ports=frozenset([80]))}, "port 80"),
        ({"volumes": frozenset(["models"])}, {}, 'no host volume "models"'),
        ({"apart_from": frozenset("g")}, {"allocations": tenant("web")}, "distinct_hosts"),
    ],
)
def test_a_free_device_is_no_place_if_its_node_lacks_something_else(moving, node, why):
    (found,) = look([mover("web", **moving)], host("b", "L4", **node))
    assert found.destination is NOWHERE
    assert why in found.why


def test_replacements_use_up_memory_and_ports_too():
    three = host("b", "L4", "L4", "L4")
    assert destinations([mover("web", number=n) for n in range(3)], three)[1:] == [
        ELSEWHERE,
        NOWHERE,
    ]
    fixed = [mover("web", number=n, ports=frozenset([80])) for n in range(2)]
    assert destinations(fixed, three) == [ELSEWHERE, NOWHERE]


def test_a_need_that_cannot_be_checked_is_trusted_only_on_its_own_node():
    web = [mover("web", unchecked="a CSI volume")]
    assert destinations(web, host("b", "L4")) == [UNKNOWN]
    assert destinations(web, host("b", "L4"), future=host("here", "1g.5gb")) == [NEW_LAYOUT]


def test_a_system_job_stays_on_its_node_and_sysbatch_is_never_replaced():
    movers = [mover(kind, kind=kind) for kind in ("system", "sysbatch")]
    assert destinations(movers, host("b", "L4", "L4")) == [NOWHERE, NOWHERE]
    assert destinations(movers, future=host("here", "1g.5gb", "1g.5gb")) == [NEW_LAYOUT, NOWHERE]


def test_a_place_on_the_new_layout_is_not_promised_if_another_mover_could_take_it():
    future = host("here", "1g.5gb", "3g.20gb")
    assert destinations([mover("any"), mover("big", "3g.20gb")], future=future) == [
        NEW_LAYOUT,
        UNKNOWN,
    ]
    exact = [mover("small", "1g.5gb"), mover("big", "3g.20gb")]
    assert destinations(exact, future=future) == [NEW_LAYOUT, NEW_LAYOUT]


@pytest.mark.parametrize(
    ("name", "wants", "queued", "destination"),
    [
        ("train", "gpu", 1, NEW_LAYOUT),
        ("train", "gpu", 10**6, UNKNOWN),
        ("train", "L4", 5, NEW_LAYOUT),
        ("web", "gpu", 5, NEW_LAYOUT),
    ],
)
def test_nor_if_a_job_that_waits_could_take_it(name, wants, queued, destination):
    waits = mover(name, wants)
    queue = [Ask(waits.job, waits.group, queued)]
    future = host("here", "3g.20gb", "3g.20gb")
    assert destinations([mover("web")], future=future, queue=queue) == [destination]


def test_a_device_that_a_mover_keeps_until_it_goes_is_free_only_for_itself():
    web, train = mover("web"), mover("train", kind="batch")
    (pool,) = host("here", "L4").device_groups
    held = replace(pool, ids=(replace(pool.ids[0], holder=train.replaces[0]),))
    here = replace(host("here"), device_groups=(held,))
    assert destinations([web, train], here=here) == [NOWHERE, ELSEWHERE]


def test_a_move_within_a_node_takes_no_more_of_its_memory():
    web = [mover("web", number=n) for n in range(2)]
    here = host("here", "L4", "L4", allocations=tuple(each.replaces[0] for each in web))
    assert destinations(web, here=here) == [ELSEWHERE, ELSEWHERE]


def test_a_service_has_the_first_claim_before_batch():
    movers = [mover("train", kind="batch"), mover("web")]
    assert destinations(movers, host("b", "L4")) == [NOWHERE, ELSEWHERE]
    assert destinations(movers, future=host("here", "1g.5gb")) == [NOWHERE, NEW_LAYOUT]


def test_only_a_request_for_several_gpus_is_warned_of_slices_of_one_card():
    future = host("here", "3g.20gb", "3g.20gb")
    assert "slices of one card" in look([mover("two", count=2)], future=future)[0].warning
    assert not look([mover("one")], future=future)[0].warning
    (pool,) = future.device_groups
    apart = replace(pool, ids=tuple(replace(s, pci_bus_id=s.id) for s in pool.ids))
    assert not look([mover("two", count=2)], future=replace(future, device_groups=(apart,)))[
        0
    ].warning


def test_no_node_is_ever_promised_more_devices_than_it_has_free():
    chance, kinds, plenty = (
        random.Random(12),
        ["L4", "1g.5gb", "3g.20gb"],
        Amounts(10**6, 10**6, 99),
    )
    for _ in range(300):
        nodes = [
            host(name, *chance.choices(kinds, k=chance.randint(0, 4)), amounts=plenty)
            for name in ("here", "b", "c")
        ]
        movers = [
            mover(f"job{n}", chance.choice(["gpu", *kinds]), count=chance.randint(1, 2))
            for n in range(chance.randint(1, 8))
        ]
        promised = Counter()
        for each, found in zip(movers, look(movers, *nodes[1:], future=nodes[0]), strict=True):
            if found.has_place:
                promised[found.node.name] += each.group.requests[0].count
        assert all(
            promised[n.name] <= sum(len(pool.ids) for pool in n.device_groups) for n in nodes
        )


def test_a_service_with_one_try_gets_the_free_device_first_and_never_the_new_layout():
    failed = Problem("its deployment has failed", "revert it")
    able, *web = mover("able"), *(mover("web", number=n) for n in range(2))
    movers = [able, *(replace(each, deployment_problem=failed) for each in web)]
    found = look(movers, host("b", "L4"), future=host("here", "1g.5gb", "1g.5gb"))
    assert [each.destination for each in found] == [NEW_LAYOUT, ELSEWHERE, NOWHERE]
    assert found[2].why.endswith(str(failed))

    # A replacement that already waits will take the device before anything else is stopped.
    movers[0] = replace(able, replaces=(replace(able.replaces[0], moved=True),))
    assert destinations(movers, host("b", "L4")) == [ELSEWHERE, NOWHERE, NOWHERE]
