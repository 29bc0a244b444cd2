"""Long operations are owned by a lock, and `resume` finishes those whose run has ended."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import HALVES
from support.processes import nomad_gpu

from nomad_gpu.config import Config
from nomad_gpu.core.mig.layout import parse_request
from nomad_gpu.core.records import Repartition
from nomad_gpu.core.requests import Operation, Request, Run, Source
from nomad_gpu.errors import StateError
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store
from nomad_gpu.workflows import mig_apply, runner
from nomad_gpu.workflows.execution import Hooks
from nomad_gpu.workflows.local_node import LocalNode

pytestmark = pytest.mark.usefixtures("config_file")


def test_with_nothing_unfinished_it_says_so(simulate):
    simulate("l4")
    nomad_gpu("cordon", "0")
    assert "No interrupted request" in nomad_gpu("resume").stdout


def test_a_killed_re_partition_is_finished_on_the_gpus_that_are_left(simulate, tmp_path, history):
    gpus = simulate("a100", "a100", "a100")
    with gpus.edit() as machine:
        machine.hanging_write = 7  # five make one GPU's layout
    command = ["mig", "apply", "--gpu", "all", "--layout", "3g.20gb:2", "--force"]
    with subprocess.Popen([sys.executable, "-m", "nomad_gpu.cli", *command]) as first:
        wait_until("the second GPU", lambda: gpus.read().writes == 7)
        assert "No interrupted request" in nomad_gpu("resume").stdout
        first.kill()
    wait_until("its child to end", lambda: not gpus.is_open("driver"))
    nomad_gpu("uncordon", "2")

    said = nomad_gpu("resume", "--force").stdout
    assert "Resuming the re-partition of GPU 1 (asked by: operator)" in said
    assert [len(gpus.mig_uuids(index)) for index in range(3)] == [2, 2, 0]
    assert len(history("layout")) == 2
    assert "No interrupted request" in nomad_gpu("resume").stdout
    assert [path.name for path in (tmp_path / "state/runs").iterdir()] == ["lock"]


def test_a_failed_reset_is_finished_with_its_layout(simulate, tmp_path):
    gpus = simulate("a100", mig={0: HALVES})
    with gpus.edit() as machine:
        machine.failing_writes = [1]
    assert "could not be restored" in nomad_gpu("reset", "0", "--force", status=1).stderr
    assert "Resuming the reset of GPU 0" in nomad_gpu("resume", "--force").stdout
    assert len(gpus.mig_uuids(0)) == 2
    assert Store(tmp_path / "state").read_intent().cordons == {}


def test_a_request_that_fails_does_not_block_the_next(simulate):
    gpus = simulate("a100", "a100", mig={0: HALVES, 1: HALVES})
    gone = gpus.uuid(0)
    for index in ("0", "1"):
        with gpus.edit() as machine:
            machine.failing_writes = [machine.writes + 1]
        nomad_gpu("reset", index, "--force", status=1)
    gpus.unplug(0)
    result = nomad_gpu("resume", "--force", status=1)
    assert f"{gone} is not on this node" in result.stderr
    assert result.stdout.count("Finished the reset") == 1


def test_what_node_meta_asked_for_is_left_to_the_plugin(simulate, tmp_path):
    gpus = simulate("a100")
    layouts = {gpus.uuid(0): parse_request("3g.20gb:2")}
    request = Request(
        Operation.REPARTITION, tuple(layouts), Source.NODE_META, True, layouts=layouts
    )
    with Store(tmp_path / "state").edit_intent() as intent:
        begun = Repartition(None, None, frozenset(), 1, "", run=Run("ended", request))
        intent.changes[gpus.uuid(0)] = begun
    config = {"state_dir": str(tmp_path / "state"), "mig_from_meta": True}
    file = tmp_path / "meta.json"
    file.write_text(json.dumps({"plugin": {"nomad-gpu": {"config": config}}}))
    assert "is left to the plugin" in nomad_gpu("--config", file, "resume", "--force").stderr
    assert gpus.mig_uuids(0) == []


@pytest.mark.own_process
def test_a_run_that_fails_in_a_thread_of_a_live_process_is_over(simulate, tmp_path, monkeypatch):
    gpus = simulate("a100")
    local = LocalNode(Config(state_dir=str(tmp_path / "state")), report=lambda progress: None)
    layouts = {gpus.uuid(0): parse_request("3g.20gb:2")}
    request = Request(
        Operation.REPARTITION, tuple(layouts), Source.NODE_META, True, force=True, layouts=layouts
    )
    seen_alive = []

    def disk_error(execution, plan):
        seen_alive.append(Store(tmp_path / "state").read_intent().is_changing(gpus.uuid(0)))
        raise StateError("the disk was full for a moment")

    monkeypatch.setattr(mig_apply, "_finish", disk_error)
    with ThreadPoolExecutor() as pool, pytest.raises(runner.GpusFailedError):
        pool.submit(runner.run, local, request, local.current_gpus(), Hooks()).result()
    assert seen_alive == [True]
    assert runner.unfinished(local.store) == [request]
    assert "(asked by: mig_from_meta)" in nomad_gpu("resume").stdout
    assert local.store.read_intent().changes == {}
