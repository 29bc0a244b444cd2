"""The monitor's loop, run in this process."""

import sys

import pytest

from nomad_gpu.config import Config
from nomad_gpu.daemon import monitor
from nomad_gpu.daemon.facts import Inbox
from nomad_gpu.daemon.persistence import StateCache
from nomad_gpu.daemon.signal import Signal
from nomad_gpu.daemon.snapshot import NomadView
from nomad_gpu.workflows.local_node import LocalNode


def test_the_monitor_outlives_a_bug(simulate, tmp_path, monkeypatch, caplog):
    simulate("l4")
    real, calls = monitor.build_inventory, []

    def once_broken(*arguments):
        calls.append(arguments)
        return real(*arguments) if len(calls) > 1 else 1 / 0

    monkeypatch.setattr(monitor, "build_inventory", once_broken)
    local = LocalNode(Config(state_dir=str(tmp_path / "state")), report=print)
    watching = monitor.Monitor(local, Inbox(), NomadView, Signal(), Signal())
    # Ends the loop, which nothing else does.
    monkeypatch.setattr(StateCache, "save", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        watching.run()
    watching._watcher.let_go()
    assert len(watching.snapshot.inventory.schedulable) == 1
    assert "unexpected ZeroDivisionError" in caplog.text
