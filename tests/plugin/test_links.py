"""Links, NUMA nodes and cliques, as they are read through the binding."""

import json

import pytest
from support.gpus import set_machine
from support.manual import PAGE_WIDTH, assert_shown
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


def members(plugin, gpus):
    uuids = [card.uuid for card in gpus.read().cards]
    whole = [group for group in plugin.groups().values() if group.devices[0].id in uuids]
    return sorted([uuids.index(each.id) for each in group.devices] for group in whole)


def described():
    return json.loads(nomad_gpu("topology", "--json").stdout)["gpus"]


@pytest.mark.parametrize("driver", ["470.256.02", "580.95.05"])
@pytest.mark.parametrize(
    ("board", "expected"),
    [
        ("pairs", [[0, 1], [2, 3]]),
        ("hgx", [list(range(8))]),
        ("dgx1", [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_each_board_is_grouped_by_its_fully_linked_sets(simulate, launch, board, expected, driver):
    gpus = simulate(board)
    set_machine(gpus, driver_version=driver)
    plugin = launch(gpus, group_by="nvlink")
    assert members(plugin, gpus) == expected
    assert all(group.attributes["nvlink"].bool_val for group in plugin.groups().values())


def test_sleep_mig_mode_and_a_restart_regroup_nothing(simulate, launch):
    gpus = simulate("pairs")
    plugin = launch(gpus, group_by="nvlink")
    names = set(plugin.groups())
    gpus.change(0, link_state=2)
    gpus.partition(2, {0: "7g.80gb"})
    wait_until("the instance", lambda: len(plugin.groups()) == 3)
    assert not any(plugin.was_ever_unhealthy(gpus.uuid(index)) for index in (0, 1, 3))
    plugin.close()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))

    plugin = launch(gpus, group_by="nvlink")
    assert names < set(plugin.groups())
    assert members(plugin, gpus) == [[0, 1], [3]]
    assert all(plugin.groups()[name].attributes["nvlink"].bool_val for name in names)
    assert [gpu["peers"][0]["up"] for gpu in described()] == [True, True, False, False]


def test_the_clique_is_published_only_once_the_fabric_has_the_gpu(simulate, launch):
    gpus, cluster = simulate("h100", "h200", "b200"), "0a00c3d4-0000-4000-8000-0123456789ab"
    gpus.change(0, cluster_uuid=cluster, clique=7, numa_node=70)
    gpus.change(1, cluster_uuid=cluster, clique=7, fabric_state=2)
    (gpus.root / f"sys/bus/pci/devices/{gpus.read().cards[0].address}.0/numa_node").unlink()
    found = {name: group.attributes for name, group in launch(gpus).groups().items()}
    assert [name for name, each in found.items() if "clique" in each] == ["NVIDIA H100 80GB HBM3"]
    assert found["NVIDIA H100 80GB HBM3"]["clique"].string_val == f"{cluster}.7"
    assert found["NVIDIA H100 80GB HBM3"]["numa_node"].int_val == 70
    assert "numa_node" not in found["NVIDIA B200"]


@pytest.mark.parametrize(("board", "peers"), [("pairs", 0), ("hgx", 7)])
def test_a_link_whose_far_end_is_hidden_is_not_guessed_at(simulate, board, peers):
    set_machine(simulate(board), hides_far_ends=True)
    assert {len(gpu["peers"]) for gpu in described()} == {peers}


@pytest.mark.parametrize("code", [Code.NOT_SUPPORTED, Code.UNKNOWN, Code.NO_PERMISSION])
def test_a_gpu_serves_although_every_query_about_its_place_fails(simulate, launch, code):
    gpus = simulate("pairs")
    queries = "FieldValues NvLinkState NvLinkRemotePciInfo_v2 MemoryAffinity GpuFabricInfoV"
    for index in range(4):
        gpus.change(index, errors={f"nvmlDeviceGet{query}": code for query in queries.split()})
    plugin = launch(gpus, group_by="nvlink")
    assert members(plugin, gpus) == [[0, 1, 2, 3]]
    assert len(plugin.healthy()) == 4


def test_topology_draws_bridged_pairs_as_the_manual_shows(simulate, config_file):
    simulate("pairs")
    config_file(group_by="nvlink")
    result = nomad_gpu("topology", env=PAGE_WIDTH)
    assert_shown("docs/topology.md", "nomad-gpu topology", result.stdout + result.stderr)


def test_topology_draws_the_published_matrix_of_a_dgx_1(simulate):
    simulate("dgx1")
    result = nomad_gpu("topology", env={"COLUMNS": "120"})
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert rows[1] == "0 . NV1 NV1 NV2 NV2 SYS SYS SYS 0 0 0-19,40-59 Tesla V100-SXM2-32GB"
    assert rows[7] == "6 SYS SYS NV1 SYS NV1 NV2 . NV2 4 1 20-39,60-79 Tesla V100-SXM2-32GB"
    assert 'set group_by = "nvlink"' in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("board", "group_by", "results"),
    [
        ("pairs", "model", ["warn"]),
        ("pairs", "nvlink", ["ok"]),
        ("hgx", "model", ["ok"]),
        ("l4", "model", []),
    ],
)
def test_doctor_suggests_it_only_for_partly_linked_cards(
    simulate, config_file, board, group_by, results
):
    simulate(board)
    config_file(group_by=group_by)
    checks = json.loads(nomad_gpu("doctor", "--json", status=None).stdout)["checks"]
    assert [check["result"] for check in checks if check["name"] == "links"] == results


@pytest.mark.parametrize("columns", ["40", "80"])
def test_topology_loses_nothing_on_a_narrow_terminal(simulate, columns):
    simulate("hgx")
    said = nomad_gpu("topology", env={"COLUMNS": columns}).stdout
    assert (said.count("SW18"), said.count("0-55,112-167")) == (8 * 7 + 1, 4)
