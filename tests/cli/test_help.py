import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from support.processes import nomad_gpu

from nomad_gpu import __version__
from nomad_gpu.cli.main import COMMANDS, main
from nomad_gpu.sim.nomad.agent import wait_until


def leaves(command):
    names = command.list_commands(None) if isinstance(command, click.Group) else ()
    members = [command.get_command(None, name) for name in names]
    return [leaf for each in members for leaf in leaves(each)] or [command]


def test_every_command_has_an_example():
    assert [command.name for command in leaves(main) if "Example" not in command.help] == []


@pytest.mark.own_process
@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_loads_by_itself(name):
    """Elsewhere, commands share the modules of the tests' process."""
    assert nomad_gpu(name, "--help").stdout.startswith(f"Usage: nomad-gpu {name} ")


@pytest.mark.own_process
def test_version():
    assert __version__ in nomad_gpu("--version").stdout


def test_bash_completes_commands_and_gpus(simulate, launch, config_file, tmp_path):
    launch(simulate("l4", "l4")).devices()
    wait_until("the GPUs to be stored", (tmp_path / "state/memory.json").exists)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def completed(words):
        script = (
            f"source <(nomad-gpu completion bash); COMP_WORDS=(nomad-gpu {words}); "
            "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _nomad_gpu_completion nomad-gpu; "
            'echo "${COMPREPLY[@]}"'
        )
        return subprocess.check_output(["bash", "-c", script], env=env, text=True).split()

    assert completed("un") == ["uncordon", "uninstall"]
    assert completed("drain ''") == ["all", "0", "1"]
