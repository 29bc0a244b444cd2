"""What `run` asks Nomad for, and what it refuses."""

from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.planning import gpu, host, limits_of
from support.processes import nomad_gpu

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.run.choice import choose, choose_again
from nomad_gpu.cluster.run.job_file import job_file
from nomad_gpu.cluster.run.sources import is_model
from nomad_gpu.cluster.run.wish import Port, Volume, Wish
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.matching import matching
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation, Amounts, Grant
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.offers.summary import summarize
from nomad_gpu.core.on_demand.reporting import report_of
from nomad_gpu.core.records import Intent, Observed, OnDemand
from nomad_gpu.core.sized_types import is_label
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Scan
from nomad_gpu.text import parse_mebibytes

SMALL_AND_HALF = {0: "1g.10gb", 4: "3g.40gb"}
UNITS, REPLICAS = {"match": ["*"], "memory_unit": "1GiB"}, {"match": ["*"], "replicas": 4}
DRIVERS = frozenset(["docker", "podman", "exec"])


def node(name, *cards, has_api=True, **config):
    """An idle node. Each card is a simulated model, or one with its MIG layout."""
    cards = [card if isinstance(card, tuple) else (card, None) for card in cards]
    gpus = [
        gpu(f"GPU-{name}{n}", n, kind, layout, pci_bus_id=f"0000:0{n}:00.0")
        for n, (kind, layout) in enumerate(cards)
    ]
    config, intent = parse_config(config), Intent()
    owned = OnDemand(frozenset(each.uuid for each in gpus if config.has_on_demand))
    seen = advance(Observed(on_demand=owned), intent, News(Scan(tuple(gpus))), config, 0.0).observed
    inventory = build_inventory(seen, config, intent)
    groups = []
    for group in inventory.groups:
        ids = tuple(DeviceId(o.id, pci_bus_id=o.device.gpu.pci_bus_id) for o in group.offers)
        groups.append(DeviceGroup(name, group.type, group.name, group.attributes, ids))
    report = None
    if config.has_on_demand:
        report = report_of(seen, intent, inventory, config, limits_of(gpus), "life")
    summary = summarize(seen, intent, inventory, config, (), 0, has_api)
    bare = host(name, (), groups, Amounts(70_000, 70_000, 10**6), report)
    return replace(bare, summary_text=summary, drivers=DRIVERS, core_mhz=2000)


def busy(before, text="", kind="batch", **more):
    """The node with a job on every id of the groups that have that text in their names."""
    groups = [group for group in before.device_groups if text in group.name]
    grants = tuple(Grant(g.type, g.name, each.id) for g in groups for each in g.ids)
    holder = Allocation(text, "default", "j", "g", "j.g[0]", kind, grants, node=before.id, **more)
    return before.running([*before.allocations, holder])


def could_get(nodes, **flags):
    """The hardware of every device group from which Nomad could fill the chosen request."""
    request = choose(Wish(**flags), nodes).request
    groups = matching([group for each in nodes for group in each.device_groups], request)
    return {group.profile or group.model.split()[1] for group in groups}


def asked(nodes, **flags):
    request = choose(Wish(**flags), nodes).request
    return request.name, request.count


FIXED = node("fixed", "l40s", ("h100", SMALL_AND_HALF))
MADE = node("made", "h100", mig_on_demand=[{}])


def test_the_smallest_free_device_is_taken_and_no_card_while_a_part_will_come_free():
    assert could_get([FIXED], memory="10GB") == {"1g.10gb"}
    assert could_get([busy(FIXED, "1g")], memory="10GB") == {"1g.10gb", "3g.40gb"}
    assert could_get([busy(FIXED, "MIG")], memory="10GB") == {"1g.10gb", "3g.40gb"}
    assert "L40S" in could_get([busy(FIXED, "MIG", "service")], memory="10GB")
    assert could_get([FIXED], memory="40GB") == {"3g.40gb"}
    assert "L40S" in could_get([busy(FIXED, "MIG")], memory="40GB")  # it is of the right size


def test_among_plain_gpus_it_takes_the_smallest_that_is_free_or_waits_for_any():
    plain = node("plain", "l4", "h100")
    assert could_get([plain], memory="10GB") == {"L4"}
    assert could_get([busy(plain, "L4")], memory="10GB") == {"L4", "H100"}
    assert could_get([busy(plain)], memory="10GB") == {"L4", "H100"}
    assert could_get([plain], memory="30GB") == {"H100"}


def test_a_device_is_made_unless_one_of_the_right_size_is_free():
    assert asked([MADE], memory="10GB") == ("nvidia/10GB@default", 1)
    assert could_get([MADE, FIXED], memory="10GB") == {"1g.10gb"}
    assert asked([MADE, busy(FIXED, "1g")], memory="10GB") == ("nvidia/10GB@default", 1)
    assert asked([busy(MADE), busy(FIXED)], memory="10GB") == ("nvidia/10GB@default", 1)
    assert asked([busy(MADE, kind="service"), busy(FIXED)], memory="10GB") == ("nvidia/gpu", 1)
    assert asked([MADE], memory="80GB") == ("nvidia/gpu", 1)  # which is on offer already
    cut = node("cut", "l4", share=[UNITS | {"on_demand": True}])
    assert asked([cut], memory="4GB") == ("nvidia/4GB@default", 1)


@pytest.mark.parametrize(
    ("flags", "size"), [({}, "gpu"), ({"gpus": 1}, "gpu"), ({"memory": "20GB"}, "20GB")]
)
def test_teams_and_priorities_wait_for_on_demand_cards_under_labels_of_their_own(flags, size):
    def name(nodes, **more):
        return asked(nodes, namespace="ml", **flags, **more)[0]

    assert name([busy(MADE)]) == name([MADE], only_print=True) == f"nvidia/{size}@ml"
    assert name([busy(MADE)], priority=80) == f"nvidia/{size}@ml.p80"
    assert name([MADE], has_gpu_limit=True) == f"nvidia/{size}@ml"  # or the limit would not hold


def test_a_whole_gpu_has_no_label_if_one_is_free_or_a_fixed_one_would_suit():
    plain, wish = node("plain", "l4"), Wish()
    assert asked([MADE]) == asked([busy(MADE), busy(plain)]) == ("nvidia/gpu", 1)
    assert asked([busy(MADE), busy(plain)], model="h100") == ("nvidia/gpu@default", 1)
    assert asked([plain], has_gpu_limit=True) == ("nvidia/gpu", 1)
    too_late = choose_again(wish, choose(wish, [MADE]), [busy(MADE)])
    assert too_late.request.name == "nvidia/gpu@default"


def test_a_long_namespace_leaves_room_for_the_priority_in_a_label():
    label = Wish(namespace="n" * 128, priority=32766).label
    assert is_label(label) and label.endswith("n.p32766")


def test_a_node_of_an_older_release_is_asked_for_what_it_can_make():
    models = tuple(msgspec.structs.replace(m, takes_names=False) for m in MADE.report.models)
    older = replace(MADE, report=msgspec.structs.replace(MADE.report, models=models))
    assert asked([older], memory="10GB") == ("nvidia/gpu-mig", 1)


def test_shares_are_counted_in_their_own_way():
    units, replicas = node("u", "l4", share=[UNITS]), node("r", "l40s", share=[REPLICAS])
    assert asked([units, replicas], memory="4GB") == ("nvidia/gpu-memory", 4)
    assert asked([busy(units), replicas], memory="4GB") == ("nvidia/gpu-shared", 1)


def test_whole_gpus_are_whole_and_the_default_is_the_largest_device_where_none_is():
    assert could_get([FIXED]) == could_get([FIXED], gpus=1) == {"L40S"}
    assert could_get([node("parts", ("h100", SMALL_AND_HALF))]) == {"3g.40gb"}
    assert asked([node("pair", "l4", "l4")], gpus=2) == ("nvidia/gpu", 2)


@pytest.mark.parametrize(
    ("glob", "model", "matches"),
    [
        ("l4", "NVIDIA L4", True),
        ("l4", "NVIDIA L40S", False),
        ("L4*", "NVIDIA L40S", True),
        ("a10", "NVIDIA A100-SXM4-40GB", False),
        ("a100*40gb", "NVIDIA A100-SXM4-40GB", True),
        ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB", True),
        ("*H100*", "NVIDIA H100 80GB HBM3", True),
        ("[a-h]100", "NVIDIA H100 80GB HBM3", True),
    ],
)
def test_a_model_is_matched_by_whole_words(glob, model, matches):
    assert is_model(glob, model) == matches


def test_a_model_and_an_idle_limit_keep_the_job_off_other_cards():
    assert could_get([FIXED], memory="10GB", model="l40s") == {"L40S"}
    both = [node("old", ("a100", {0: "2g.10gb"})), FIXED]
    assert could_get(both, memory="10GB") == {"2g.10gb", "1g.10gb"}
    assert could_get(both, memory="10GB", idle_limit="1h") == {"1g.10gb"}


def test_cpu_and_memory_are_in_proportion_and_yield_before_the_job_would_wait():
    def amounts(nodes, **flags):
        choice = choose(Wish(**flags), nodes)
        return choice.cpu_mhz, choice.ram_mib

    assert amounts([FIXED]) == (28_000, 28_000)
    assert amounts([FIXED], memory="10GB") == pytest.approx((4000, 4000), abs=1)
    assert amounts([node("pair", "l4", "l4")], gpus=2) == (56_000, 56_000)
    assert amounts([FIXED], cores=2, ram_mib=100) == (0, 100)
    assert amounts([busy(FIXED, "MIG", amounts=Amounts(0, 50_000))]) == (14_000, 14_000)


def test_a_job_with_limits_is_kept_to_the_nodes_that_keep_them():
    nodes = [node("a", "l4", has_api=False), node("b", "l4")]
    wish = Wish(time="1h")
    assert Draft(nodes).place(choose(wish, nodes).ask(wish)).found[0].node.name == "b"
    assert choose(Wish(), nodes).constraints == ()


def test_a_job_with_a_host_volume_is_kept_off_mps():
    def with_volume(before):
        return replace(before, volumes=frozenset(["sets"]))

    volumes = (Volume("sets", "/d"),)
    under_mps = with_volume(node("m", "l4", share=[UNITS | {"mps": True}]))
    plain = with_volume(node("p", "l40s", share=[UNITS]))
    assert could_get([under_mps, plain], memory="4GB") == {"L4", "L40S"}
    assert could_get([under_mps, plain], memory="4GB", volumes=volumes) == {"L40S"}
    cut = with_volume(node("cut", "l4", share=[UNITS | {"mps": True, "on_demand": True}]))
    assert asked([cut], memory="4GB", volumes=volumes) == ("nvidia/gpu", 1)
    with pytest.raises(RefusedError, match="under MPS cannot mount a host volume"):
        choose(Wish(memory="4GB", volumes=volumes), [under_mps])


def test_a_share_under_mps_is_large_enough_to_start_cuda():
    share = {"match": ["*"], "memory_unit": "256MiB", "mps": True}
    assert asked([node("m", "l4", share=[share])], memory="100MB") == ("nvidia/gpu-memory", 2)


def test_a_printed_job_does_not_depend_on_what_is_free_and_names_no_node():
    def printed(nodes, **flags):
        wish = Wish(("true",), only_print=True, **flags)
        return job_file(wish, choose(wish, nodes), "job", "ann")

    crowded = busy(FIXED, "MIG", "service", amounts=Amounts(0, 68_000))
    assert printed([FIXED], memory="10GB") == printed([crowded], memory="10GB")
    assert 'device "nvidia/10GB@default" {}' in printed([MADE, FIXED], memory="10GB")
    assert '"<="' not in printed([node("plain", "l4", "h100")], memory="10GB")

    groups = node("theirs", "l4").device_groups
    groups = [replace(g, attributes={"memory": g.attributes["memory"]}) for g in groups]
    theirs, ours = host("theirs", (), groups), node("ours", "l40s")
    assert could_get([theirs, ours], memory="10GB") == {"L40S"}
    assert "node.unique" not in printed([theirs, ours], memory="10GB")

    nodes = [node("a", "h100", mig_on_demand=[{}], cdi=True), node("b", "l4")]
    flags = {"memory": "10GB", "driver": "podman", "image": "i"}
    assert "node.unique" not in printed(nodes, **flags)
    assert Draft(nodes).place(choose(Wish(**flags), nodes).ask(Wish(**flags))).found
    assert could_get(nodes, driver="podman", image="i") == {"H100"}


def test_a_waiting_job_asks_for_something_else_only_if_that_helps():
    wish = Wish(memory="10GB")

    def then(before, after, **more):
        choice = choose_again(wish, choose(wish, before), after, **more)
        return choice and choice.request.name

    taken, full = busy(FIXED, "1g"), [busy(MADE), busy(FIXED)]
    assert then([MADE, FIXED], [MADE, FIXED]) is None  # Nomad is about to place it
    assert then([MADE, FIXED], [MADE, taken]) == "nvidia/10GB@default"  # another job has come first
    assert then([MADE, FIXED], full) == "nvidia/10GB@default"  # it waits as a later job would
    assert then([MADE, taken], [MADE, FIXED]) is None  # its device is being made
    assert then([MADE, taken], [MADE, taken], may_make=False) == "nvidia/gpu"  # the larger one
    assert then([MADE, full[1]], [MADE, full[1]], may_make=False) is None
    assert then(full, full) is None
    assert then(full, [busy(MADE), FIXED]) == "nvidia/gpu"
    assert then([FIXED], []) is None


def test_the_pool_and_the_driver_are_those_that_the_gpu_nodes_have():
    attributes = {**FIXED.attributes, "node.pool": "gpu"}
    pooled = replace(FIXED, attributes=attributes, drivers=frozenset(["raw_exec"]))
    choice = choose(Wish(), [pooled])
    assert (choice.node_pool, choice.driver) == ("gpu", "raw_exec")
    assert choose(Wish(), [pooled, MADE]).node_pool == "default"


def test_a_job_waits_for_a_node_that_takes_no_work_for_now():
    assert could_get([replace(FIXED, closed="is draining")], memory="10GB") >= {"1g.10gb"}


@pytest.mark.parametrize(
    ("nodes", "flags", "cause"),
    [
        ([], {}, "no node offers GPUs"),
        ([FIXED], {"memory": "50GB"}, "no GPU can give a job 50GB; the most is"),
        ([FIXED], {"gpus": 2}, "no node has 2 whole GPUs of one model; the most is 1"),
        ([FIXED], {"model": "l4"}, "there are: NVIDIA H100 80GB HBM3, NVIDIA L40S"),
        ([FIXED], {"driver": "raw_exec"}, "no GPU node has a working raw_exec driver"),
        ([FIXED], {"driver": "podman", "image": "i"}, "set cdi = true"),
        ([FIXED], {"node_pool": "defualt"}, 'did you mean "default"'),
        ([FIXED], {"ram_mib": 70_001}, "lower --ram"),
        ([FIXED], {"cores": 36}, "lower --cores"),
        ([FIXED], {"volumes": (Volume("sets", "/d"),)}, 'a host volume "sets"'),
        ([node("n", "l4", has_api=False)], {"time": "1h"}, "no GPU node can hold a job to --time"),
        ([node("n", ("a100", {0: "2g.10gb"}))], {"idle_limit": "1h"}, "use --time in place"),
    ],
)
def test_what_could_never_run_is_refused(nodes, flags, cause):
    with pytest.raises(RefusedError) as refusal:
        choose(Wish(**flags), nodes)
    assert cause in str(refusal.value)


KINDS = [FIXED, MADE, node("u", "l4", share=[UNITS]), node("r", "l40s", share=[REPLICAS])]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["", "free", "batch", "service"]), min_size=4, max_size=4),
    st.integers(1, 85),
)
def test_whatever_is_chosen_has_enough_memory_and_a_place_once_the_nodes_are_empty(states, gb):
    present = [(each, state) for each, state in zip(KINDS, states, strict=True) if state]
    nodes = [each if state == "free" else busy(each, kind=state) for each, state in present]
    wish, mib = Wish(memory=f"{gb}GB"), parse_mebibytes(f"{gb}GB")
    groups = [group for each in nodes for group in each.device_groups]
    if mib > max((g.worth_mib * (len(g.ids) if g.unit_mib else 1) for g in groups), default=0):
        with pytest.raises(RefusedError):
            choose(wish, nodes)
        return
    choice = choose(wish, nodes)
    assert Draft([each for each, _ in present]).place(choice.ask(wish)).found
    request = choice.request
    assert all(group.worth_mib * request.count >= mib for group in matching(groups, request))


def test_a_podman_job_passes_its_gpu_through_cdi():
    wish = Wish(("true",), image="i", driver="podman", ports=(Port(80, 8080),))
    text = job_file(wish, choose(wish, [node("n", "l4", cdi=True)]), "job", "ann")
    lines = {" ".join(line.split()) for line in text.splitlines()}
    assert {'devices = ["${NOMAD_GPU_CDI_DEVICE}"]', "static = 8080", "to = 80"} <= lines


@pytest.mark.parametrize(("word", "cause"), [("e\u0301", "NFC"), ("\udcff", "not UTF-8")])
def test_text_that_would_not_reach_a_container_unchanged_is_refused(word, cause):
    wish = Wish(("echo", word), image="i")
    with pytest.raises(RefusedError, match=cause):
        job_file(wish, choose(wish, [FIXED]), "job", "ann")


def test_a_job_s_id_has_only_plain_characters():
    assert Wish(("/bin/a b\x1b[0m${x}",)).job_id("CORP\\ann", "k3") == "CORP-ann-a-b-0m-x-k3"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--memory 20 x", "give a size with a unit"),
        ("--memory 20GB --gpus 2 x", "give only one"),
        ("--time 5 x", "give a duration"),
        ("--idle-limit 0 x", "give a duration"),
        ("--driver docker x", "--driver docker needs an --image"),
        ("--driver exec --image i x", "--driver exec takes no --image"),
        ("-e 1=2 x", "give NAME=VALUE"),
        ("-e NOT_SET_HERE x", "NOT_SET_HERE is not set"),
        ("-v ./here:/d x", "a full path on the node"),
        ("-v /a:/b x", "only a container can mount a path"),
        ("--driver raw_exec -v sets:/b x", "raw_exec can mount no volume"),
        ("--image= x", "--image is empty"),
        ("--ram 1TB x", "MB, GB, MiB or GiB"),
        ("-p 70000 x", "up to 65535"),
        ("-p 1:2 x", "only a container's port"),
        ("--detach", "need a command"),
    ],
)
def test_wrong_flags_are_refused_before_nomad_is_asked(line, message):
    assert message in nomad_gpu("run", *line.split(), status=2).stderr
