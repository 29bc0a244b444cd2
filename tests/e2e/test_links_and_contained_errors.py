"""Dead links, unregistered fabrics and contained errors under real Nomad."""

import pytest
from support.cluster import device, granted, job, only, rule
from support.gpus import needs_hiding, set_machine

from nomad_gpu.nvidia.mps_control import Daemon
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store

LINKED = rule("nvlink", "=", "true")
QUARTERS = {0: "1g.20gb", 2: "1g.20gb", 4: "1g.20gb"}


def uuids(node, *but):
    return {card.uuid for index, card in enumerate(node.gpus.read().cards) if index not in but}


@pytest.mark.long
def test_links_and_fabrics_take_out_only_the_gpus_that_would_fail(cluster):
    board = cluster.node("hgx", start=False, health={"on_fault": "evict"})
    board.gpus.change(7, link_state=0)
    machine, guest = (cluster.node("h200", start=False) for _ in range(2))
    set_machine(guest.gpus, cuda_needs_fabric=False)
    for node in (machine, guest):
        node.gpus.change(0, fabric_state=2)
    for node in (guest, machine, board):
        cluster.start_client(node)
    (web,) = cluster.run(job("web", device(only(board.gpus.uuid(0)))))

    cluster.wait_for_status(machine, "so CUDA cannot start")
    cluster.wait_for_log(guest, "CUDA starts, but may not use NVLink")
    cluster.wait_for_healthy(machine, [])
    assert cluster.healthy(guest) == uuids(guest)
    machine.gpus.change(0, fabric_state=3)

    # A cordon frees the others before the links' time to train is over, and the fault after it.
    cluster.command(board, "cordon", "7")
    wait_until("the others", lambda: cluster.can_place(job("probe", device(LINKED, count=6))))
    cluster.wait_for_log(board, "all of its NVLinks are down")
    cluster.command(board, "uncordon", "7")

    board.gpus.change(0, link_state=0)
    board.gpus.change(1, fabric_summary=2)
    board.gpus.xid(2, 149, text="NETIR_LINK_EVT  Fatal   XC0 i0 Link 01")
    board.gpus.xid(3, 169)
    board.gpus.xid(4, 145, text="RLW_REMAP Nonfatal XC0 i0 Link 02")
    board.gpus.change(5, dead_links=2, recovery_action=5)
    cluster.wait_for_healthy(board, uuids(board, 0, 1, 2, 3, 7))
    cluster.wait_for_log(board, "2 of 18 NVLinks are down between GPU 5 and the switches")
    (linked,) = cluster.run(job("linked", device(LINKED, rule("numa_node", "=", "1"), count=3)))
    assert set(granted(linked)) == uuids(board, 0, 1, 2, 3, 7)

    board.gpus.change(0, link_state=1)
    cluster.wait_for_healthy(board, uuids(board, 1, 2, 3, 7))
    cluster.wait_for_healthy(machine, uuids(machine))
    assert cluster.untouched(web)
    assert not cluster.history(guest, "fault")


@needs_hiding
def test_a_contained_error_lets_work_finish_and_a_worse_one_does_not(cluster):
    node = cluster.node(*["h100"] * 3, mig={0: QUARTERS}, health={"on_fault": "repair"})
    gpus, instances = node.gpus, node.gpus.mig_uuids(0)
    places = {"near": instances[1], "worse": gpus.uuid(1), "clock": gpus.uuid(2)}
    running = {name: cluster.run(job(name, device(only(at))))[0] for name, at in places.items()}
    for allocation in running.values():
        cluster.on_gpu(allocation)
    gpus.contain_memory_error(0, slot=0)
    gpus.contain_memory_error(1)
    cluster.wait_for_log(node, "the repair of GPU 0 waits for near")

    # With no recovery action, this later error stops its job once the wait for one is over.
    gpus.xid(2, 48)
    wait_until("the stop", lambda: not cluster.untouched(running["clock"]))
    assert cluster.untouched(running["near"])
    assert cluster.untouched(running["worse"])
    assert cluster.healthy(node).isdisjoint([*instances, gpus.uuid(1)])

    gpus.change(1, recovery_action=1)
    wait_until("the stop", lambda: not cluster.untouched(running["worse"]))
    assert cluster.untouched(running["near"])
    assert gpus.read().cards[0].resets == 0
    cluster.stop("near")
    cluster.wait_for_healthy(node, [*instances, gpus.uuid(1), gpus.uuid(2)])
    assert [card.resets for card in gpus.read().cards] == [1, 1, 1]
    assert len(cluster.history(node, "stop")) == 2


@needs_hiding
def test_a_holder_between_two_processes_keeps_its_gpu_after_a_contained_error(cluster):
    share = [{"match": ["0"], "replicas": 2, "mps": True}]
    node = cluster.node(*["h100"] * 3, share=share, health={"on_fault": "repair"})
    gpus, daemon = node.gpus, Daemon(str(node.folder / "state"), node.gpus.uuid(0))
    holders = cluster.run(job("shared", device(name="nvidia/gpu-shared")))
    holders += cluster.run(job("whole", device(only(gpus.uuid(1)))))
    gpus.contain_memory_error(0)
    gpus.contain_memory_error(1)
    cluster.wait_for_log(node, "the repair of GPU 1 waits for whole")

    gpus.contain_memory_error(2)  # which nobody holds
    wait_until("its repair", lambda: cluster.history(node, "repair"))
    assert daemon.is_running()
    assert not any(card.closed for card in Store(node.folder / "state").read_observed().cards[:2])
    assert all(map(cluster.untouched, holders))
    assert [card.resets for card in gpus.read().cards] == [0, 0, 1]

    cluster.stop("shared")
    cluster.stop("whole")
    cluster.wait_for_healthy(node, cluster.instances(node))
    assert [card.resets for card in gpus.read().cards] == [1, 1, 1]
