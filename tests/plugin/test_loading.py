"""What the plugin does with a config that it cannot decode, and with files that do not load."""

import shutil
import subprocess
import sys
from contextlib import closing

import grpc
import pytest
from support.host import PluginHost
from support.processes import REPOSITORY

from nomad_gpu import installation
from nomad_gpu.config import parse_config
from nomad_gpu.core.records import Intent
from nomad_gpu.daemon.background import controllers_for


@pytest.fixture
def package(tmp_path):
    """A copy of the package to damage. Python finds it when run in tmp_path."""
    return shutil.copytree(REPOSITORY / "nomad_gpu", tmp_path / "nomad_gpu")


@pytest.fixture
def plugin(package, simulate, tmp_path):
    """The plugin of that copy, configured, and not yet asked for its devices."""
    script = tmp_path / "launcher"
    script.write_text(f"#!/bin/sh\ncd '{tmp_path}'\nexec '{sys.executable}' -m nomad_gpu.plugin\n")
    script.chmod(0o755)
    with closing(PluginHost(tmp_path, simulate("l4").env, script)) as host:
        host.set_config({"state_dir": str(tmp_path / "state")})
        yield host


def test_bytes_that_are_no_config_give_a_message(simulate, launch):
    plugin = launch(simulate("l4"))
    too_deep = b"\x81\xa1a" * 100_000
    for packed in (b"\xc1", b"\x81", b"\x80\x00", b"\x01", b"\x81\xa1a\xa1\xff", too_deep):
        with pytest.raises(grpc.RpcError, match="not a MessagePack map") as refusal:
            plugin.call("SetConfig", msgpack_config=packed)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    for no_block in (b"", b"\xc0"):
        plugin.call("SetConfig", msgpack_config=no_block)


@pytest.mark.parametrize("trouble", ["missing module", "upgrade"])
def test_a_start_that_cannot_finish_ends_the_process_and_not_the_stream(package, plugin, trouble):
    if trouble == "upgrade":
        (package / "__init__.py").touch()
    else:
        (package / "plugin/messages.py").unlink()
    with pytest.raises(grpc.RpcError) as failure:
        next(plugin.call("Fingerprint"))
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
    assert plugin.process.wait(10) == 0
    assert plugin.logged("exiting, so that Nomad starts")


@pytest.mark.parametrize(
    "module", ["plugin/base_services.py", "daemon/metrics.py", "nvidia/child/mig_writer.py"]
)
def test_the_check_fails_for_a_module_that_is_loaded_only_later(package, module):
    (package / module).write_text("raise ImportError('damaged')")
    command = [sys.executable, "-m", "nomad_gpu.plugin", "--check"]
    result = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
    assert result.returncode == 1
    assert "damaged" in result.stderr


LOADED = """
import sys
from nomad_gpu.config import parse_config
from nomad_gpu.core.records import Intent
from nomad_gpu.daemon.background import controllers_for
import nomad_gpu.plugin.device_service
controllers_for(parse_config({}), Intent())
print(*sys.modules)
import nomad_gpu.plugin.check
print(*sys.modules)
"""


def test_after_an_upgrade_no_controller_of_the_new_version_is_loaded(monkeypatch):
    config = parse_config({"remote_control": True})
    assert len(controllers_for(config, Intent())) > len(controllers_for(parse_config({}), Intent()))
    monkeypatch.setattr(installation, "LOADED", (0, 0))
    assert controllers_for(config, Intent()) == controllers_for(parse_config({}), Intent())


def test_a_default_plugin_loads_no_planner_and_the_check_loads_every_controller():
    said = subprocess.check_output([sys.executable, "-c", LOADED], text=True)
    default, checked = (set(line.split()) for line in said.splitlines())
    optional = "cluster.planner cluster.remote cluster.scheduling.draft workflows.runner"
    for name in optional.split():
        assert f"nomad_gpu.{name}" in checked - default
    for file in (REPOSITORY / "nomad_gpu/daemon/controllers").glob("[a-z]*.py"):
        assert f"nomad_gpu.daemon.controllers.{file.stem}" in checked
