"""`--json` on commands that act, and local commands on a machine with no GPU."""

import json

import pytest
from support.cluster import HALVES
from support.gpus import set_machine
from support.processes import nomad_gpu

from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


def changed(line, *more, status=0):
    answer = json.loads(nomad_gpu(*line.split(), *more, "--json", status=status).stdout)
    assert (answer["error"] is None) == (status == 0)
    return answer["changed"]


def test_each_acting_command_says_whether_it_changed_anything(simulate, tmp_path):
    simulate("a100", mig={0: HALVES})
    for line, status in [
        ("cordon 0 --reason fan", 0),
        ("drain 0 --force", 1),  # without Nomad, it cannot be sure that the GPU is empty
        ("uncordon 0", 0),
        ("mig apply --gpu 0 --layout 7g.40gb --force", 0),
        (f"install --plugin-dir {tmp_path}/plugins", 0),
        (f"uninstall --plugin-dir {tmp_path}/plugins --yes", 0),
    ]:
        assert [changed(line, status=status) for _ in range(2)] == [True, False], line
    assert not changed("resume")
    assert not changed("cordon 9", status=1)
    assert not changed(f"mig apply --file {tmp_path}/none.yaml", status=1)


def test_health_clear_says_so_too(faulted):
    assert [changed("health clear 0") for _ in range(2)] == [True, False]


def test_a_machine_with_no_gpu_is_pointed_to_the_fleet(simulate, monkeypatch):
    set_machine(simulate("l4"), start_error=Code.LIBRARY_NOT_FOUND)
    for line, form in [
        ("devices", "nomad-gpu nodes"),
        ("topology", "on the node itself"),
        ("health", "health --cluster"),
        ("top", "top --cluster"),
        ("drain 0", "--node NAME"),
        ("mig plan --gpu 0 --layout off", "--node NAME"),
    ]:
        assert form in nomad_gpu(*line.split(), status=1).stderr
    monkeypatch.setenv("NOMAD_GPU_CONFIG", "/dev/null")
    assert "history --node" in nomad_gpu("history").stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("cordon", "0", "--node", ""),
        ("cordon", "0", "--node-pool", " "),
        ("cordon", "0", "--max-parallel", "2"),
        ("health", "--node", "gpu-1", "clear", "0"),
        ("health", "--json", "clear", "0"),
    ],
)
def test_a_command_that_is_meant_for_other_nodes_never_runs_here(simulate, arguments, tmp_path):
    simulate("l4")
    nomad_gpu(*arguments, status=2)
    assert not (tmp_path / "state").exists()
