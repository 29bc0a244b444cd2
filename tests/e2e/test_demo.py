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
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until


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


def test_demo_shows_a_card_reshaped_for_a_job_a_new_layout_and_the_fleet(scratch):
    output = nomad_gpu("demo").stdout
    assert len(re.findall(r"nvidia/gpu/NVIDIA A100-SXM4-40GB\[GPU-", output)) >= 3
    assert re.search(r"NOMAD_GPU_DOCKER_DEVICE=device=3:0", output)
    assert "made 3g.40gb in place of a whole GPU, for demo" in " ".join(output.split())
    assert output.count("MIG 1g.5gb[MIG-") == 7
    assert re.search(r"gpu-node-2 +1 +FAULTY", output)
    assert "GPU 1 was reset, and is back in service" in output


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
            if "export PATH" in line:
                break
        script = "".join(exports) + "nomad job status && nomad-gpu devices"
        explored = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait() == 0
    assert re.search(r"demo +service +50 +running", explored.stdout)
    assert "device=0" in explored.stdout
