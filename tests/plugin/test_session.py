"""The child process: one request about many GPUs, and its death in a scan."""

import os
import signal

import pytest
from support.processes import children

from nomad_gpu.errors import HungError
from nomad_gpu.nvidia.requests import Requests
from nomad_gpu.nvidia.scan import Options, open_and_scan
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
