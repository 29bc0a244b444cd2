"""Changes from outside, reboots, and letting go of GPUs. No Nomad API is in reach."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import grpc
import pytest
from support.cluster import HALVES
from support.gpus import R535, set_machine
from support.processes import children, nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import CallRefused
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.usefixtures("config_file")
NEVER = {"fingerprint_period": "24h"}


@pytest.mark.parametrize("signal", ["mig_events", "proc_tree", "mode"])
def test_each_signal_alone_triggers_a_rescan(simulate, launch, signal):
    gpus = simulate("h100", mig=None if signal == "mode" else {0: {0: "7g.80gb"}})
    with gpus.edit() as machine:
        machine.mig_events, machine.proc_tree = signal == "mig_events", signal == "proc_tree"
    plugin = launch(gpus, **NEVER)
    plugin.devices()
    gpus.partition(0, {0: "3g.40gb", 4: "2g.20gb"})
    plugin.wait_for_healthy(gpus.mig_uuids(0))


def test_a_pending_mode_holds_new_work_and_frees_the_gpu_once_idle(simulate, launch, sleeper):
    gpus = simulate("a100", "a100")
    gpus.start_process(0, sleeper.pid, 100)
    plugin = launch(gpus, **NEVER)
    plugin.devices()
    with gpus.edit() as machine:
        machine.cards[0].mig_pending = True
    plugin.wait_for_healthy([gpus.uuid(1)])
    assert "MIG will be on after a reset" in plugin.devices()[gpus.uuid(0)].health_description
    assert gpus.is_open(0)

    sleeper.kill()
    wait_until("the plugin to let go", lambda: not gpus.is_open(0))
    gpus.reset(0)
    wait_until("a probe to see the new mode", lambda: gpus.uuid(0) not in plugin.devices())
    assert gpus.is_open(1)


def test_cordons_survive_restarts_and_honour_work_already_placed(simulate, launch):
    gpus = simulate("a100", "l4", mig={0: HALVES})
    assert "no plugin is running" in nomad_gpu("cordon", "0", "--reason", "fan | noise").stderr
    plugin = launch(gpus)
    assert plugin.healthy() == {gpus.uuid(1)}
    half = gpus.mig_uuids(0)[0]
    assert plugin.stats()[half].summary.string_val.value == "cordoned: fan / noise"
    assert plugin.reserve(half).envs
    assert "Out of service: cordoned: fan | noise" in nomad_gpu("devices").stdout

    nomad_gpu("uncordon", gpus.uuid(0))
    plugin.wait_for_healthy([gpus.uuid(1), *gpus.mig_uuids(0)])


def test_without_nomad_a_drain_needs_force_and_says_what_it_could_not_do(simulate, launch):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus)
    plugin.devices()
    assert "Nothing was changed" in nomad_gpu("drain", "0", "--yes", status=1).stderr
    assert len(plugin.healthy()) == 2

    assert "allocations may remain" in nomad_gpu("drain", "0", "--force", status=1).stderr
    assert (gpus.is_open(0), gpus.is_open(1)) == (False, True)
    with pytest.raises(grpc.RpcError, match="drained"):
        plugin.reserve(gpus.uuid(0))

    nomad_gpu("drain", "all", "--force", status=1)
    plugin.close()
    restarted = launch(gpus)
    assert restarted.healthy() == set()
    assert not children(restarted.process.pid)


def apply(layout, gpu="0"):
    nomad_gpu("mig", "apply", "--gpu", gpu, "--layout", layout, "--force")


@pytest.mark.parametrize(("model", "layout"), [("a100", "3g.20gb,1g.5gb:2"), ("h100", "1g.10gb:3")])
def test_the_applied_layout_is_back_before_the_first_fingerprint(simulate, launch, model, layout):
    gpus = simulate(model)
    set_machine(gpus, driver_version=R535)
    apply(layout)
    instances = gpus.mig_uuids(0)
    for _ in range(2):
        gpus.reboot()
        plugin = launch(gpus)
        (first,) = plugin.received("Fingerprint")
        healthy = [d.id for group in first.device_group for d in group.devices if d.healthy]
        assert sorted(healthy) == sorted(instances)
        plugin.close()
        wait_until("the driver to be free", lambda: not gpus.is_open("driver"))


def test_a_change_from_outside_makes_it_forget_the_layout(simulate, launch, tmp_path):
    gpus = simulate("h100")
    apply("7g.80gb")
    plugin = launch(gpus)
    plugin.devices()
    gpus.partition(0, None)
    wait_until("it to forget", lambda: not Store(tmp_path / "state").read_intent().layouts)
    plugin.wait_for_healthy([gpus.uuid(0)])
    assert "forget-layout" in nomad_gpu("history").stdout


def test_a_layout_that_cannot_be_restored_leaves_a_cordon(simulate, launch):
    gpus = simulate("h100")
    apply("3g.40gb:2")
    gpus.reboot()
    with gpus.edit() as machine:
        machine.failing_writes = [machine.writes + 4]
    (made,) = launch(gpus).devices().values()
    assert "cordoned: could not restore 3g.40gb:2" in made.health_description


@pytest.mark.parametrize("ending", ["partitioned", "expired"])
def test_a_card_that_had_mig_is_left_to_other_tools_after_a_reboot(
    simulate, launch, tmp_path, ending
):
    gpus = simulate("h100", "l4")
    apply("7g.80gb")
    before = launch(gpus)
    before.devices()
    nomad_gpu("uncordon", "0")  # returns once the plugin has stored what it sees
    before.close()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
    gpus.reboot()

    plugin = launch(gpus, mig_restore=False, **NEVER)
    assert plugin.healthy() == {gpus.uuid(1)}
    assert "waiting 2 min" in plugin.devices()[gpus.uuid(0)].health_description
    wait_until("the plugin to let go", lambda: not gpus.is_open(0))
    if ending == "partitioned":
        gpus.partition(0, {0: "3g.40gb"})
        plugin.wait_for_healthy([gpus.uuid(1), *gpus.mig_uuids(0)])
    else:
        plugin.close()
        store = Store(tmp_path / "state")
        first, second = store.read_observed().cards
        nearly_over = replace(first, withheld_until=first.withheld_until - 110)
        store.write_observed(replace(store.read_observed(), cards=(nearly_over, second)))
        launch(gpus, **NEVER).wait_for_healthy([gpus.uuid(0), gpus.uuid(1)])


def test_an_ignored_gpu_is_not_held(simulate, launch):
    gpus = simulate("l4", "l4")
    launch(gpus, ignored_gpu_ids=[gpus.uuid(0)]).devices()
    wait_until("the plugin to let go", lambda: not gpus.is_open(0) and gpus.is_open(1))


def test_a_hung_gpu_leaves_the_others_serving_and_comes_back(simulate, launch):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus, fingerprint_period="1s")
    plugin.stats()
    with gpus.edit() as machine:
        machine.cards[0].hung = True
    plugin.wait_for_healthy([gpus.uuid(1)])
    seen = len(plugin.received("Stats"))
    wait_until("stats to go on", lambda: len(plugin.received("Stats")) > seen + 5)
    assert plugin.stats()[gpus.uuid(1)].summary.HasField("int_numerator_val")
    assert len(children(plugin.process.pid)) <= 3  # the session, its successor and one probe

    with gpus.edit() as machine:
        machine.cards[0].hung = False
    plugin.wait_for_healthy([gpus.uuid(0), gpus.uuid(1)])


def test_it_watches_again_after_an_apply_is_killed(simulate, launch):
    gpus = simulate("a100", mig={0: HALVES})
    plugin = launch(gpus, **NEVER)
    plugin.devices()
    with gpus.edit() as machine:
        machine.hanging_write = 3
    command = ["mig", "apply", "--gpu", "0", "--layout", "3g.20gb,1g.5gb:3", "--force"]
    with subprocess.Popen([sys.executable, "-m", "nomad_gpu.cli", *command]) as run:
        wait_until("that step", lambda: gpus.read().writes == 3)
        run.kill()
    assert len(plugin.healthy()) == 1
    gpus.partition(0, None)
    wait_until("the change", lambda: list(plugin.devices()) == [gpus.uuid(0)])
    assert plugin.healthy() == set()


def test_no_query_holds_an_instance_while_another_tool_removes_them(simulate, launch):
    gpus = simulate("h100", mig={0: dict.fromkeys(range(7), "1g.10gb")})
    set_machine(gpus, latency=0.005)
    plugin = launch(gpus, **NEVER)
    plugin.devices()
    starts = gpus.read().starts

    def remove_first():
        with suppress(CallRefused):  # nothing could have told the plugin of this one
            gpus.remove_instance(0, 0)
            return True

    wait_until("the first removal", remove_first)
    for start in range(1, 6):
        time.sleep(0.1)  # the other tool's own pace
        gpus.remove_instance(0, start)
    plugin.wait_for_healthy(gpus.mig_uuids(0))
    assert gpus.read().starts == starts + 1
    assert plugin.docker_string(*gpus.mig_uuids(0)) == "device=0:0"


def test_a_stream_of_mig_events_holds_up_neither_a_scan_nor_a_fault(simulate, launch):
    gpus = simulate("h100", "l4", mig={0: {0: "7g.80gb"}})
    plugin = launch(gpus, **NEVER)
    plugin.devices()
    gpus.xid(1, 79)

    def is_seen():
        gpus.partition(0, {0: "3g.40gb"})
        return plugin.healthy() == set(gpus.mig_uuids(0))

    wait_until("the new layout and the fault", is_seen)
