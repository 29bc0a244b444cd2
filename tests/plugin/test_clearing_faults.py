"""What clears a stored fault, and what cannot. No Nomad API is in reach."""

import pytest
from support.manual import PAGE_WIDTH, assert_shown
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.usefixtures("config_file")


def test_a_reboot_clears_a_fault(faulted, launch):
    printed = nomad_gpu("health", env=PAGE_WIDTH, status=1).stdout
    assert_shown("docs/health.md", "nomad-gpu health", printed)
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


def test_clearing_while_the_plugin_is_down_does_not_hide_a_rename(simulate, launch, tmp_path):
    gpus = simulate("h100")
    plugin = launch(gpus)
    plugin.reserve(gpus.uuid(0))
    wait_until("it to be stored", lambda: Store(tmp_path / "state").read_observed().names)
    plugin.close()
    gpus.change(0, name="NVIDIA H100")
    nomad_gpu("health", "clear", "all")
    assert "renamed" in launch(gpus).devices()[gpus.uuid(0)].health_description
