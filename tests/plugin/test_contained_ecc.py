"""An ECC error that the driver contains is no fault of the GPU. No Nomad API is in reach."""

import pytest

from nomad_gpu.sim.hardware import ECC_EVENT
from nomad_gpu.sim.nomad.agent import wait_until

pytestmark = pytest.mark.usefixtures("config_file")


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
