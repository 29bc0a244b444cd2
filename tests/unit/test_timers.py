"""Only a simulated machine can have other timers than the usual ones."""

from support.timers import set_timers

from nomad_gpu.cluster.planner.timers import USUAL_TIMERS, PlannerTimers
from nomad_gpu.timers import on_this_machine


def test_timers_are_shortened_only_on_a_simulated_machine_that_asks(simulate, monkeypatch):
    gpus = simulate("l4")
    assert on_this_machine(USUAL_TIMERS) == USUAL_TIMERS
    set_timers(gpus, PlannerTimers(idle_for=2))
    assert on_this_machine(USUAL_TIMERS) == PlannerTimers(idle_for=2)
    monkeypatch.delenv("NOMAD_GPU_SIMULATOR")
    monkeypatch.chdir(gpus.folder)
    assert on_this_machine(USUAL_TIMERS) == USUAL_TIMERS
