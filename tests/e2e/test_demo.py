"""`nomad-gpu demo`: what it shows, and that it leaves nothing behind."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.cluster import KEEPS_BATCH_JOBS, release_in
from support.manual import PAGE_WIDTH, assert_shown, commands_in
from support.processes import nomad_gpu

from nomad_gpu.cli.demo import demo as demo_command
from nomad_gpu.errors import RefusedError
from nomad_gpu.sim.nomad import live_agents
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nomad.cluster import Cluster


@pytest.fixture
def scratch(nomad, monkeypatch):
    """The demo's temporary folder. Afterwards no file or process of the demo may remain."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)
        assert list(Path(folder).iterdir()) == []
        marker = f"NOMAD_GPU_CLUSTER={folder}".encode()
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                assert marker not in environ.read_bytes()


def start_demo(*flags):
    command = [sys.executable, "-m", "nomad_gpu.cli", "demo", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def test_demo_shows_a_card_reshaped_for_a_job_an_urgent_job_a_new_layout_and_the_fleet(
    scratch, nomad
):
    output = nomad_gpu("demo", env=PAGE_WIDTH).stdout
    assert len(re.findall(r"nvidia/gpu/NVIDIA A100-SXM4-40GB\[GPU-", output)) >= 3
    assert re.search(r"NOMAD_GPU_DOCKER_DEVICE=device=MIG-", output)
    assert output.count("MIG 1g.5gb[MIG-") == 7

    # An empty line separates a command's output from the demo's next words.
    printed = {command: text.split("\n\n")[0] for command, text in commands_in(output)}
    assert_shown("README.md", "nomad-gpu queue", printed["nomad-gpu queue"])
    assert_shown("README.md", "nomad-gpu history", printed["nomad-gpu history"])
    ran, *urgent = (
        text for command, text in printed.items() if command.startswith("nomad-gpu run")
    )
    assert "asks for nvidia/10GB@default" in ran
    assert ran.endswith("\n9984")
    if release_in(subprocess.check_output([nomad, "version"], text=True)) >= KEEPS_BATCH_JOBS:
        (said,) = urgent
        assert re.search(r"preempting 1 allocation.*\nGPU-\S+$", said, re.DOTALL)
        assert "preempted for" in " ".join(printed["nomad-gpu history --last 3"].split())
    else:
        assert "leaves out preemption" in output and not urgent
    faults = printed["nomad-gpu health --cluster"]
    assert_shown("docs/fleet.md", "nomad-gpu health --cluster", faults)
    # A machine that cannot close one GPU alone adds a note that says so.
    reset = re.sub(r"Note: .*\n", "", printed["nomad-gpu reset 1 --node gpu-node-2"])
    assert_shown("docs/fleet.md", "nomad-gpu reset 1 --node gpu-node-2", reset)


def test_as_root_it_refuses_to_run_beside_a_live_agent(cluster, monkeypatch):
    agent = cluster.server.process.pid
    assert agent not in live_agents.live_agents()
    # An agent that really lacked the mark would stop the demos of other tests.
    monkeypatch.setattr(live_agents, "CLUSTER_MARK", "ANOTHER_MARK")
    assert agent in live_agents.live_agents()
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    refusal = CliRunner().invoke(demo_command).exception
    assert isinstance(refusal, RefusedError)
    assert "a Nomad agent is running" in refusal.cause
    assert "other than root" in refusal.fix
    with pytest.raises(RefusedError, match="a Nomad agent is running"):
        Cluster(cluster.nomad)  # as the tests, the soak and the benchmarks would start
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    live_agents.refuse_beside_a_live_agent()


def test_ctrl_c_during_start_up_leaves_nothing(scratch):
    with start_demo() as demo:
        wait_until("the client", lambda: list(scratch.glob("*/gpu-node-1/agent.log")))
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait() == 1


def test_keep_leaves_a_cluster_to_explore_until_ctrl_c(scratch):
    with start_demo("--keep") as demo:
        exports = []
        for line in demo.stdout:
            exports += [line] if line.startswith("export") else []
            if line.startswith("nomad-gpu ui "):
                break
        script = "".join(exports) + "nomad job status && nomad-gpu devices"
        explored = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait() == 0
    assert re.search(r"demo +batch +50 ", explored.stdout)
    assert "device=0" in explored.stdout
