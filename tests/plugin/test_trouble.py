"""Bad disks, a driver that hangs as a whole, and bugs. No Nomad API is in reach."""

import sys
import time

import pytest
from support.processes import children, nomad_gpu

from nomad_gpu.config import Config
from nomad_gpu.daemon import monitor
from nomad_gpu.sim.hardware import ECC_EVENT
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.usefixtures("config_file")


@pytest.fixture
def faulted(simulate, launch, tmp_path):
    """Two GPUs and no plugin. The first has a stored fault."""
    gpus = simulate("l4", "l4")
    plugin = launch(gpus)
    plugin.devices()
    gpus.xid(0, 119)
    spare = tmp_path / "state/memory.spare.json"
    wait_until("the fault to be stored", lambda: spare.exists() and "Xid 119" in spare.read_text())
    plugin.close()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
    return gpus


def test_a_reboot_clears_a_fault(faulted, launch):
    assert "Xid 119" in nomad_gpu("health", status=1).stdout
    faulted.reboot()
    assert len(launch(faulted).healthy()) == 2


def test_a_fault_can_be_cleared_while_the_plugin_is_down(faulted, launch):
    nomad_gpu("health", "clear", "0")
    assert len(launch(faulted).healthy()) == 2


def test_what_the_driver_still_reports_cannot_be_cleared(simulate, launch):
    gpus = simulate("l4")
    gpus.change(0, recovery_action=2)
    launch(gpus).devices()
    assert "asks for a reboot" in nomad_gpu("health", "clear", "0", status=1).stderr


def test_damage_never_lifts_a_fault(faulted, launch, tmp_path):
    (tmp_path / "state/memory.json").write_text("{")
    plugin = launch(faulted)
    assert plugin.healthy() == {faulted.uuid(1)}
    assert plugin.logged("memory.json is damaged")
    plugin.close()

    for name in ("memory.json", "memory.spare.json"):
        (tmp_path / "state" / name).write_bytes(b"")
    plugin = launch(faulted)
    assert plugin.healthy() == set()
    wait_until("it to be stored", Store(tmp_path / "state").read_status)
    assert "stored faults could not be read" in nomad_gpu("health", status=1).stdout
    nomad_gpu("health", "clear", "all")
    plugin.wait_for_healthy([faulted.uuid(0), faulted.uuid(1)])


def test_a_newer_release_s_file_is_kept_and_nothing_is_trusted(faulted, launch, tmp_path):
    (tmp_path / "state/memory.json").write_text('{"format": 99}')
    plugin = launch(faulted)
    assert plugin.healthy() == set()
    wait_until("a status", Store(tmp_path / "state").read_status)
    assert (tmp_path / "state/memory.json").read_text() == '{"format": 99}'


def test_with_nowhere_to_write_faults_still_count(simulate, launch, tmp_path):
    gpus = simulate("l4", "l4")
    nomad_gpu("cordon", "1")
    plugin = launch(gpus)
    plugin.devices()
    (tmp_path / "state").rename(tmp_path / "gone")
    (tmp_path / "state").touch()
    gpus.xid(0, 119)
    plugin.wait_for_healthy([])
    wait_until("a warning", lambda: plugin.logged("will not outlast a reboot"))
    assert plugin.logged("keeping the cordons in memory only")
    assert "Xid 119" in nomad_gpu("health", status=1).stdout

    plugin.close()
    assert faulty_in(launch(gpus)) == [gpus.uuid(0)]


def test_a_state_dir_that_is_removed_is_written_again(faulted, launch, tmp_path):
    launch(faulted).devices()
    store = Store(tmp_path / "state")
    wait_until("a status", store.read_status)
    (tmp_path / "state").rename(tmp_path / "gone")
    wait_until("the fault", lambda: store.read_status() and store.read_observed().health.faults)


def faulty_in(plugin):
    return [id_ for id_, each in plugin.devices().items() if "fault" in each.health_description]


def test_no_xid_is_lost_while_another_gpu_hangs(simulate, launch):
    gpus = simulate(*["l4"] * 8)
    plugin = launch(gpus)
    plugin.stats()
    gpus.change(0, hung=True)
    for index in range(1, 7):
        time.sleep(0.7)  # spreads them over the call's deadline and the scan after it
        gpus.xid(index, 95)
    plugin.wait_for_healthy([gpus.uuid(7)])


def test_neither_a_failing_gpu_nor_a_new_library_waits_for_the_full_rescan(simulate, launch):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus, fingerprint_period="1h")
    plugin.devices()
    gpus.change(0, errors={"*": Code.UNKNOWN})
    plugin.wait_for_healthy([gpus.uuid(1)])
    gpus.change(0, errors={})
    plugin.wait_for_healthy([gpus.uuid(0), gpus.uuid(1)])

    with gpus.edit() as machine:
        machine.start_error = Code.LIB_RM_VERSION_MISMATCH
    (gpus.root / "etc").mkdir()
    (gpus.root / "etc/ld.so.cache").touch()
    plugin.wait_for_healthy([])


def test_a_gpu_that_dropped_out_of_the_count_returns(simulate, launch):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus, fingerprint_period="1h")
    plugin.devices()
    with gpus.edit() as machine:
        card = machine.cards.pop()
    plugin.wait_for_healthy([gpus.uuid(0)])
    wait_until("its probe to end", lambda: len(children(plugin.process.pid)) == 1)
    with gpus.edit() as machine:
        machine.cards.append(card)
    plugin.wait_for_healthy([gpus.uuid(0), gpus.uuid(1)])


def test_a_contained_ecc_error_is_the_application_s(simulate, launch):
    gpus = simulate("h100", "h100")
    plugin = launch(gpus)
    plugin.devices()
    with gpus.edit() as machine:
        for index, card in enumerate(machine.cards):
            card.uncorrectable_errors = 1
            machine.emit(index, ECC_EVENT)
    gpus.xid(1, 94)
    wait_until("the Xid", lambda: plugin.logged("Xid 94"))
    plugin.wait_for_healthy([gpus.uuid(1)])


def test_a_driver_that_hangs_as_a_whole(simulate, launch):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus)
    plugin.stats()
    for hung, healthy in ((True, []), (False, [gpus.uuid(0), gpus.uuid(1)])):
        with gpus.edit() as machine:
            machine.hanging_start = machine.cards[0].hung = machine.cards[1].hung = hung
        plugin.wait_for_healthy(healthy)
        assert len(children(plugin.process.pid)) <= 3


def test_the_monitor_outlives_a_bug(simulate, tmp_path, monkeypatch, caplog):
    simulate("l4")
    real, calls = monitor.build_inventory, []

    def once_broken(*arguments):
        calls.append(arguments)
        return real(*arguments) if len(calls) > 1 else 1 / 0

    monkeypatch.setattr(monitor, "build_inventory", once_broken)
    watching = monitor.Monitor(Config(state_dir=str(tmp_path / "state")))
    # Ends the loop, which nothing else does.
    monkeypatch.setattr(watching.keeper, "save", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        watching.run()
    watching._watcher.let_go()
    assert len(watching.snapshot.inventory.schedulable) == 1
    assert "unexpected ZeroDivisionError" in caplog.text
