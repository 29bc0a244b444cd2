"""The replay and its baselines, on cases whose answers are known."""

import statistics

import pytest
from replay import workloads
from replay.baselines import best_fixed, first_fit, ideal_pool
from replay.cluster import STARTING, Planner, Replay
from replay.workloads import AT_LEAST, EXACT, SIZED, Task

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
