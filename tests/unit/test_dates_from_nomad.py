"""Dates in Nomad's answers, from machines whose clocks disagree."""

from datetime import datetime, timezone

import msgspec
import pytest

from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.responses import AllocationAnswer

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


class Servers:
    """Answers with a blocked job for each date, in the order in which they came."""

    def __init__(self, *dates):
        self.dates = list(dates)

    def each(self, path, item, page_size, **query):
        for at, date in enumerate(self.dates if query["status"] == "blocked" else ()):
            yield item(str(at), "default", str(at), 50, date * SECOND, CreateIndex=at)

    def get(self, path, answer, **query):
        if path == "/v1/jobs":
            return []
        if path.endswith("/summary"):
            return msgspec.convert({"Summary": {"main": {"Queued": 1}}}, answer)
        task = {"Name": "main", "Driver": "exec", "Resources": {"Devices": [{"Name": "gpu"}]}}
        groups = [{"Name": "main", "Tasks": [task]}]
        return {"ID": path.rpartition("/")[2], "Namespace": "default", "TaskGroups": groups}


def test_a_server_s_wrong_clock_neither_reorders_the_queue_nor_ages_a_new_job():
    now, servers = CREATED, Servers(CREATED - 60, CREATED - 3600, CREATED + 3600)
    reader = QueueReader(servers, clock=lambda: now)
    reader.read()
    now += 10
    servers.dates.append(CREATED - 3600)
    demands = sorted(reader.read(), key=lambda each: (each.since, -int(each.job.name)))
    waits = [(each.job.name, round(now - each.since)) for each in demands]
    assert waits == [("0", 70), ("1", 70), ("2", 10), ("3", 0)]
