"""With no agent. Each case breaks a working node in one way."""

import json
import os
import socket
from types import SimpleNamespace

import pytest
from support.processes import nomad_gpu

from nomad_gpu.agent import launcher
from nomad_gpu.sim.nvml.codes import Code


@pytest.fixture
def node(simulate, tmp_path, monkeypatch):
    def configure(config="", label="nomad-gpu", more=""):
        (tmp_path / "agent.hcl").write_text(f"""
            data_dir = "{tmp_path}"
            client {{ enabled = true }}
            plugin "{label}" {{
              config {{
                state_dir = "{tmp_path}/state"
                nomad {{ address = "http://127.0.0.1:{closed.getsockname()[1]}" }}
                {config}
              }}
            }}
            {more}""")

    def docker(*runtimes):
        (tmp_path / "docker").write_text(f"#!/bin/sh\necho '{json.dumps(dict.fromkeys(runtimes))}'")
        (tmp_path / "docker").chmod(0o755)

    monkeypatch.setenv("NOMAD_GPU_CONFIG", str(tmp_path / "agent.hcl"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        configure()
        docker("runc", "nvidia")
        yield SimpleNamespace(
            gpus=simulate("a100", "l4"),
            launcher=launcher.install(tmp_path / "plugins").path,
            state=tmp_path / "state",
            configure=configure,
            docker=docker,
        )


def test_a_sound_node_passes_without_an_agent_and_is_left_as_it_was(node):
    output = nomad_gpu("doctor").stdout
    assert "FAIL" not in output
    assert "warn agent" in output
    assert not node.state.exists()


def start_error(node, code):
    with node.gpus.edit() as machine:
        machine.start_error = code


def move_the_interpreter(node):
    python = launcher.interpreter_of(node.launcher)
    node.launcher.write_text(node.launcher.read_text().replace(python, "/gone/bin/python"))


def add_hashicorps(node):
    node.launcher.with_name("nomad-device-nvidia").write_text("binary")
    node.configure(more='plugin "nomad-device-nvidia" {}')


def damage_the_state(node):
    node.state.mkdir()
    (node.state / "state.json").write_text("{")


CASES = [
    (lambda n: start_error(n, Code.LIBRARY_NOT_FOUND), "driver", "install the NVIDIA driver"),
    (lambda n: start_error(n, Code.LIB_RM_VERSION_MISMATCH), "driver", "reload the module"),
    (lambda n: n.gpus.change(1, errors={"*": Code.GPU_IS_LOST}), "driver", "dmesg"),
    (lambda n: n.launcher.unlink(), "launcher", "`nomad-gpu install`"),
    (lambda n: n.launcher.chmod(0o644), "launcher", "`nomad-gpu install`"),
    (lambda n: n.launcher.write_text("binary"), "launcher", "`nomad-gpu install --force`"),
    (move_the_interpreter, "launcher", "`nomad-gpu install`"),
    (lambda n: n.configure(label="nvidia-gpu"), "label", 'change it to `plugin "nomad-gpu"`'),
    (add_hashicorps, "rivals", "remove its block"),
    (lambda n: n.configure("ignore_gpu_ids = []"), "config", "ignored_gpu_ids"),
    (lambda n: n.configure('metrics_address = "9835"'), "config", "correct that"),
    (lambda n: n.configure("enabled = false"), "config", "remove it"),
    (lambda n: n.configure(more="client {"), "config", ""),
    (lambda n: n.configure(more="acl {}\nacl {}"), "config", ""),
    (lambda n: n.configure('ignored_gpu_ids = ["0"]'), "matches", "whole UUIDs"),
    (lambda n: n.configure('share { match = ["L4"]\nreplicas = 2 }'), "matches", "NVIDIA L4"),
    (lambda n: n.gpus.partition(0, {}), "mig", "mig apply --gpu 0 --layout off"),
    (lambda n: n.gpus.change(0, mig_pending=True), "mig", "nvidia-smi -r -i 0"),
    (lambda n: n.gpus.change(1, recovery_action=2), "health", "reboot"),
    (lambda n: n.docker("runc"), "docker", "nvidia-ctk runtime configure"),
    (lambda n: n.state.touch(), "state", "check state_dir"),
    (damage_the_state, "state", "uncordon all"),
]


@pytest.mark.parametrize(("harm", "name", "fix"), CASES)
def test_one_fault_fails_one_check_with_its_fix(node, harm, name, fix):
    harm(node)
    checks = json.loads(nomad_gpu("doctor", "--json", status=1).stdout)["checks"]
    (failure,) = (check for check in checks if check["result"] == "fail")
    assert failure["name"] == name
    assert failure["fix"]
    assert fix in failure["fix"]
