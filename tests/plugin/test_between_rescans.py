"""What the plugin notices without waiting for fingerprint_period. No Nomad API is in reach."""

import pytest
from support.processes import children

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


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
