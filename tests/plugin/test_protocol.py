"""The go-plugin life cycle."""

import os
import re
import signal
import stat
import subprocess

import grpc
import pytest
from support.host import PluginHost
from support.processes import children, is_running

from nomad_gpu import __version__
from nomad_gpu.agent import launcher
from nomad_gpu.sim.nomad.agent import wait_until


def test_run_by_hand_it_says_what_it_is(tmp_path):
    path = launcher.install(tmp_path).path
    result = subprocess.run([path], env={}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "a Nomad device plugin" in result.stderr


def test_handshake_health_and_shutdown(simulate, launch):
    plugin = launch(simulate("l4"))
    assert re.fullmatch(r"1\|2\|unix\|/\S+\|grpc\n", plugin.handshake)
    assert stat.S_IMODE(plugin.socket.parent.stat().st_mode) == 0o700
    assert plugin.call("Check", service="plugin").status == 1
    info = plugin.call("PluginInfo")
    assert (info.type, info.plugin_version) == (3, __version__)

    plugin.process.send_signal(signal.SIGINT)
    assert len(plugin.devices()) == 1
    (child,) = children(plugin.process.pid)
    assert {os.readlink(f"/proc/{child}/fd/{n}") for n in (1, 2)} == {os.devnull}  # noqa: PTH115

    plugin.call("Shutdown")
    assert plugin.process.wait(10) == 0
    assert not plugin.socket.parent.exists()
    wait_until("the child to end", lambda: not is_running(child))


def test_a_child_stuck_in_the_driver_dies_with_the_plugin(simulate, launch):
    gpus = simulate("l4")
    plugin = launch(gpus)
    plugin.stats()
    with gpus.edit() as machine:
        machine.cards[0].hung = True
    stuck = children(plugin.process.pid)
    plugin.process.kill()
    plugin.process.wait()
    wait_until("the child to end", lambda: not any(map(is_running, stuck)))

    launch(gpus)
    assert stuck
    assert not plugin.socket.parent.exists()


def test_a_long_temporary_folder_still_gives_a_usable_socket(tmp_path):
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    plugin = PluginHost(tmp_path, {"TMPDIR": str(deep)})
    try:
        assert plugin.call("Check").status == 1
    finally:
        plugin.close()
    assert not plugin.socket.parent.exists()


def test_set_config_has_no_side_effects(simulate, launch, tmp_path):
    plugin = launch(simulate("l4"))
    assert not children(plugin.process.pid)
    assert not (tmp_path / "state").exists()


def test_disabled_never_opens_nvml(simulate, launch):
    gpus = simulate("l4")
    plugin = launch(gpus, enabled=False)
    assert plugin.devices() == {}
    with pytest.raises(grpc.RpcError, match="enabled = false"):
        plugin.reserve(gpus.uuid(0))
    assert not (gpus.folder / "hold-driver").exists()


def test_a_killed_child_is_replaced(simulate, launch):
    gpus = simulate("l4")
    plugin = launch(gpus)
    plugin.stats()
    (child,) = children(plugin.process.pid)
    os.kill(child, signal.SIGKILL)
    wait_until("a new child", lambda: set(children(plugin.process.pid)) - {child})
    plugin.wait_for_healthy([gpus.uuid(0)])


def test_log_lines_are_what_nomad_parses_and_driver_text_stays_text(simulate, launch):
    gpus = simulate("l4")
    with gpus.edit() as machine:
        machine.cards[0].name = 'L4\x1b[2J\n{"@level": 1}'
    plugin = launch(gpus)
    assert list(plugin.groups()) == ['L4\\x1b[2J\\n{"@level": 1}']
    (line,) = plugin.logged("offering")
    assert line["@level"] == "info"
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00", line["@timestamp"])
