"""Nothing depends on a node's or an operator's clock agreeing with the servers'."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest
from support.cluster import device, job
from support.on_demand import ON_DEMAND, batch, instance, planner, wait_for_state

from nomad_gpu.agent.launcher import DEFAULT_NAME
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.core.on_demand.messages import LOCK, REPORT_PERIOD, REPORTS
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.workflows.cluster.survey import PlannerSurvey
from nomad_gpu.workflows.remote.reset_rollouts import RolloutRecord

DAY = 86400
# gRPC compares Python's clock with the system's, so it is left with the real one.
SKEWED = """
import runpy, sys, time
def skewed(real=time.time):
    caller = sys._getframe(1).f_globals["__name__"]
    return real() + ({} if caller.startswith("nomad_gpu.") else 0)
time.time = skewed
runpy.run_module("{}", run_name="__main__")
"""


def skewed(module, seconds):
    """Python's arguments to run a module on a machine whose clock is that far ahead."""
    return ["-c", SKEWED.format(seconds, module)]


def skewed_queue(cluster, seconds):
    command = [sys.executable, *skewed("nomad_gpu.cli", seconds), "queue"]
    env = {**os.environ, **cluster.env, "COLUMNS": "200"}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True)


@pytest.mark.long
def test_a_planner_and_a_laptop_whose_clocks_are_days_off(cluster):
    node = cluster.node("h100", start=False, **ON_DEMAND)
    launcher = node.plugin_dir / DEFAULT_NAME
    late = shlex.join(skewed("nomad_gpu.plugin", 2 * DAY))
    launcher.write_text(launcher.read_text().replace("-m nomad_gpu.plugin", late))
    cluster.start_client(node)
    planner(cluster)
    cluster.run(batch("small", instance("1g.10gb")))
    assert cluster.history(node, "on-demand")[0].time > time.time() + DAY

    # It has not waited for days, so no room is kept for it yet.
    cluster.submit(job("whole", device()))
    wait_for_state(cluster, node, "whole", "no_room")
    for seconds in (-2 * DAY, 2 * DAY):
        listed = skewed_queue(cluster, seconds)
        assert re.search(r"whole +main +50 +1 +\d+s ", listed.stdout)
        assert "no planner" not in listed.stdout + listed.stderr

    node.stop(signal.SIGTERM)
    wait_until("its silence", lambda: "fell silent" in skewed_queue(cluster, -2 * DAY).stderr)


@pytest.mark.parametrize("seconds", [-2 * DAY, 2 * DAY])
def test_reports_drains_and_rollouts_are_aged_without_this_machine_s_clock(
    cluster, monkeypatch, seconds
):
    node, variables, real = cluster.node("l4"), Variables(cluster.api), time.time
    monkeypatch.setattr(time, "time", lambda: real() + seconds)

    own = NomadNode(cluster.api_of(node))
    own.view()
    assert real() - 600 < own.clock.now() <= real()

    reset = Command(Action.RESET, ("0",)), Targets(("*",))
    first = RolloutRecord(variables, *reset, node_count=2)
    first.begin()
    assert RolloutRecord(variables, *reset, node_count=2).id == first.id
    assert len(variables.under("rollouts/")) == 1

    passed = 0.0
    variables.lock(LOCK, "claim")
    variables.write(REPORTS + "silent", "no report")
    survey = PlannerSurvey(cluster.api, lambda: time.monotonic() + passed)
    assert real() - 600 < survey.clock.now() <= real()
    survey.look()
    assert len(survey.warnings) == 1  # so its report still counts
    passed += 3 * REPORT_PERIOD
    survey.look()
    assert survey.warnings == []
    assert variables.read(REPORTS + "silent")
    passed += DAY
    survey.look()
    assert variables.read(REPORTS + "silent") is None
