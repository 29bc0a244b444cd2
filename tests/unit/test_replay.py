"""The replay and its baselines, on cases whose answers are known."""

import statistics

import pytest
from replay import workloads
from replay.baselines import best_fixed, first_fit, ideal_pool
from replay.cases import CASES, part_of_second_team
from replay.cluster import STARTING, Planner, Replay
from replay.workloads import AT_LEAST, EXACT, SIZED, Task

from nomad_gpu.cluster.teams.settings import Team

HEADING = "num_gpu,gpu_milli,creation_time,scheduled_time,deletion_time\n"


@pytest.mark.parametrize("requests", [EXACT, AT_LEAST])
def test_a_shifting_mix_waits_less_under_the_planner_than_on_any_fixed_layout(requests):
    tasks = workloads.drawn(1, workloads.SHIFTING, 0.6, 8, 86400)
    planned, first = (Replay(p, requests, 1, 1, 8).run(tasks) for p in (Planner(), first_fit))
    assert len(planned) == len(first) == len(tasks)
    fixed, _ = best_fixed(tasks, requests, 8, is_at_least=requests is AT_LEAST)
    assert ideal_pool(tasks, 8) < statistics.mean(planned) < fixed


def test_sized_requests_wait_no_longer_than_exact_ones():
    tasks = workloads.drawn(1, workloads.STEADY, 0.7, 8, 86400)
    sized, exact = (Replay(Planner(), each, 1, 1, 8).run(tasks) for each in (SIZED, EXACT))
    assert statistics.mean(sized) <= statistics.mean(exact)


def test_the_baselines_on_one_card():
    tasks = [Task(0, 100, 40), Task(0, 100, 40), Task(10, 100, 40)]
    assert ideal_pool(tasks, 1) == 30
    assert best_fixed(tasks, EXACT, 1, False) == (
        pytest.approx(30 + STARTING * 4 / 3),
        (0, 0, 2, 0),
    )


def test_a_trace_gives_the_tasks_that_ran_on_one_gpu(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text(f"{HEADING}1,460,5,6,16\n1,1000,1,,9\n8,1000,2,2,9\n1, 125,3,3,4\n\n")
    assert workloads.from_trace(path) == [Task(3, 1, 10), Task(5, 10, 40)]
    path.write_text(f"{HEADING}1,half,5,6,16\n")
    with pytest.raises(ValueError, match="line 2 needs whole numbers"):
        workloads.from_trace(path)


@pytest.mark.parametrize("name", ["big", "lent", "services", "models"])
def test_a_busy_case_runs_to_its_end_under_both_policies(name):
    planned, first = (CASES[name].figures(p, 1, 3 * 3600) for p in (Planner(), first_fit))
    assert min(planned + first) >= 0 and planned[0] > 0 and first[0] > 0


def test_first_fit_gives_a_job_for_several_gpus_all_of_them_on_one_node():
    tasks = [Task(0, 1000, 10), Task(100, 1000, 80, gpus=2), Task(200, 10, 80, gpus=2)]
    replay = Replay(first_fit, SIZED, 1, 2, 2)
    waits = replay.run(tasks)
    assert [run.allocation.node for run in replay.runs] == ["node-0", "node-1", "node-0"]
    assert waits[1] < 30 < 800 < waits[2]


@pytest.mark.parametrize(("make_room", "stops"), [("wait", 0), ("move", 1)])
def test_a_service_is_moved_out_of_the_way_only_if_its_node_allows(make_room, stops):
    # The batch job shares the first card with one replica, and then leaves half of each empty.
    tasks = [Task(0, 100, 40), Task(50, 9000, 40, replicas=2), Task(200, 100, 80)]
    replay = Replay(Planner(), SIZED, 1, 1, 2, make_room=make_room)
    replay.run(tasks)
    (big,) = (run for run in replay.runs if run.job.task.size == 80)
    assert sum(run.evicted_on is not None for run in replay.runs) == stops
    assert (big.started_at < 700) == bool(stops)


def test_an_urgent_job_takes_a_card_and_its_victim_runs_again_from_the_start():
    replay = Replay(Planner(), SIZED, 1, 1, 1, make_room="preempt", min_run_time=300)
    replay.run([Task(0, 1000, 10), Task(400, 100, 80, priority=60)])
    victim, urgent, again = replay.runs
    assert urgent.started_at < 440 and victim.job is again.job and again.seconds == 1000


def test_two_teams_with_a_backlog_share_the_cluster_or_keep_to_a_limit():
    def part(policy, **settings):
        jobs = [("a", 0, 12), ("b", 60, 4)]
        tasks = [
            Task(at + n if n < backlog else None, 600 + n, 80, team=team, label=team)
            for team, at, backlog in jobs
            for n in range(40)
        ]
        replay = Replay(policy, SIZED, 1, 1, 4, **settings)
        replay.run(tasks)
        return part_of_second_team(replay, 0)

    assert 45 <= part(Planner()) <= 55
    assert 20 <= part(Planner(), teams={"b": Team(limit=1)}) <= 25
