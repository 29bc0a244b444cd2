"""Xids from events and from the kernel log: each counts once, whenever it came."""

import pytest
from support.cluster import HALVES
from support.gpus import set_machine
from support.processes import nomad_gpu

from nomad_gpu.sim import files
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


def stop(plugin, gpus):
    plugin.devices()
    nomad_gpu("uncordon", "all")  # returns once the plugin has stored what it sees
    plugin.close()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))


@pytest.mark.parametrize(
    ("driver", "kernel_log"), [("535.183.01", True), ("580.95.05", False), ("580.95.05", True)]
)
def test_xid_119_counts_once_from_either_source(simulate, launch, history, driver, kernel_log):
    gpus = simulate("l4", "l4")
    set_machine(gpus, driver_version=driver)
    if not kernel_log:
        (gpus.root / "dev/kmsg").unlink()
    plugin = launch(gpus)
    plugin.devices()
    gpus.xid(1, 119)
    assert "Xid 119" in plugin.reason(gpus.uuid(1))
    nomad_gpu("health", "clear", "1")
    plugin.close()
    assert len(launch(gpus).healthy()) == 2
    assert len(history("fault")) == 1


def test_an_xid_from_while_the_plugin_was_down_counts_for_its_instance(simulate, launch):
    gpus = simulate("a100", mig={0: HALVES})
    stop(launch(gpus), gpus)
    gpus.xid(0, 95, slot=1)
    assert "on 0:1" in nomad_gpu("health", status=1).stdout
    assert launch(gpus).healthy() == {gpus.mig_uuids(0)[0]}


def test_an_xid_of_a_closed_gpu_counts(simulate, launch):
    gpus = simulate("l4")
    plugin = launch(gpus)
    plugin.devices()
    nomad_gpu("drain", "0", "--force", status=1)
    gpus.xid(0, 48)
    nomad_gpu("uncordon", "0")
    wait_until("only the fault", lambda: "drained" not in plugin.reason(gpus.uuid(0)))
    assert "Xid 48" in plugin.reason(gpus.uuid(0))


@pytest.mark.parametrize("cure", ["reset", "reload", "clear", "reset by hand"])
def test_an_xid_from_before_a_cure_does_not_count(simulate, launch, cure):
    gpus = simulate("h100")
    gpus.change(0, uncorrectable_errors=2)
    stop(launch(gpus), gpus)
    gpus.xid(0, 48)
    if cure == "reset":
        nomad_gpu("reset", "0", "--force")
    elif cure == "reload":
        gpus.reload_driver()
    elif cure == "clear":
        nomad_gpu("health", "clear", "0")
    else:
        gpus.reset(0)  # which shows only in that the ECC count starts again
    plugin = launch(gpus)
    assert plugin.healthy() == {gpus.uuid(0)}
    gpus.xid(0, 48)
    plugin.wait_for_healthy([])


def test_a_first_start_takes_only_recent_xids_and_only_the_driver_s(simulate, launch):
    gpus = simulate("l4", "l4", "l4")
    lines = [f"NVRM: Xid (PCI:{card.address}): 79, fell off" for card in gpus.read().cards]
    files.log_in_kernel(gpus.root, lines[0], age=601)
    files.log_in_kernel(gpus.root, f"audit: name={lines[1]}")
    files.log_in_kernel(gpus.root, lines[2])
    assert launch(gpus).healthy() == {gpus.uuid(0), gpus.uuid(1)}


def test_it_warns_when_no_source_works(simulate, launch):
    gpus = simulate("l4", "l4")
    (gpus.root / "dev/kmsg").unlink()
    gpus.change(1, errors={"nvmlDeviceRegisterEvents": Code.NOT_SUPPORTED})
    plugin = launch(gpus)
    plugin.devices()
    wait_until("the warning", lambda: plugin.logged("no Xid of GPU 1 can be noticed"))
    assert "no Xid of GPU 1" in nomad_gpu("doctor", status=1).stdout


@pytest.mark.parametrize("known", [True, False])
def test_an_xid_counts_though_the_first_scan_cannot_read_its_gpu(simulate, launch, known):
    gpus = simulate("l4")
    if known:
        stop(launch(gpus), gpus)
        gpus.reboot()
    gpus.xid(0, 48)
    gpus.change(0, errors={"*": Code.TIMEOUT})
    plugin = launch(gpus)
    plugin.devices()
    gpus.change(0, errors={})
    wait_until("it to be read", lambda: plugin.devices())
    wait_until("only the Xid", lambda: "NVML error" not in plugin.reason(gpus.uuid(0)))
    assert "Xid 48" in plugin.reason(gpus.uuid(0))
