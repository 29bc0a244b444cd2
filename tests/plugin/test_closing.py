"""No process of ours holds a GPU that must be closed, and the others are still watched."""

import subprocess
import sys

import pytest
from support.cluster import HALVES
from support.gpus import needs_hiding, never_opened, reset_by_hand, set_machine
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


def drain(gpu):
    return nomad_gpu("drain", gpu, "--force", status=1)  # without Nomad, it cannot be sure


def apply(gpu, layout):
    return nomad_gpu("mig", "apply", "--gpu", gpu, "--layout", layout, "--force")


def has_stats(plugin, uuid):
    plugin.await_samples(2)
    return plugin.stats()[uuid].summary.HasField("int_numerator_val")


@needs_hiding
@pytest.mark.parametrize("kernel_lists_gpus", [True, False])
def test_nothing_opens_a_drained_or_ignored_gpu(
    simulate, launch, config_file, tmp_path, kernel_lists_gpus
):
    gpus = simulate("a100", "a100", "a100", "l4", "l4")
    set_machine(gpus, proc_gpus=kernel_lists_gpus)
    config = {"ignored_gpu_ids": [gpus.uuid(1)], "fingerprint_period": "1s"}
    config_file(**config)
    plugin = launch(gpus, **config)
    plugin.devices()
    drain(0)
    with never_opened(gpus, 0), never_opened(gpus, 1):
        gpus.change(4, errors={"*": Code.GPU_IS_LOST})  # so that a probe runs
        apply(2, "3g.20gb:2")
        plugin.wait_for_healthy([*gpus.mig_uuids(2), gpus.uuid(3)])
        for command in ("devices", "top", "health", f"doctor --report {tmp_path}/report.json"):
            nomad_gpu(*command.split(), status=1)
        assert plugin.docker_string(gpus.mig_uuids(2)[1]) == "device=2:1"
        assert has_stats(plugin, gpus.uuid(3))
        plugin.close()
        assert "device=3 " in nomad_gpu("devices", status=1).stdout
        restarted = launch(gpus, **config)
        assert restarted.docker_string(gpus.uuid(3)) == "device=3"
        gpus.xid(3, 48)
        restarted.wait_for_healthy(gpus.mig_uuids(2))


@needs_hiding
def test_a_gpu_that_needs_a_reset_is_closed_and_returns_with_its_layout(simulate, launch, history):
    gpus = simulate("h100", "l4")
    set_machine(gpus, driver_version="535.183.01")
    apply(0, "3g.40gb:2")
    everything = [*gpus.mig_uuids(0), gpus.uuid(1)]
    plugin = launch(gpus)
    plugin.wait_for_healthy(everything)
    gpus.crash_firmware(0)
    wait_until("both signs", lambda: len(history("fault")) == 2)
    assert set(plugin.devices()) == set(everything)
    reset_by_hand(gpus)
    assert gpus.is_open(1)
    plugin.wait_for_healthy(everything)
    assert history("restore") == ["made 3g.40gb:2 again after a reset"]


def test_a_layout_returns_after_a_reset_by_hand_of_a_drained_gpu(simulate, launch):
    gpus = simulate("a100")
    apply(0, "3g.20gb:2")
    instances, plugin = gpus.mig_uuids(0), launch(gpus)
    plugin.devices()
    for _ in range(2):
        drain(0)
        gpus.reset(0)
        nomad_gpu("uncordon", "0")
        assert gpus.mig_uuids(0) == instances
        plugin.wait_for_healthy(instances)


def test_instances_that_another_tool_removes_from_an_open_gpu_stay_removed(
    simulate, launch, history
):
    gpus = simulate("a100")
    apply(0, "3g.20gb:2")
    launch(gpus).devices()
    gpus.partition(0, {})
    wait_until("it to forget the layout", lambda: history("forget-layout"))
    assert not gpus.mig_uuids(0)


def test_a_gpu_stays_watched_while_only_its_instances_change(simulate, launch):
    gpus = simulate("a100", mig={0: {0: "3g.20gb"}})
    (gpus.root / "dev/kmsg").unlink()  # so that only an open GPU can report
    (kept,) = gpus.mig_uuids(0)
    plugin = launch(gpus)
    plugin.devices()
    set_machine(gpus, hanging_write=3)
    command = ["mig", "apply", "--gpu", "0", "--layout", "3g.20gb,1g.5gb:3"]
    with subprocess.Popen([sys.executable, "-m", "nomad_gpu.cli", *command]) as run:
        wait_until("that step", lambda: gpus.read().writes == 3)
        assert has_stats(plugin, kept)
        assert set(plugin.devices()) == {kept}
        gpus.xid(0, 48)
        plugin.wait_for_healthy([])
        set_machine(gpus, hanging_write=None)
    assert run.returncode == 0
    wait_until("the new instances", lambda: len(plugin.devices()) == 4)
    assert plugin.healthy() == set()


def test_where_hiding_is_impossible_everything_is_closed_and_it_says_so(simulate, launch):
    gpus = simulate("a100", "a100", "a100", mig={2: HALVES})
    (gpus.root / "dev/nvidiactl").unlink()
    plugin = launch(gpus)
    plugin.devices()
    assert "every GPU is closed until" in apply(1, "7g.40gb").stdout
    assert has_stats(plugin, gpus.uuid(0))

    assert "every GPU is closed until" in drain(0).stdout
    assert plugin.logged("every GPU is closed until")
    with never_opened(gpus, 0):
        assert "every GPU is closed until" in nomad_gpu("devices").stderr
        gpus.xid(2, 95, slot=0)
        plugin.wait_for_healthy([*gpus.mig_uuids(1), gpus.mig_uuids(2)[1]])
    apply(1, "off")
    plugin.wait_for_healthy([gpus.uuid(1), gpus.mig_uuids(2)[1]])
    assert not gpus.is_open("driver")
    nomad_gpu("uncordon", "0")
    assert has_stats(plugin, gpus.uuid(1))


def test_where_hiding_is_impossible_an_ignored_gpu_blinds_no_other(simulate, launch):
    gpus = simulate("l4", "l4")
    (gpus.root / "dev/nvidiactl").unlink()
    plugin = launch(gpus, ignored_gpu_ids=[gpus.uuid(0)])
    assert has_stats(plugin, gpus.uuid(1))
    wait_until("the warning", lambda: plugin.logged("ignored and faulty GPUs stay open"))
    starts = gpus.read().starts
    plugin.await_samples(3)
    assert gpus.read().starts == starts


@needs_hiding
def test_a_cold_start_of_16_gpus_in_40_seconds_restores_them_all_in_one_waking(simulate, launch):
    gpus = simulate(*["h100"] * 16)
    apply("0,7,15", "3g.40gb:2")
    instances = [uuid for index in (0, 7, 15) for uuid in gpus.mig_uuids(index)]
    gpus.reboot()
    for index in range(16):
        gpus.change(index, persistence=False, wake_seconds=2.5)
    starts = gpus.read().starts
    plugin = launch(gpus)
    assert plugin.docker_string(instances[-1]) == "device=15:1"  # it waits for the first scan
    wait_until("every device", lambda: len(plugin.healthy()) == 13 + 6)
    assert gpus.read().starts - starts <= 4
    assert [card.wakes for card in gpus.read().cards] == [1] * 16


@needs_hiding
@pytest.mark.parametrize("kernel_lists_gpus", [True, False])
def test_a_gpu_that_cannot_be_read_is_closed_too(simulate, launch, kernel_lists_gpus):
    gpus = simulate("a100", "a100", "l4")
    set_machine(gpus, proc_gpus=kernel_lists_gpus)
    unreadable = {"nvmlDeviceGetMigMode": 10, "nvmlDeviceGetMaxMigDeviceCount": 10}
    gpus.change(1, errors=unreadable)
    before = launch(gpus, ignored_gpu_ids=[gpus.uuid(1)])
    before.devices()
    drain(0)
    assert [gpus.is_open(index) for index in range(3)] == [False, False, True]
    before.close()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
    gpus.reboot()
    gpus.change(0, errors=unreadable)
    plugin = launch(gpus, ignored_gpu_ids=[gpus.uuid(1)])
    plugin.await_samples(2)
    with never_opened(gpus, 0), never_opened(gpus, 1):
        assert has_stats(plugin, gpus.uuid(2))


@needs_hiding
def test_a_closed_gpu_does_not_keep_an_outage_that_is_over(simulate, launch):
    gpus = simulate("l4", "l4")
    set_machine(gpus, proc_gpus=False)
    before = launch(gpus)
    before.devices()
    before.close()
    set_machine(gpus, start_error=Code.DRIVER_NOT_LOADED)
    plugin = launch(gpus)
    assert plugin.healthy() == set()
    drain(0)
    set_machine(gpus, start_error=0)
    plugin.wait_for_healthy([gpus.uuid(1)])
    assert plugin.reason(gpus.uuid(0)) == "drained: no reason given"


def test_where_hiding_is_impossible_a_drain_leaves_no_other_gpu_stale(simulate, launch, history):
    gpus = simulate("l4", "h100", "l4")
    (gpus.root / "dev/nvidiactl").unlink()
    apply(1, "3g.40gb:2")
    plugin = launch(gpus)
    plugin.devices()
    gpus.change(2, errors={"*": Code.GPU_IS_LOST})
    instances = gpus.mig_uuids(1)
    plugin.wait_for_healthy([gpus.uuid(0), *instances])
    drain(0)
    gpus.change(2, errors={})
    plugin.wait_for_healthy([*instances, gpus.uuid(2)])

    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
    gpus.reload_driver()
    wait_until("the layout to be restored", lambda: history("restore"))
    assert gpus.mig_uuids(1) == instances
    plugin.wait_for_healthy([*instances, gpus.uuid(2)])
    gpus.partition(1, {0: "7g.80gb"})
    plugin.wait_for_healthy([*gpus.mig_uuids(1), gpus.uuid(2)])
