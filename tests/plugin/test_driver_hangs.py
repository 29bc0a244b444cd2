"""A driver that hangs, for one GPU or as a whole. No Nomad API is in reach."""

import time

import pytest
from support.processes import children

pytestmark = pytest.mark.usefixtures("config_file")


def test_no_xid_is_lost_while_another_gpu_hangs(simulate, launch):
    gpus = simulate(*["l4"] * 8)
    plugin = launch(gpus)
    plugin.stats()
    gpus.change(0, hung=True)
    for index in range(1, 7):
        time.sleep(0.7)  # spreads them over the call's deadline and the scan after it
        gpus.xid(index, 95)
    plugin.wait_for_healthy([gpus.uuid(7)])


def test_a_driver_that_hangs_as_a_whole_takes_every_gpu_out_until_it_answers(simulate, launch):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus)
    plugin.stats()
    for hung, healthy in ((True, []), (False, [gpus.uuid(0), gpus.uuid(1)])):
        with gpus.edit() as machine:
            machine.hanging_start = machine.cards[0].hung = machine.cards[1].hung = hung
        plugin.wait_for_healthy(healthy)
        assert len(children(plugin.process.pid)) <= 3
