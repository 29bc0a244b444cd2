"""The promises that a replay holds the planner to. They are written apart from its own rules."""

from nomad_gpu.core.on_demand.messages import Grounds


def check_limit(team, teams, runs):
    """Fails if the runs that are going on take a team past its limit."""
    if team in teams and teams[team].limit is not None:
        held = sum(run.part for run in runs if run.job.task.team == team and not run.evicted_on)
        assert held <= teams[team].limit + 1e-6, f"{team} holds {held} cards"


def check_eviction(eviction, run, waiting, settings, runs, now):
    """Fails unless the node's settings allow a run to be stopped for the job that waits."""
    own, theirs = run.job.task, waiting.task
    assert run.job is not waiting
    if eviction.grounds is Grounds.MOVE:
        assert settings.make_room in ("move", "preempt") and own.replicas
        staying = [r for r in runs if r.job is run.job and r is not run and not r.evicted_on]
        assert staying, "the service would be down"
        return
    assert settings.make_room == "preempt" and now - run.started_at >= settings.min_run_time
    if eviction.grounds is Grounds.PRIORITY:
        assert own.priority <= theirs.priority - 10
    else:
        assert eviction.grounds is Grounds.SHARE
        assert own.team != theirs.team and own.priority <= theirs.priority
