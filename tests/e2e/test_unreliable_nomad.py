"""Drains, layouts and evictions while Nomad fails, is slow, loses answers or restarts."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
from support.cluster import HALVES, device, granted, job, only, quick
from support.faulty_proxy import DELAY, DROP, FAIL, each_once, faulty_proxy
from support.unreliable import THIRDS, apply_unattended, call_site, run_drain

from nomad_gpu.config import parse_config
from nomad_gpu.nomad import http
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.local_node import LocalNode

STOP = "/stop"


@pytest.fixture
def troubled(cluster, monkeypatch):
    """Makes a LocalNode whose every request is spoilt the first time that its code sends it.

    tests/unit/test_trouble_with_each_request.py has each operation with each kind of trouble.
    """
    proxies = []

    def make(node, proxy, trouble):
        for name, value in node.gpus.env.items():
            monkeypatch.setenv(name, value)
        settings = {"state_dir": str(node.folder / "state"), "nomad": {"address": proxy.address}}
        local = LocalNode(parse_config(settings), report=print)
        send, caller = local.http._send, []

        def send_and_note_caller(method, path, body, query, timeout=None):
            caller[:] = call_site()
            return send(method, path, body, query, 0.5 if trouble == DELAY else 10)

        local.http._send = send_and_note_caller
        proxy.trouble = each_once(trouble, lambda method, path: tuple(caller))
        proxies.append(proxy)
        return local

    monkeypatch.setattr(http, "_RETRY", http._RETRY.new(backoff_factor=0))
    yield make
    assert any(each.endswith(STOP) for each in proxies[0].spoiled)


def stopped(cluster, node):
    return sorted(entry.evidence["allocation"] for entry in cluster.history(node, "stop"))


def ids(allocations):
    return sorted(each["ID"] for each in allocations)


@pytest.mark.long
def test_a_drain_outlasts_trouble_with_each_of_its_requests(cluster, troubled):
    node = cluster.node("a100", "a100", mig={0: THIRDS, 1: THIRDS})
    cluster.command(node, "cordon", "1")
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(0))
    web = cluster.run(job("web", device(), count=2, group=quick()))
    system = cluster.run(job("system", device(), Type="system"))
    cluster.command(node, "uncordon", "1")

    with faulty_proxy(node) as proxy:
        local = troubled(node, proxy, DELAY)
        run_drain(local, node.gpus.uuid(0))
    assert stopped(cluster, node) == ids(web + system)
    new = cluster.running("web", 2, besides=web) + cluster.running("system", besides=system)
    assert {granted(each)[0] for each in new} == set(node.gpus.mig_uuids(1))
    wait_until("every stop to be settled", lambda: not local.store.stops.all())


@pytest.mark.long
def test_an_unattended_layout_outlasts_trouble_with_each_of_its_requests(cluster, troubled):
    node = cluster.node("a100", mig={0: HALVES})
    web = cluster.run(job("web", device(), count=2, group=quick()))

    with faulty_proxy(node) as proxy:
        result = apply_unattended(troubled(node, proxy, DROP), node.gpus.uuid(0), "2g.10gb:3")
    assert (result.failure, len(result.layout)) == ("", 3)
    assert stopped(cluster, node) == ids(web)
    cluster.running("web", 2, besides=web)


def kind_of(method, path):
    parts = urlsplit(path)
    return method, parts.path, frozenset(parse_qs(parts.query)) - {"index"}


@pytest.mark.parametrize("trouble", [FAIL, DROP])
def test_the_plugin_evicts_and_follows_meta_through_trouble(cluster, trouble):
    node = cluster.node("a100", "h100", start=False)
    with faulty_proxy(node) as proxy:
        proxy.trouble = each_once(trouble, kind_of)
        node.configure_plugin({"mig_from_meta": True, "nomad": {"address": proxy.address}})
        cluster.start_client(node)
        cluster.wait_for_healthy(node, [node.gpus.uuid(0), node.gpus.uuid(1)])
        on_a100 = device({"LTarget": "${device.model}", "Operand": "regexp", "RTarget": "A100"})
        system = cluster.run(job("system", on_a100, Type="system"))
        cluster.set_meta(node, "gpu.mig.layout.gpu1=7g.80gb")
        node.gpus.partition(0, HALVES)

        cluster.running("system", besides=system)
        wait_until("applied", lambda: cluster.meta(node).get("gpu.mig.state") == "applied")
        assert stopped(cluster, node) == ids(system)
        assert not cluster.history(node, "layout-failed")
        assert any(each.endswith(STOP) for each in proxy.spoiled)


def drain_through(cluster, node, proxy):
    """A drain whose requests go through the proxy, while the plugin's do not."""
    node.configure_plugin({"nomad": {"address": proxy.address}})
    return cluster.spawn(node, "drain", "0", "--yes", "--deadline", "1h")


def test_the_plugin_settles_the_stop_of_a_command_that_died_waiting_for_the_answer(cluster):
    node = cluster.node("l4", "l4")
    cluster.command(node, "cordon", "1")
    cluster.wait_for_healthy(node, [node.gpus.uuid(0)])
    system = cluster.run(job("system", device(), Type="system"))
    cluster.command(node, "uncordon", "1")

    with faulty_proxy(node) as proxy:
        proxy.trouble = lambda method, path: DELAY if STOP in path else None
        drain = drain_through(cluster, node, proxy)
        wait_until("the stop", lambda: proxy.spoiled)
        (entry,) = json.loads(cluster.command(node, "history", "--json", "--last", "1").stdout)
        assert (entry["action"], entry["evidence"]["confirmed"]) == ("stop", "false")
        drain.kill()
        drain.communicate()
        (replacement,) = cluster.running("system", besides=system)
    assert granted(replacement) == [node.gpus.uuid(1)]
    assert stopped(cluster, node) == ids(system)


def test_nothing_is_stopped_after_uncordon_has_returned(cluster):
    node = cluster.node("l4")
    (web,) = cluster.run(job("web", device()))
    arrived, go_on = threading.Event(), threading.Event()

    def hold_the_last_read(method, path):
        if "prefix=" in path and "stale" not in path:
            arrived.set()
            go_on.wait(60)

    with faulty_proxy(node) as proxy:
        proxy.trouble = hold_the_last_read
        drain = drain_through(cluster, node, proxy)
        assert arrived.wait(60)
        cluster.command(node, "uncordon", "0")
        go_on.set()
        assert "nothing more was stopped" in drain.communicate()[0]
    assert cluster.untouched(web)


def test_uncordon_waits_for_a_stop_that_is_on_its_way(cluster):
    node = cluster.node("l4")
    cluster.run(job("web", device(only(node.gpus.uuid(0)))))
    arrived, go_on = threading.Event(), threading.Event()

    def hold_the_stop(method, path):
        if STOP in path:
            arrived.set()
            go_on.wait(60)

    with faulty_proxy(node) as proxy, ThreadPoolExecutor() as threads:
        proxy.trouble = hold_the_stop
        drain = drain_through(cluster, node, proxy)
        assert arrived.wait(60)
        uncordon = threads.submit(cluster.command, node, "uncordon", "0")
        store = Store(node.folder / "state")
        wait_until("the cordon to go", lambda: not store.read_intent().cordons)
        go_on.set()
        uncordon.result()
        drain.communicate()
    assert [entry.action for entry in store.history.entries()] == ["cordon", "stop", "uncordon"]


def test_a_drain_and_a_meta_layout_outlast_a_restart_of_the_server(private_cluster, tmp_path):
    cluster, done = private_cluster, tmp_path / "done"
    node = cluster.node("h100", "l4", mig_from_meta=True)
    script = f"until [ -e {done} ]; do sleep 0.2; done"
    for index in (0, 1):
        wants = device(only(node.gpus.uuid(index)))
        cluster.run(job(f"batch-{index}", wants, script=script, Type="batch"))
    cluster.set_meta(node, "gpu.mig.layout=3g.40gb:2")
    drain = cluster.spawn(node, "drain", "1", "--yes")
    cluster.wait_for_healthy(node, [])

    cluster.server.stop()
    assert any("Trying again" in line for line in drain.stdout)
    cluster.wait_for_log(node, "Trying again")
    done.touch()
    cluster.server.start()
    output = drain.communicate()[0]
    assert drain.returncode == 0, output
    wait_until("applied", lambda: cluster.meta(node).get("gpu.mig.state") == "applied")
    assert len(node.gpus.mig_uuids(0)) == 2
    assert not cluster.history(node, "stop") + cluster.history(node, "layout-failed")
