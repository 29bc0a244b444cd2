import json

import pytest
from support.cluster import HALVES
from support.processes import nomad_gpu

from nomad_gpu.sim.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


def test_shows_each_gpu_with_its_instances(simulate):
    gpus = simulate("l4", "a100", mig={1: HALVES})
    lines = nomad_gpu("devices").stdout.splitlines()
    for words in (
        ("device=0", "23034 MiB", gpus.uuid(0)),
        ("GPU 1", "MIG on", gpus.uuid(1)),
        ("device=1:1", "3g.20gb", "19968 MiB", gpus.mig_uuids(1)[1]),
    ):
        assert any(all(word in line for word in words) for line in lines), words

    described = json.loads(nomad_gpu("devices", "--json").stdout)["gpus"]
    assert [each["docker_device"] for each in described[1]["devices"]] == [
        "device=1:0",
        "device=1:1",
    ]


def test_driver_text_is_not_markup(simulate):
    with simulate("l4").edit() as machine:
        machine.cards[0].name = "[bold]L4[/]\x1b[2J"
    assert "[bold]L4[/]\\x1b[2J" in nomad_gpu("devices").stdout


def test_without_a_driver_it_says_why(simulate):
    with simulate("l4").edit() as machine:
        machine.start_error = Code.LIBRARY_NOT_FOUND
    assert "install the NVIDIA driver" in nomad_gpu("devices", status=1).stderr


def test_the_simulator_is_never_a_fallback(tmp_path):
    result = nomad_gpu("devices", env={"NOMAD_GPU_SIMULATOR": str(tmp_path)}, status=1)
    assert "holds no simulated GPUs" in result.stderr
