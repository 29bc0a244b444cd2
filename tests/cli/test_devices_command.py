import json
import os
import pty
import re
import subprocess
import sys
import termios

import pytest
from support.cluster import HALVES
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")
SEVENTHS = dict.fromkeys(range(7), "1g.10gb")


def test_shows_each_gpu_with_its_instances(simulate):
    gpus = simulate("l4", "a100", mig={1: HALVES})
    lines = nomad_gpu("devices").stdout.splitlines()
    for words in (
        ("device=0", "23034 MiB", gpus.uuid(0)),
        ("MIG on", gpus.uuid(1)),
        ("device=1:1", "3g.20gb", "19968 MiB", gpus.mig_uuids(1)[1]),
    ):
        assert any(all(word in line for word in words) for line in lines), words

    described = json.loads(nomad_gpu("devices", "--json").stdout)["gpus"]
    assert [each["docker_device"] for each in described[1]["devices"]] == [
        "device=1:0",
        "device=1:1",
    ]


@pytest.mark.parametrize(
    ("model", "layout", "widths", "gap"),
    [
        ("a100", {0: "2g.10gb", 4: "3g.20gb"}, [16, 32], 16),
        ("a30", {0: "1g.6gb", 2: "2g.12gb"}, [16, 32], 16),
        ("rtxpro6000", {0: "1g.24gb", 6: "2g.48gb"}, [16, 32], 16),
        ("h200", {0: "1g.18gb", 4: "1c.3g.71gb"}, [8, 10, 11, 11], 24),
    ],
)
def test_slices_are_drawn_to_scale(simulate, model, layout, widths, gap):
    simulate(model, mig={0: layout})
    row = nomad_gpu("devices").stdout.splitlines()[1]
    assert [len(cell) for cell in re.findall(r"\[.*?]", row)] == widths
    assert "]" + " " * gap + "[" in row


def test_bars_show_memory_in_use(simulate, sleeper):
    simulate("a100", mig={0: HALVES}).start_process(0, sleeper.pid, 19968 // 3, slot=1)
    assert f"[{'.' * 30}][{'#' * 10}{'.' * 20}]" in nomad_gpu("top").stdout


def test_56_slices_and_long_names_fit_in_80_columns(simulate):
    layouts = {**dict.fromkeys(range(8), SEVENTHS), 8: {0: "1g.24gb+me.all"}}
    simulate(*["h100"] * 8, "rtxpro6000", "gb10", mig=layouts)
    nomad_gpu("cordon", "8", "--reason", "the fan is loud " * 12)
    for command in ("devices", "top"):
        output = nomad_gpu(command).stdout
        assert max(map(len, output.splitlines())) <= 80
        assert "\x1b" not in output
        assert "cordoned" in output


def test_top_is_live_lets_go_of_a_drained_gpu_and_restores_the_terminal(simulate, launch):
    gpus = simulate(*["h100"] * 8, mig=dict.fromkeys(range(8), SEVENTHS))
    launch(gpus).devices()
    ours, theirs = pty.openpty()
    termios_before, seen = termios.tcgetattr(theirs), []
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "80", "LINES": "24"}
    command = [sys.executable, "-m", "nomad_gpu.cli", "top", "--interval", "0.2"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as top:

        def shows(pattern):
            seen.append(os.read(ours, 65536).decode())
            return re.search(pattern, re.sub(r"\x1b\[[\d;?]*\w", "", "".join(seen[-9:])))

        try:
            wait_until("every GPU", lambda: shows(r"GPU 7 +healthy"))
            gpus.xid(2, 151)
            wait_until("the fault", lambda: shows(r"GPU 2 +FAULTY"))
            nomad_gpu("drain", "5", "--force", status=1)  # without Nomad, it cannot be sure
            wait_until("the drain", lambda: shows(r"GPU 5 +drained") and not gpus.is_open(5))
        finally:
            os.write(ours, b"q")
            wait_until("the end", lambda: shows("") and "\x1b[?1049l" in "".join(seen[-2:]))
        assert top.wait() == 0
    assert termios.tcgetattr(theirs) == termios_before
    assert not re.search(r"\x1b\[(\d;)?3\dm", "".join(seen))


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
