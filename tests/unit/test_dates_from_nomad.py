"""Dates in Nomad's answers, from machines whose clocks disagree."""

from datetime import datetime, timezone

import msgspec
import pytest
from support.stand_in import NomadStandIn

from nomad_gpu.nomad.allocation_answer import AllocationAnswer
from nomad_gpu.nomad.queue import QueueReader

CREATED = 1_800_000_000
SECOND = 10**9


def answer(node_ahead, first_event):
    """An allocation that ended after 100 s, of which the servers heard a second later."""
    began, ended = CREATED + node_ahead, CREATED + node_ahead + 100
    events = [(first_event, began), ("Terminated", ended)]
    state = {
        "State": "dead",
        "StartedAt": datetime.fromtimestamp(began, timezone.utc),
        "FinishedAt": datetime.fromtimestamp(ended, timezone.utc),
        "Events": [{"Type": kind, "Time": at * SECOND} for kind, at in events],
    }
    devices = [{"Vendor": "nvidia", "Type": "gpu", "Name": "L4", "DeviceIDs": ["GPU-0"]}]
    fields = dict.fromkeys(("ID", "Namespace", "JobID", "Name", "TaskGroup"), "a") | {
        "DesiredStatus": "run",
        "ClientStatus": "complete",
        "CreateTime": CREATED * SECOND,
        "ModifyTime": (CREATED + 101) * SECOND,
        "TaskStates": {"main": state},
        "AllocatedResources": {"Tasks": {"main": {"Devices": devices}}},
    }
    return msgspec.convert(fields, AllocationAnswer)


@pytest.mark.parametrize("first_event", ["Received", "Restarting"])
@pytest.mark.parametrize("node_ahead", [-3600, 0, 3600])
def test_a_reservation_is_dated_by_the_node_and_an_end_by_the_servers(node_ahead, first_event):
    allocation = answer(node_ahead, first_event)
    assert -1 <= allocation.translated().reserved_after["GPU-0"] - CREATED - node_ahead <= 0
    assert 100 <= allocation.ended_at() - CREATED <= 101


def with_blocked_jobs(dates):
    """Servers that have a blocked job for each date, in the order in which they came."""

    def evaluations(request):
        names = {"Namespace": "default", "Priority": 50}
        return [
            {"ID": str(at), "JobID": str(at), "CreateTime": date * SECOND, "CreateIndex": at}
            | names
            for at, date in enumerate(dates if request.query["status"] == "blocked" else ())
        ]

    task = {"Name": "main", "Driver": "exec", "Resources": {"Devices": [{"Name": "gpu"}]}}
    job = {"Namespace": "default", "TaskGroups": [{"Name": "main", "Tasks": [task]}]}
    nomad = NomadStandIn()
    nomad.serve("GET /v1/evaluations", evaluations)
    nomad.serve("GET /v1/jobs", [])
    nomad.serve("GET /v1/job/*", lambda request, name: job | {"ID": name})
    nomad.serve("GET /v1/job/*/summary", {"Summary": {"main": {"Queued": 1}}})
    return nomad.http


def test_a_server_s_wrong_clock_neither_reorders_the_queue_nor_ages_a_new_job():
    now, dates = CREATED, [CREATED - 60, CREATED - 3600, CREATED + 3600]
    reader = QueueReader(with_blocked_jobs(dates), clock=lambda: now)
    reader.read()
    now += 10
    dates.append(CREATED - 3600)
    demands = sorted(reader.read(), key=lambda each: (each.since, -int(each.job.name)))
    waits = [(each.job.name, round(now - each.since)) for each in demands]
    assert waits == [("0", 70), ("1", 70), ("2", 10), ("3", 0)]
