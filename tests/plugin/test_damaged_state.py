"""A state_dir that is damaged, too new, unwritable or removed. No Nomad API is in reach."""

import shutil

import pytest
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.usefixtures("config_file")


def faulty_in(plugin):
    return [id_ for id_, each in plugin.devices().items() if "fault" in each.health_description]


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


def test_a_layout_is_restored_though_no_run_s_lock_can_be_made(simulate, launch, tmp_path):
    gpus = simulate("h100")
    nomad_gpu("mig", "apply", "--gpu", "0", "--layout", "3g.40gb:2", "--force")
    shutil.rmtree(tmp_path / "state/runs")
    (tmp_path / "state/runs").touch()
    gpus.reboot()
    assert len(launch(gpus).healthy()) == 2
