"""The suite's own shared servers: no test sees what the one before it left."""

import pytest
from support.cluster import device, job
from support.processes import is_running
from support.shared_server import contents


def test_the_next_test_gets_the_same_server_with_nothing_on_it(shared_servers):
    with shared_servers.cluster() as first:
        first.node("l4")
        first.api.write("/v1/namespace/research", {"Name": "research"})
        (running,) = first.run(job("running", device(), Namespace="research"))
        task = first.environment(running)["PID"]
        first.submit(job("waiting", device()))
        first.wait_until_blocked("waiting")
        lock = {"Lock": {"TTL": "1h"}}
        first.api.write("/v1/var/locked", lock, "PUT", namespace="research", **{"lock-acquire": ""})
        assert all(contents(first.api).values())
        first.clients[0].stop()  # so that the server still takes the job for running
        server = first.server

    assert not is_running(task)
    assert not first.processes()
    assert not first.folder.exists()
    with shared_servers.cluster() as second:
        assert second.server is server
        assert not any(contents(second.api).values())


def test_a_server_that_cannot_be_emptied_is_replaced(shared_servers):
    with pytest.warns(UserWarning, match="is replaced"), shared_servers.cluster() as first:
        first.server.stop()
    with shared_servers.cluster() as second:
        assert not any(contents(second.api).values())
