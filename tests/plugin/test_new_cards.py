"""A slot can get a new card, and a card can fail to come up at all."""

import json

import pytest
from support.gpus import needs_hiding
from support.processes import nomad_gpu

from nomad_gpu.core.offers.summary import summary_in
from nomad_gpu.nvidia.gpu_list import read_list
from nomad_gpu.nvidia.host_cards import host_cards
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.usefixtures("config_file")


def power_off(plugin, gpus):
    plugin.await_stored()
    plugin.close()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))


def boot_once(launch, gpus):
    """Lets a plugin store what it sees, and powers the machine off."""
    plugin = launch(gpus)
    plugin.devices()
    power_off(plugin, gpus)


def actions():
    return [each["action"] for each in json.loads(nomad_gpu("history", "--json").stdout)]


@pytest.mark.parametrize("model", ["h100", "a100-80gb"])
def test_a_successor_gets_the_layout_but_no_fault_or_cordon(simulate, launch, model):
    gpus = simulate(model, model)
    plugin = launch(gpus)
    plugin.devices()
    nomad_gpu("mig", "apply", "--gpu", "0", "--layout", "3g.40gb:2", "--yes", "--force")
    nomad_gpu("cordon", "1")
    gpus.change(1, remap_failed=True)
    gpus.xid(1, 64)
    wait_until("the fault", lambda: "Xid 64" in plugin.reason(gpus.uuid(1)))
    for _ in range(2):
        power_off(plugin, gpus)
        gpus.replace_cards(0, 1)
        plugin = launch(gpus)
        first_offered = set(plugin.devices())
        assert len(gpus.mig_uuids(0)) == 2
        assert first_offered == plugin.healthy() == {*gpus.mig_uuids(0), gpus.uuid(1)}
    assert len(json.loads(nomad_gpu("health", "--json").stdout)["gpus"]) == 2
    assert actions().count("card-replaced") == 4


def test_an_a100_in_a_vm_gets_its_layout_after_one_more_reboot(simulate, launch):
    gpus = simulate("a100")
    plugin = launch(gpus)
    plugin.devices()
    nomad_gpu("mig", "apply", "--gpu", "0", "--layout", "3g.20gb:2", "--yes", "--force")
    power_off(plugin, gpus)
    gpus.change(0, passthrough=True)
    gpus.replace_cards(0)
    plugin = launch(gpus)
    assert "MIG will be on after a reset or reboot" in plugin.reason(gpus.uuid(0))
    power_off(plugin, gpus)
    gpus.reboot()
    plugin = launch(gpus)
    assert len(plugin.healthy()) == 2
    assert plugin.healthy() == set(gpus.mig_uuids(0))


def test_layouts_are_made_though_the_change_of_card_cannot_be_stored(simulate, launch, tmp_path):
    gpus = simulate("h100", "h100")
    plugin = launch(gpus)
    plugin.devices()
    nomad_gpu("mig", "apply", "--gpu", "all", "--layout", "3g.40gb:2", "--yes", "--force")
    power_off(plugin, gpus)
    gpus.replace_cards(0)
    lock = tmp_path / "state/state.lock"
    lock.unlink()
    lock.mkdir()  # no edit of the intent can succeed, as on a full disk
    plugin = launch(gpus)
    assert len(plugin.healthy()) == 4
    assert plugin.healthy() == {*gpus.mig_uuids(0), *gpus.mig_uuids(1)}
    lock.rmdir()
    store = Store(tmp_path / "state")
    wait_until("the layouts", lambda: set(store.read_intent().layouts) == {*map(gpus.uuid, (0, 1))})


@pytest.mark.parametrize("unsound", ["old", "new"])
def test_a_card_that_came_up_unsound_leaves_no_phantom(simulate, launch, unsound):
    gpus = simulate("l4", "l4")
    for card in ("old", "new"):
        if card == "new":
            gpus.replace_cards(0)
        if card == unsound:
            gpus.change(0, kernel_error=Code.RESET_REQUIRED)
        plugin = launch(gpus)
        plugin.devices()
        power_off(plugin, gpus)
    gpus.reboot()
    plugin = launch(gpus)
    assert set(plugin.devices()) == plugin.healthy() == {gpus.uuid(0), gpus.uuid(1)}
    nomad_gpu("health")


def test_one_lost_card_does_not_keep_the_others_from_their_slots(simulate, launch):
    gpus = simulate("l4", "l4")
    boot_once(launch, gpus)
    unsettled = gpus.uuid(1)
    gpus.replace_cards(0, 1)
    gpus.change(1, errors={"*": Code.GPU_IS_LOST})
    plugin = launch(gpus)
    assert set(plugin.devices()) == {gpus.uuid(0), unsettled}
    gpus.change(1, errors={})
    wait_until("both", lambda: set(plugin.devices()) == {gpus.uuid(0), gpus.uuid(1)})


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        ({"fails_to_start": True}, "could not start it"),
        ({"off_the_bus": True}, "could not start it"),
        ({"kernel_driver": ""}, "has not taken it"),
    ],
)
def test_a_card_that_never_came_up_is_named(simulate, config_file, trouble, why):
    gpus = simulate("l4", "l4", "l4")
    gpus.change(1, **trouble)
    for command in ("health", "devices", "doctor"):
        result = nomad_gpu(command, status=1)
        said = " ".join((result.stdout + result.stderr).split())
        assert said.count("the GPU at 0000:08:00.0 is not offered") == 1
        assert why in said
    config_file(health={"ignore_signals": ["card_count"]})
    nomad_gpu("health")


def test_a_late_card_is_offered_once_it_starts(simulate, launch):
    gpus = simulate("l4", "l4")
    gpus.change(1, fails_to_start=True)
    plugin = launch(gpus, fingerprint_period="1s")
    assert list(plugin.devices()) == [gpus.uuid(0)]
    nomad_gpu("health", status=1)
    gpus.change(1, fails_to_start=False)
    plugin.wait_for_healthy([gpus.uuid(0), gpus.uuid(1)])
    nomad_gpu("health")


def test_a_new_card_that_cannot_start_is_named_and_tried_again(simulate, launch):
    gpus = simulate("l4", "l4")
    boot_once(launch, gpus)
    gpus.replace_cards(0, 1)
    gpus.change(1, fails_to_start=True)
    plugin = launch(gpus, fingerprint_period="1s")
    attributes = plugin.groups()["NVIDIA L4"].attributes.values()
    (summary,) = filter(None, (summary_in(each.string_val) for each in attributes))
    assert len(summary.gpus) == 2
    said = nomad_gpu("health", status=1)
    assert "it was at 0000:08:00.0 before the reboot" in said.stdout
    assert "the driver could not start it" in " ".join(said.stderr.split())
    gpus.change(1, fails_to_start=False)
    plugin.wait_for_healthy([gpus.uuid(0), gpus.uuid(1)])
    nomad_gpu("health")


def test_a_drained_gpu_keeps_its_index_beside_one_that_never_came_up(simulate, launch):
    gpus = simulate("l4", "l4")
    gpus.change(0, fails_to_start=True)
    launch(gpus).devices()
    nomad_gpu("drain", "0", "--force", status=1)
    assert "Uncordoned GPU 0" in nomad_gpu("uncordon", "0").stdout


def test_cards_that_are_not_meant_for_the_driver_are_no_alarm(simulate):
    gpus = simulate("l4", "l4", "l4", "l4")
    gpus.change(1, kernel_driver="vfio-pci")
    gpus.change(2, fails_to_start=True)  # as in a container that was not given its node
    (gpus.root / f"dev/nvidia{gpus.read().cards[2].minor}").unlink()
    nomad_gpu("health")

    gpus.change(3, fails_to_start=True)
    entry = gpus.root / "proc/driver/nvidia/gpus/0000:0a:00.0/information"
    entry.write_text(entry.read_text() + "GPU Excluded:\t Yes\n")
    others = {
        "0000:20:00.0": {"class": "0x068000"},  # an NVSwitch
        "0000:21:00.0": {"vendor": "0x1a03"},  # the server's own display
        "0000:22:00.0": {"class": "0x030000", "device": "0x128b"},  # too old for the driver
        "0000:23:00.0": {"driver_override": "vfio-pci"},
        "0000:07:00.4": {},  # a virtual function
        "0000:24:00.0": {"driver_override": "(null)"},
    }
    for address, files in others.items():
        folder = gpus.root / "sys/bus/pci/devices" / address
        folder.mkdir()
        usual = {"vendor": "0x10de", "class": "0x030200", "device": "0x2330"}
        for name, text in (usual | files).items():
            (folder / name).write_text(f"{text}\n")
    (folder.parent / "0000:07:00.4/physfn").symlink_to("../0000:07:00.0")
    counted = [card.address for card in host_cards(read_list()) if card.may_open]
    assert counted == ["0000:07:00.0", "0000:24:00.0"]


@needs_hiding
def test_closed_and_lost_cards_are_not_counted_twice(simulate, launch):
    gpus = simulate("l4", "l4", "l4")
    gpus.change(2, errors={"*": Code.GPU_IS_LOST})
    plugin = launch(gpus)
    plugin.devices()
    nomad_gpu("drain", "0", "--force", status=1)
    report = json.loads(nomad_gpu("health", "--json", status=1).stdout)
    assert [each[:20] for each in report["warnings"]] == ["GPU 2 cannot be read"]


def test_two_cards_with_one_uuid_are_offered_once(simulate, launch):
    gpus = simulate("l4", "l4", "l4")
    gpus.change(1, told_uuid=gpus.uuid(0))
    plugin = launch(gpus)
    assert [each.id for each in plugin.groups()["NVIDIA L4"].devices] == [
        gpus.uuid(0),
        gpus.uuid(2),
    ]
    assert [plugin.docker_string(gpus.uuid(at)) for at in (0, 2)] == ["device=0", "device=2"]
    report = json.loads(nomad_gpu("health", "--json", status=1).stdout)
    (warning,) = report["warnings"]
    assert "at 0000:08:00.0" in warning
    assert "the UUID of another card" in warning
    gpus.change(0, recovery_action=1)  # the card that is offered is the one that is watched
    plugin.wait_for_healthy([gpus.uuid(2)])
