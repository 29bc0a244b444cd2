"""A GPU is its UUID: when one goes, the others are renumbered and nothing else happens to them."""

import json

import pytest
from support.cluster import HALVES
from support.gpus import needs_hiding, set_machine
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


@needs_hiding
@pytest.mark.parametrize("kernel_lists_gpus", [True, False])
@pytest.mark.parametrize("left_out", ["drained", "hung"])
def test_the_gpu_that_takes_an_index_inherits_nothing(
    simulate, launch, kernel_lists_gpus, left_out
):
    gpus = simulate("l4", "l4", "l4")
    set_machine(gpus, proc_gpus=kernel_lists_gpus)
    (gpus.root / "dev/kmsg").unlink()  # so that only an open GPU can report
    gone, second, third = map(gpus.uuid, range(3))
    plugin = launch(gpus)
    plugin.devices()
    if left_out == "drained":
        nomad_gpu("drain", "0", "--force", status=1)
    else:
        gpus.change(0, hung=True)
    plugin.wait_for_healthy([second, third])
    assert plugin.docker_string(second) == "device=1"

    card = gpus.unplug(0)
    if left_out == "drained" and not kernel_lists_gpus:  # nothing else could show it then
        (gpus.root / f"dev/nvidia{card.minor}").unlink()
    wait_until("the new numbering", lambda: plugin.docker_string(third) == "device=1")
    assert plugin.docker_string(second) == "device=0"
    assert not plugin.was_ever_unhealthy(second)
    gpus.xid(0, 48)
    plugin.wait_for_healthy([third])
    nomad_gpu("health", "clear", "0")  # the index is the present GPU's
    plugin.wait_for_healthy([second, third])

    card.hung = False
    gpus.plug_in(card)
    nomad_gpu("uncordon", gone)
    plugin.wait_for_healthy([gone, second, third])
    assert plugin.docker_string(third) == "device=2"


def test_a_gpu_that_is_missing_after_a_reboot_is_reported_until_cleared(simulate, launch):
    gpus = simulate("l4", "l4")
    gone, kept = gpus.uuid(0), gpus.uuid(1)
    before = launch(gpus)
    before.devices()
    nomad_gpu("cordon", "0")
    before.close()
    gpus.unplug(0)
    for _ in range(2):
        wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
        gpus.reboot()
        set_machine(gpus, driver_version="590.48.01")
        plugin = launch(gpus)
        assert "is now missing" in plugin.reason(gone)
        assert plugin.docker_string(kept) == "device=0"
        assert plugin.groups()["NVIDIA L4"].attributes["driver_version"].string_val == "590.48.01"
        assert f"health clear {gone}" in nomad_gpu("health", status=1).stdout
        plugin.close()

    plugin = launch(gpus)
    plugin.devices()
    assert "had no fault" in nomad_gpu("health", "clear", "0").stdout
    assert f"Forgot {gone}" in nomad_gpu("health", "clear", gone).stdout
    wait_until("it to go", lambda: list(plugin.devices()) == [kept])
    assert len(json.loads(nomad_gpu("health", "--json").stdout)["gpus"]) == 1


def test_a_gpu_that_has_gone_is_not_offered_even_with_report(simulate, launch):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus, health={"on_fault": "report"})
    plugin.devices()
    gone = gpus.unplug(0).uuid
    assert plugin.reason(gone) == "the driver no longer lists it"


@pytest.mark.parametrize(
    "errors",
    [
        {"nvmlDeviceGetMigMode": Code.NOT_SUPPORTED},
        {"nvmlDeviceGetMigMode": Code.UNKNOWN, "nvmlDeviceGetMaxMigDeviceCount": Code.UNKNOWN},
    ],
)
def test_instances_do_not_vanish_when_the_mode_cannot_be_read(simulate, launch, errors):
    gpus = simulate("a100", mig={0: HALVES})
    plugin = launch(gpus, fingerprint_period="1s")
    plugin.devices()
    gpus.change(0, errors=errors)
    plugin.wait_for_healthy([])
    assert set(plugin.devices()) == set(gpus.mig_uuids(0))


@needs_hiding
@pytest.mark.parametrize("drained_first", [True, False])
def test_a_dead_gpu_that_the_kernel_still_lists_is_not_counted(simulate, launch, drained_first):
    gpus = simulate("l4", "l4")
    dead, good = gpus.uuid(0), gpus.uuid(1)
    plugin = launch(gpus)
    plugin.devices()
    if drained_first:
        nomad_gpu("drain", dead, "--force", status=1)
    gpus.change(0, off_the_bus=True)
    wait_until("the new numbering", lambda: plugin.docker_string(good) == "device=0")
    nomad_gpu("drain", dead, "--force", status=1)
    assert plugin.docker_string(good) == "device=0"
    assert f"{dead}, which was GPU 0" in nomad_gpu("devices", status=1).stdout


def test_drained_gpus_are_still_known_after_a_driver_reload(simulate, launch):
    gpus = simulate("a100")
    plugin = launch(gpus)
    plugin.devices()
    nomad_gpu("drain", "all", "--force", status=1)
    gpus.reload_driver()
    (entry,) = gpus.root.glob("proc/driver/nvidia/gpus/*/information")
    entry.write_text("Device Minor: \t 0\n")  # the kernel learns the UUID at the first open
    nomad_gpu("health", "clear", "0")  # which has the plugin scan
    nomad_gpu("mig", "plan", "--gpu", "0", "--layout", "off")
    assert plugin.reason(gpus.uuid(0)) == "drained: no reason given"
