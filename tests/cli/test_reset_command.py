"""reset, with no Nomad API in reach."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.cluster import HALVES
from support.gpus import kept_open, needs_hiding
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.usefixtures("config_file")


def reset(gpu="0", status=0):
    return nomad_gpu("reset", gpu, "--force", status=status)


def cordons():
    described = json.loads(nomad_gpu("devices", "--json", status=None).stdout)["gpus"]
    return [gpu["cordon"] for gpu in described]


@needs_hiding
def test_it_clears_the_faults_and_restores_another_tool_s_layout(
    simulate, launch, history, tmp_path
):
    gpus = simulate("l4", "a100", mig={1: HALVES})
    everything = [gpus.uuid(0), *gpus.mig_uuids(1)]
    plugin = launch(gpus)
    plugin.devices()
    gpus.xid(1, 95, slot=0)
    gpus.crash_firmware(1)
    plugin.wait_for_healthy([gpus.uuid(0)])
    store = Store(tmp_path / "state")  # the plugin stores a fault just after it reports it
    wait_until("the fault to be stored", lambda: store.read_observed().health.faults)
    assert "Remedy: nomad-gpu reset 1\n" in nomad_gpu("health", status=1).stdout
    assert "GPU 1 was reset, and is back in service" in reset("1").stdout
    plugin.wait_for_healthy(everything)
    assert [card.resets for card in gpus.read().cards] == [0, 1]
    assert not plugin.was_ever_unhealthy(gpus.uuid(0))
    assert history("reset") == ["it answers cleanly"]


def test_it_works_where_hiding_is_impossible(simulate, launch):
    gpus = simulate("l4", "l4")
    (gpus.root / "dev/nvidiactl").unlink()
    plugin = launch(gpus)
    plugin.devices()
    gpus.crash_firmware(0)
    plugin.wait_for_healthy([gpus.uuid(1)])
    assert "every GPU is closed until" in reset().stdout
    plugin.wait_for_healthy([gpus.uuid(0), gpus.uuid(1)])


def test_an_earlier_cordon_stays(simulate):
    gpus = simulate("l4", "l4")
    nomad_gpu("cordon", "0", "--reason", "fan")
    assert "keeps its earlier cordon (fan)" in reset("all").stdout
    assert cordons() == [{"reason": "fan", "reasons": ["fan"], "drained": False}, None]
    assert [card.resets for card in gpus.read().cards] == [1, 1]


def test_it_turns_a_pending_mode_on(simulate):
    gpus = simulate("a100")
    gpus.change(0, mig_pending=True)
    reset()
    assert gpus.read().cards[0].mig


@pytest.mark.own_process
def test_what_blocks_it_is_named_and_a_second_run_finishes(simulate):
    gpus = simulate("a100", mig={0: HALVES})
    instances = gpus.mig_uuids(0)
    with kept_open(gpus, 0):
        error = reset(status=1).stderr
    assert "In use by another client" in error
    assert f"(pid {os.getpid()})" in error

    (module := gpus.root / "sys/module/nvidia_drm").mkdir()
    assert "modprobe -r nvidia_drm" in reset(status=1).stderr
    module.rmdir()

    with gpus.edit() as machine:
        machine.failing_writes = [machine.writes + 3]
    assert "3g.20gb:2 could not be restored" in reset(status=1).stderr
    assert cordons()[0]["reason"].startswith("its reset failed")
    reset()
    assert (gpus.mig_uuids(0), cordons()) == (instances, [None])


def test_a_gpu_that_a_reset_does_not_cure_stays_out(simulate):
    gpus = simulate("l4")
    gpus.change(0, kernel_error=Code.RESET_REQUIRED, reset_cures=False)
    assert "the reset did not help" in reset(status=1).stderr
    assert cordons()[0]["drained"]


def test_it_refuses_before_touching_anything(simulate, monkeypatch):
    gpus = simulate("l4")
    assert "Nothing was changed" in nomad_gpu("reset", "0", "--yes", status=1).stderr
    assert 'there is no GPU "7"' in reset("7", status=1).stderr
    (gpus.root / "usr/bin/nvidia-smi").unlink()
    monkeypatch.setenv("PATH", "/nowhere")
    assert "nvidia-smi is not in" in reset(status=1).stderr
    assert cordons() == [None]


def test_it_restores_the_layout_that_the_gpu_has_now(simulate, launch):
    gpus = simulate("a100", mig={0: HALVES})
    launch(gpus).devices()
    nomad_gpu("drain", "0", "--force", status=1)
    gpus.partition(0, {0: "7g.40gb"})
    with kept_open(gpus, 0):
        reset(status=1)
    nomad_gpu("mig", "apply", "--gpu", "0", "--layout", "1g.5gb:3", "--force")
    reset()
    assert [each.profile for each in gpus.read().cards[0].instances] == ["1g.5gb"] * 3


def test_one_gpu_that_cannot_be_reset_holds_up_no_other(simulate):
    gpus = simulate("a100", "l4", mig={0: HALVES})
    gpus.change(1, passthrough=True)
    assert "is not supported" in reset("all", status=1).stderr
    assert (len(gpus.mig_uuids(0)), cordons()[0]) == (2, None)


def before_the_reset(gpus, script):
    program = gpus.root / "usr/bin/nvidia-smi"
    program.write_text(program.read_text().replace("exec ", f"{script}\nexec "))


@pytest.mark.parametrize(("xid", "status"), [(119, 0), (143, 1)])
def test_a_new_xid_while_it_runs_fails_it(simulate, xid, status):
    gpus = simulate("l4")
    line = f"4,9,1,-;NVRM: Xid (PCI:{gpus.read().cards[0].address}): {xid}, simulated"
    before_the_reset(gpus, f"echo '{line}' >> {gpus.root}/dev/kmsg")
    reset(status=status)
    assert bool(cordons()[0]) == bool(status)


def test_neither_ctrl_c_nor_uncordon_cuts_it_short(simulate, tmp_path):
    gpus = simulate("a100", mig={0: HALVES})
    os.mkfifo(gate := tmp_path / "gate")
    before_the_reset(gpus, f"touch {tmp_path}/begun; read line < {gate}")
    command = [sys.executable, "-m", "nomad_gpu.cli", "reset", "0", "--force"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        wait_until("nvidia-smi", (tmp_path / "begun").exists)
        run.send_signal(signal.SIGINT)
        assert "is being reset" in nomad_gpu("uncordon", "0", status=1).stderr
        gate.write_text("go\n")
        assert "is unfinished; run this again" in run.communicate()[0]
    assert gpus.read().cards[0].resets == 1
    assert "--layout 3g.20gb:2" in nomad_gpu("uncordon", "0").stderr
