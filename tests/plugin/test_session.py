"""The child process: one request about many GPUs, its death in a scan, and its MIG indexes."""

import os
import signal
from unittest.mock import patch

import pytest
from support.processes import children

from nomad_gpu.errors import HungError
from nomad_gpu.nvidia.requests import Requests
from nomad_gpu.nvidia.scan import Options, open_and_scan, scan_once
from nomad_gpu.nvidia.session import Session


def test_a_hang_is_blamed_on_the_gpu_that_hangs(simulate):
    gpus = simulate("l4", "l4", "l4", "l4")
    with Session() as session:
        uuids = [session.read_gpu(position).uuid for position in range(4)]
        assert list(session.ask_each(Requests.sample, uuids)) == uuids

        gpus.change(2, hung=True)
        ((uuid, error),) = session.ask_each(Requests.sample, uuids).items()
    assert (uuid, type(error)) == (uuids[2], HungError)


@pytest.mark.parametrize("is_starting", [True, False])
@pytest.mark.parametrize("deaths", [1, 2])
def test_only_a_second_death_of_the_child_fails_a_scan(simulate, is_starting, deaths):
    gpus, killed = simulate("l4"), []
    others = set(children(os.getpid(), "nvidia.child"))

    def stall(stalled):
        with gpus.edit() as machine:
            machine.hanging_start, machine.cards[0].hung = stalled and is_starting, stalled

    def kill_child():
        if len(killed) < deaths and (is_starting or gpus.read().starts > len(killed)):
            (pid,) = set(children(os.getpid(), "nvidia.child")) - others
            os.kill(pid, signal.SIGKILL)
            killed.append(pid)
            stall(len(killed) < deaths)

    stall(True)
    session, scan = open_and_scan(options=Options(meanwhile=kill_child))
    if session:
        session.close()
    assert len(killed) == deaths
    assert bool(scan.gpus) == (deaths == 1)
    assert bool(scan.outage or scan.failures) == (deaths == 2)


@pytest.mark.parametrize("change", ["removed", "added"])
def test_a_scan_that_meets_a_mig_change_has_the_indexes_of_a_new_process(simulate, change):
    gpus = simulate("h100", mig={0: {0: "1g.10gb", 1: "1g.10gb"}})
    with Session() as old:
        old.read_gpu(0)
        gpus.partition(0, {1: "1g.10gb"} if change == "removed" else {1: "1g.10gb", 4: "3g.40gb"})
        slots = {mig.uuid: mig.slot for mig in old.read_gpu(0).mig_devices}
        fresh = {uuid: slot for slot, uuid in enumerate(gpus.mig_uuids(0))}
        assert slots.keys() == fresh.keys() and slots != fresh

        sessions = iter([old])
        with patch("nomad_gpu.nvidia.scan.Session", lambda *a: next(sessions, None) or Session(*a)):
            (gpu,) = scan_once().gpus
    assert {mig.uuid: mig.slot for mig in gpu.mig_devices} == fresh
