"""The name of an agent's node, from its command line and its config."""

import socket
import subprocess
import sys

import pytest

from nomad_gpu.agent.node_name import node_name_of


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["-dev", "-node-class", "big"], socket.gethostname()),
        (["-config", "a.hcl"], 'gpu "é" 1'),
        (["-config=a.hcl", "--config", "b.json"], "later"),
        (["-config=missing.hcl", "-node", "one", "-node=a=b"], "a=b"),
        ([b"-node=\xff"], "?"),
        (["-config=missing.hcl"], ""),
    ],
)
def test_a_flag_comes_before_the_config_and_that_before_the_host(tmp_path, flags, name):
    (tmp_path / "a.hcl").write_text('name = "gpu \\"é\\" 1"\n')
    (tmp_path / "b.json").write_text('{"name": "later"}')
    command = [sys.executable, "-c", "print(flush=True); input()", "agent", *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as agent:
        agent.stdout.readline()
        found = node_name_of(agent.pid)
        agent.communicate(b"\n")
    assert found == name
