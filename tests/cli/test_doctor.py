"""With no agent. Each case breaks a working node in one way."""

import json
import os
import re
import shutil
import socket
from types import SimpleNamespace

import pytest
from support.cluster import HALVES
from support.podman import install_toolkit
from support.processes import nomad_gpu

from nomad_gpu.agent import launcher
from nomad_gpu.sim.nvml.codes import Code

TOOLKIT = "etc/nvidia-container-runtime/config.toml"
STATIC_CDI = '[nvidia-container-runtime]\nmode = "cdi"\n'
VARIABLE_OFF = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
TO_AUTO = "--set nvidia-container-runtime.mode=auto"
ELSEWHERE = "GPU-11111111-2222-3333-4444-555555555555"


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

    def program(name, output):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'")
        (tmp_path / name).chmod(0o755)

    def docker(default="runc", **paths):
        runtimes = {name: {"path": path} for name, path in {"runc": "runc", **paths}.items()}
        program("docker", json.dumps({"Runtimes": runtimes, "DefaultRuntime": default}))

    monkeypatch.setenv("NOMAD_GPU_CONFIG", str(tmp_path / "agent.hcl"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        configure()
        docker(nvidia="nvidia-container-runtime")
        yield SimpleNamespace(
            gpus=simulate("a100", "l4"),
            launcher=launcher.install(tmp_path / "plugins").path,
            state=tmp_path / "state",
            configure=configure,
            docker=docker,
            program=program,
        )


def found(result):
    """The checks with this result, apart from the one that fails for want of an agent."""
    checks = json.loads(nomad_gpu("doctor", "--json", status=1).stdout)["checks"]
    return [each for each in checks if each["result"] == result and each["name"] != "agent"]


def about(name):
    """What the checks of one topic say, as text."""
    checks = json.loads(nomad_gpu("doctor", "--json", status=1).stdout)["checks"]
    lines = ("{result}: {finding}; {fix}".format(**each) for each in checks if each["name"] == name)
    return "\n".join(lines)


def write(node, path, text):
    (node.gpus.root / path).parent.mkdir(parents=True, exist_ok=True)
    (node.gpus.root / path).write_text(text)


def test_a_sound_node_fails_only_for_want_of_an_agent_and_is_left_as_it_was(node):
    output = nomad_gpu("doctor", status=1).stdout
    assert output.count("FAIL") == 1
    assert "FAIL agent" in output
    assert "start Nomad" in output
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


def stop_docker(node):
    node.program("docker", '{"Runtimes": null, "DefaultRuntime": ""}')
    node.configure(more='plugin "docker" {}')


def hand_out_every_gpu_beside_nodes(node):
    node.docker("gpu", gpu="/usr/bin/nvidia-container-runtime")
    node.configure('device_delivery = "nodes"')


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
    (lambda n: n.configure('mig_on_demand { match = ["A100*"] }'), "matches", "NVIDIA A100"),
    (lambda n: n.gpus.partition(0, {}), "mig", "mig apply --gpu 0 --layout off"),
    (lambda n: n.gpus.change(0, mig_pending=True), "mig", "nvidia-smi -r -i 0"),
    (lambda n: n.gpus.change(1, recovery_action=2), "health", "reboot"),
    (lambda n: n.docker(), "docker", "nvidia-ctk runtime configure"),
    (stop_docker, "docker", "start Docker"),
    (hand_out_every_gpu_beside_nodes, "docker", '"default-runtime" to "runc"'),
    (lambda n: write(n, TOOLKIT, f"\ufeff{VARIABLE_OFF}"), "docker", "unprivileged=true"),
    (lambda n: write(n, TOOLKIT, STATIC_CDI), "docker", TO_AUTO),
    (lambda n: write(n, TOOLKIT, "nvidia-container-runtime.mode = 'CDI'"), "docker", TO_AUTO),
    (lambda n: write(n, TOOLKIT, "mode = cdi"), "docker", "correct that"),
    (lambda n: n.docker(nvidia="/bin/nvidia-container-runtime.cdi"), "docker", "in place of"),
    (lambda n: n.state.touch(), "state", "check state_dir"),
    (damage_the_state, "state", "uncordon all"),
]


@pytest.mark.parametrize(("harm", "name", "fix"), CASES)
def test_one_fault_fails_one_check_with_its_fix(node, harm, name, fix):
    harm(node)
    (failure,) = found("fail")
    assert failure["name"] == name
    assert failure["fix"]
    assert fix in failure["fix"]


def test_entries_that_suit_other_nodes_are_only_warned_of(node):
    node.configure(f"""
        ignored_gpu_ids = ["{ELSEWHERE}"]
        mig_on_demand {{ match = ["NVIDIA H100*"] }}
        share {{ match = ["NVIDIA L40S", "1g.10gb", "7", "NVIDIA L4", "*A100*"]\nreplicas = 2 }}
        share {{ replicas = 4 }}""")
    assert found("fail") == []
    assert about("matches").count("warn: ") == 6


def test_with_the_variable_off_the_default_runtime_gives_nothing_away(node):
    hand_out_every_gpu_beside_nodes(node)
    write(node, TOOLKIT, VARIABLE_OFF)
    assert found("fail") == []


def caps(*minors):
    return ["/dev/nvidia1", *(f"/dev/nvidia-caps/nvidia-cap{each}" for each in minors)]


@pytest.fixture
def listed(node):
    """What a fresh spec has for each device of a node whose A100 is in halves, and has minor 1."""
    node.gpus.partition(0, HALVES)
    first, second = node.gpus.mig_uuids(0)
    by_uuid = {first: caps(147, 148), second: caps(156, 157), node.gpus.uuid(1): ["/dev/nvidia0"]}
    return by_uuid | dict(zip(["0:0", "0:1", "1"], by_uuid.values(), strict=True))


def test_static_cdi_mode_is_judged_by_the_spec_that_tasks_would_get(node, listed):
    write(node, TOOLKIT, STATIC_CDI)
    path = install_toolkit(node.gpus, devices=listed | {"0:0": caps(156, 157)})
    assert about("docker").startswith("warn: ")
    node.configure('device_id_strategy = "index"')
    assert "gives 0:0 the /dev nodes of another device" in about("docker")
    node.configure("mig_on_demand {}")
    assert "the instances that the plugin makes on GPU 0" in about("docker")

    whole = {node.gpus.uuid(1): ["/dev/nvidia0"]}
    install_toolkit(node.gpus, devices=whole)
    node.configure()
    assert f"does not list {node.gpus.mig_uuids(0)[0]}" in about("docker")
    node.configure(f'ignored_gpu_ids = ["{node.gpus.uuid(0)}"]')
    assert about("docker").startswith("ok: ")
    shutil.copy(path, path.with_name("second.yaml"))
    assert "both list" in about("docker")

    install_toolkit(node.gpus, "590.48.01", "opt/cdi", whole)
    write(node, TOOLKIT, STATIC_CDI + "modes.cdi.spec-dirs = ['/var/run/cdi', '/opt/cdi']")
    assert about("docker").startswith("ok: ")
    (node.gpus.root / "usr/lib/libcuda.so.590.48.01").unlink()
    assert "libcuda.so.590.48.01, which does not exist" in about("docker")


def test_stale_instances_in_the_toolkit_s_spec_are_warned_of(node, listed):
    install_toolkit(node.gpus, devices=listed)
    assert about("cdi") == ""
    for stale in ({"0:1": caps(147, 148)}, {"0:2": caps(165, 166)}, {"MIG-gone": caps(165, 166)}):
        install_toolkit(node.gpus, devices=listed | stale)
        assert re.match(f"warn: .* lists {min(stale)} as it was.*cdi generate", about("cdi"))


ETC_ONLY = '[engine]\ncdi_spec_dirs = ["/etc/cdi"]'
PODMAN_CASES = [
    ("3.4.4", {}, "install Podman 4.1"),
    ("4.9.3", {"containers.conf": ETC_ONLY}, None),  # which does not know the key
    ("5.5.2", {}, 'cdi_spec_dirs = ["/etc/cdi","/var/run/cdi"]'),
    ("5.5.2", {"containers.conf": "engine.cdi_spec_dirs = ['/run/cdi/']"}, None),
    ("5.6.0", {"containers.conf": "engine.cdi_spec_dirs = ['/x', { append = true }]"}, None),
    ("5.6.0", {"containers.conf.d/cdi.conf": ETC_ONLY}, "containers.conf.d/cdi.conf"),
    ("5.6.0", {"containers.conf": "[engine"}, "correct that"),
]


@pytest.mark.parametrize(("version", "files", "fix"), PODMAN_CASES)
def test_podman_must_be_able_to_find_the_plugin_s_spec(node, version, files, fix):
    install_toolkit(node.gpus)
    node.configure("cdi = true", more='plugin "nomad-driver-podman" {}')
    node.program("podman", f"podman version {version}")
    for name, text in files.items():
        write(node, f"etc/containers/{name}", text)
    failures = [(each["name"], fix in each["fix"]) for each in found("fail")]
    assert failures == ([("podman", True)] if fix else [])
