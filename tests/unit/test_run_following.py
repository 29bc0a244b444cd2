"""The limits that a node keeps, the copying of output, and how a job's end is told."""

import time
from dataclasses import replace
from datetime import datetime, timezone

import pytest
from support.controllers import WHOLE, Bench, allocation
from support.stand_in.routes import Routes

from nomad_gpu.cluster.run.wish import Wish
from nomad_gpu.core.run_limits import RunLimits, why_over
from nomad_gpu.daemon.controllers.run_limits import RunLimitsController
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.own_job import Attempt, OwnJob, TaskEvent, TaskState
from nomad_gpu.workflows.run.ending import ending_of, why_not_started
from nomad_gpu.workflows.run.output import Output


@pytest.mark.parametrize(
    ("ran_for", "idle_for", "is_over"),
    [
        (100, [60, 90], True),
        (100, [60, 0], False),  # one of its GPUs works
        (100, [60, None], False),  # or may do so
        (100, [], False),
        (10, [600], False),  # it was idle while its image was pulled
    ],
)
def test_an_idle_limit_needs_evidence_from_every_device(ran_for, idle_for, is_over):
    assert bool(why_over(RunLimits(0, 60, 0), ran_for, idle_for)) == is_over


def test_a_task_is_signalled_at_its_limit_and_killed_later_and_never_stopped(tmp_path):
    bench, signals = Bench(tmp_path, RunLimitsController), []
    limited = allocation("limited", kind="batch", exit_seconds=30)
    bench.nomad.running = [
        replace(limited, limits=RunLimits(100, 0, time.time() - 40)),
        allocation("other", kind="batch"),
    ]
    listed = {"ID": "limited", "Namespace": "default", "JobID": "j", "Name": "n", "TaskGroup": "g"}
    listed |= {"DesiredStatus": "run", "ClientStatus": "running", "CreateTime": 0}
    listed["TaskStates"] = {"main": {"State": "running"}, "before": {"State": "dead"}}
    bench.nomad.serve(bench.nomad.STATUS, [listed])
    bench.nomad.serve(
        "POST /v1/client/allocation/*/signal",
        lambda request, id_: signals.append((id_, *request.body.values())),
    )
    bench.sees(WHOLE)
    bench.run(50)
    assert signals == []
    bench.run(20)
    assert signals == [("limited", "main", "SIGTERM")]
    bench.run(30)
    assert signals[1:] == [("limited", "main", "SIGKILL")]
    assert (bench.nomad.stopped, len(bench.history("limit"))) == ([], 1)


def attempt(*events):
    started = datetime.fromtimestamp(1000, timezone.utc)
    task = TaskState(started, list(events))
    return Attempt("id", "node", 1, "run", "failed", TaskStates={"main": task})


def event(kind, at, **more):
    return TaskEvent(kind, (1000 + at) * 10**9, **more)


@pytest.mark.parametrize(
    ("events", "status", "remark"),
    [
        ([event("Terminated", 5)], 0, ""),
        ([event("Terminated", 5, ExitCode=3), event("Killing", 6)], 3, ""),
        ([event("Terminated", 5, ExitCode=137, Details={"oom_killed": "true"})], 137, "--ram"),
        ([event("Killing", 4), event("Terminated", 5)], 1, "it was stopped"),
        (
            [event("Signaling", 61, Details={"signal": "SIGTERM"}), event("Terminated", 62)],
            1,
            "--time of 1m",
        ),
        ([event("Failed Restoring Task", 4), event("Terminated", 5)], 1, "a reboot"),
        ([], 1, "no exit status"),
    ],
)
def test_only_a_command_that_ran_to_its_end_succeeds(events, status, remark):
    ending = ending_of(attempt(*events), Wish(time="1m", idle_limit="30s"))
    assert (ending.status, remark in ending.remark, bool(ending.remark)) == (
        status,
        True,
        bool(remark),
    )


@pytest.mark.parametrize("kind", ["Driver Failure", "Task hook failed"])
def test_nomad_s_reason_is_given_for_a_task_that_could_not_start(kind):
    events = event("Received", 0), event(kind, 1, DisplayMessage="no such thing")
    assert why_not_started(attempt(*events)).endswith("node: no such thing")


class Logs(OwnJob):
    """A job whose log files are a dict."""

    def __init__(self, files):
        vars(self)["files"] = files

    def log_sizes(self, attempt):
        return {name: len(data) for name, data in self.files.items()}

    def read_log(self, attempt, name, offset, count):
        return self.files[name][offset : offset + count]


def test_output_is_copied_across_rotations_and_a_gap_is_told():
    files, copied, said = {"main.stdout.0": b"a", ".main.stdout.fifo": b""}, [], []
    output = Output(Logs(files), attempt(), {"stdout": copied.append}, said.append)

    def copy():
        while output.copy():
            pass
        return b"".join(copied)

    assert copy() == b"a"
    files |= {f"main.stdout.{n}": b"ab" if n == 0 else b"%d" % n for n in range(12)}
    assert (copy(), said, output.is_whole) == (b"ab1234567891011", [], True)
    files.clear()
    files["main.stdout.40"] = b"z"
    assert (copy()[-3:], len(said), output.is_whole) == (b"11z", 1, False)


def test_an_error_s_text_is_not_taken_for_output():
    agent = Routes()
    agent.serve("GET /v1/client/fs/readat/*", "half, and then an error")
    with pytest.raises(NomadError, match="broke off"):
        OwnJob(agent.http, "default", "job").read_log(attempt(), "main.stdout.0", 0, 100)
