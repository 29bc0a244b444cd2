"""Three clients under ACLs and mutual TLS, seen and run from a machine with no GPU or config."""

import os
import pty
import signal

import pytest
from support.cluster import A100, HALVES, device, job, only, quick
from support.gpus import set_machine
from support.laptop import Laptop, read_until, variables, wait_until_listening
from support.manual import PAGES, snippets
from support.processes import REPOSITORY, nomad_gpu
from support.secured import printed_block, token

from nomad_gpu import __version__
from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store

pytestmark = pytest.mark.long

RELEASED_POLICY = """
agent { policy = "read" }
node { policy = "read" }
namespace "*" {
  capabilities = ["read-job", "alloc-lifecycle", "parse-job"]
  variables {
    path "nomad-gpu/drain" { capabilities = ["write", "destroy"] }
  }
}
"""
OWNER = 'namespace "secret" { policy = "write" }\n'
(_FOR_OWNERS,) = snippets(PAGES[REPOSITORY / "SECURITY.md"], "hcl")
MAY_READ_STOPS = _FOR_OWNERS.replace("/ml/", "/secret/")
LAYOUTS = """
version: v1
mig-configs:
  halves:
    - devices: [0]
      mig-enabled: true
      mig-devices: {3g.20gb: 2}
"""
DONE, SKIPPED, NOT_STARTED = ("done", True), ("already done", False), ("not started", False)


def role(cluster, name):
    policy = nomad_gpu("policy", name).stdout
    assert 'policy = "write"' not in policy
    return token(cluster, **{name: policy})


def start(cluster, secret, *models, mig=None, **config):
    node = cluster.node(*models, mig=mig, start=False)
    (node.folder / "token").write_text(secret)
    node.configure_plugin({"nomad": printed_block(cluster, node, node.folder / "token"), **config})
    node.start()
    return node


def await_all(cluster):
    for node in cluster.clients:
        cluster.await_client(node)


def pinned(node, index, name, **more):
    uuid = (node.gpus.mig_uuids(index) or [node.gpus.uuid(index)])[0]
    return job(name, device(only(uuid)), **more)


def test_a_fleet_is_seen_with_a_viewer_s_token_and_mended_with_an_operator_s(secured):
    cluster, node_token = secured, role(secured, "node")
    first = start(cluster, node_token, "a100", "l4", mig={0: HALVES}, remote_control=True)
    second = start(cluster, node_token, "l4", "l4", remote_control=True)
    plain = start(cluster, token(cluster, released=RELEASED_POLICY), "t4", "t4")
    await_all(cluster)
    wait_until_listening(cluster, first, second)
    viewer, operator = (Laptop(cluster, role(cluster, name)) for name in ("viewer", "operator"))
    for spec in (
        pinned(first, 1, "train", Namespace="secret", group=quick()),
        pinned(plain, 0, "encode"),
        pinned(plain, 1, "web", group=quick()),
    ):
        cluster.submit(spec)
    (train,), (encode,), (web,) = map(cluster.running, ("train", "encode", "web"))
    assert "No GPU is faulty" in viewer.run("health --cluster").stdout

    first.gpus.xid(1, 119)
    plain.gpus.xid(0, 48)
    local_drain = cluster.spawn(plain, "drain", "1", "-y", "--deadline", "1h", "--reason", "fan")
    assert operator.results("cordon 1 --node gpu-node-2 --reason", "loud\x1b[2J") == [DONE]
    assert operator.results("cordon 1 --node", second.node_id[:8]) == [SKIPPED]
    assert local_drain.wait() == 0, local_drain.stdout.read()
    wait_until(
        "the servers", lambda: [len(cluster.healthy(n)) for n in cluster.clients] == [2, 1, 0]
    )

    rows = viewer.json("nodes")["nodes"]
    assert [(row["plugin"], row["remote_control"], row["faulty"]) for row in rows] == [
        (__version__, True, True),
        (__version__, True, False),
        (__version__, False, True),
    ]
    assert (rows[0]["models"], rows[0]["driver"]) == ({A100: 1, "NVIDIA L4": 1}, "580.95.05")
    assert rows[0]["layouts"] == {"3g.20gb:2": 1, "off": 1}
    assert (rows[0]["used"]["gpus"], rows[0]["free"]["instances"]) == (1, 2)
    assert [row["largest_fit"] and row["largest_fit"]["device"] for row in rows] == [
        f"nvidia/gpu/{A100} MIG 3g.20gb",
        "nvidia/gpu/NVIDIA L4",
        None,
    ]
    gpus = viewer.json("health --cluster", status=1)["gpus"]
    assert [(g["index"], g["status"], [a["id"] for a in g["allocations"]]) for g in gpus[:3]] == [
        (1, "faulty", [train["ID"]]),
        (1, "cordoned", []),
        (0, "faulty", [encode["ID"]]),
    ]
    assert all(gpu["since"] for gpu in gpus)
    assert gpus[2]["remedy"] == "on the node: nomad-gpu reset 0"
    assert "loud\\x1b[2J" in viewer.run("health --node gpu-node-2").stdout
    l4 = next(r for r in viewer.json("devices --cluster")["capacity"] if r["name"] == "NVIDIA L4")
    assert (l4["free"], l4["out_of_service"], l4["out_of_service_in_use"]) == (1, 2, 1)
    sliced, whole = viewer.json("devices --node gpu-node-1")["nodes"][0]["gpus"]
    assert {each["uuid"] for each in sliced["devices"]} == set(first.gpus.mig_uuids(0))
    assert sliced["devices"][0]["readings"]["memory_used_mib"] == 0
    assert whole["devices"][0]["allocations"][0]["job"] == "train"
    for view, status in (("nodes", 0), ("top --cluster", 0), ("health --cluster", 1)):
        narrow, wide = (viewer.run(view, status=status, COLUMNS=n).stdout for n in ("80", "200"))
        assert max(map(len, narrow.splitlines())) <= 80 < max(map(len, wide.splitlines())) <= 200
        assert "Xid 119" in narrow

    # A node that has not opted in reports nothing, so only Nomad's own data speaks of it.
    assert plain.node_id not in "".join(variables(cluster, ""))
    result = viewer.run("history --node gpu-node-3")
    assert web["ID"][:8] in result.stdout and "remote_control = true" in result.stderr
    wait_until("the drain's end", lambda: "drained: fan" in str(cluster.instances(plain)))
    (stop,) = viewer.json("explain web", status=1)["stops"]
    assert stop["reason"].endswith("now out of service: drained: fan")

    refusal = operator.run("reset all --node-pool default --yes", status=1).stderr
    assert "gpu-node-3: it has not opted in" in refusal
    assert "policy operator" in viewer.run("cordon 0 --node gpu-node-1", status=1).stderr
    as_node = NomadHttp(NomadAccess(), cluster.env | {"NOMAD_TOKEN": node_token})
    for method in ("PUT", "DELETE"):
        with pytest.raises(NomadError, match="Permission denied"):
            path = f"/v1/var/nomad-gpu/requests/{second.node_id}/{'0' * 16}"
            as_node.write(path, {"Items": {"json": "{}"}}, method)

    remedy = gpus[0]["remedy"].removeprefix("nomad-gpu ")
    assert "Add --yes" in operator.run(remedy, status=1).stderr
    assert cluster.untouched(train) and not cluster.history(first, "remote")
    said = operator.run(remedy, "--yes").stdout
    assert "Stopped secret/train.main[0]" in said and "is back in service" in said
    assert first.gpus.read().cards[1].resets == 1
    wait_until(
        "the report", lambda: "answers cleanly" in viewer.run("history --node gpu-node-1").stdout
    )
    entries = [
        e for e in viewer.json("history --node gpu-node-1") if e["action"] in ("stop", "reset")
    ]
    assert [(e["action"], e["evidence"]["asked_by"]) for e in entries] == [
        ("stop", "remote"),
        ("reset", "remote"),
    ]
    for rules, expected in ((OWNER + MAY_READ_STOPS, "resetting GPU 1"), (OWNER, "may not read")):
        owner = Laptop(cluster, token(cluster, owner=rules))
        (stop,) = owner.json("explain train --namespace secret", status=None)["stops"]
        assert stop["allocation"] == train["ID"] and expected in stop["reason"]

    second.gpus.xid(0, 119)
    wait_until("the fault", lambda: Store(second.folder / "state").read_observed().health.faults)
    everywhere = "--node-pool all --skip-unavailable"
    left_out = ("unavailable", False)
    assert operator.results(f"health clear all {everywhere}") == [SKIPPED, DONE, left_out]
    assert operator.results(f"uncordon all {everywhere}") == [SKIPPED, DONE, left_out]
    assert variables(cluster, "re") == []  # no request or reply is left


def test_a_rollout_stops_at_a_failure_and_outlives_a_server_restart(secured, tmp_path):
    cluster, node_token = secured, role(secured, "node")
    nodes = [start(cluster, node_token, "a100", "l4", remote_control=True) for _ in range(3)]
    await_all(cluster)
    wait_until_listening(cluster, *nodes)
    operator = Laptop(cluster, role(cluster, "operator"))
    (bystander,) = cluster.run(pinned(nodes[1], 1, "bystander"))
    (tmp_path / "layouts.yaml").write_text(LAYOUTS)
    layouts = f"--file {tmp_path / 'layouts.yaml'} --node gpu-node-*"

    plans = operator.json(f"mig plan {layouts}")["nodes"]
    assert [len(each["gpus"][0]["after"]["instances"]) for each in plans] == [2, 2, 2]
    set_machine(nodes[1].gpus, failing_writes=[2])
    assert operator.results(f"mig apply {layouts}", status=1) == [
        DONE,
        ("failed", True),
        NOT_STARTED,
    ]
    assert [len(node.gpus.mig_uuids(0)) for node in nodes] == [2, 0, 0]
    writes = nodes[0].gpus.read().writes
    assert nodes[2].gpus.read().writes == 0

    cluster.wait_for_healthy(nodes[1], map(nodes[1].gpus.uuid, (0, 1)))
    with operator.spawn(f"mig apply {layouts}") as again:
        said = read_until(again, "gpu-node-2: Waiting for the servers")
        cluster.server.stop(signal.SIGKILL)
        said += read_until(again, "Trying again")
        cluster.start()
        said += again.stdout.read()
    assert again.returncode == 0, said
    assert "Of 3 nodes: 1 already done, 2 done" in said
    assert [len(node.gpus.mig_uuids(0)) for node in nodes] == [2, 2, 2]
    assert nodes[0].gpus.read().writes == writes
    assert [len(cluster.history(node, "remote")) for node in nodes] == [1, 2, 1]
    assert cluster.untouched(bystander)
    assert "3g.20gb: 2" in operator.run("mig export --node gpu-node-3").stdout


def test_an_interrupted_rollout_goes_no_further(cluster, tmp_path):
    first, second = (cluster.node("l4", "l4", remote_control=True) for _ in range(2))
    wait_until_listening(cluster, first, second)
    laptop, done = Laptop(cluster), tmp_path / "done"
    script = f"until [ -e {done} ]; do sleep 0.2; done"
    (batch,) = cluster.run(pinned(first, 0, "batch", script=script, Type="batch"))
    drain = "drain 0 --node-pool default"

    def intent(node):
        return Store(node.folder / "state").read_intent()

    keyboard, terminal = pty.openpty()
    with laptop.spawn(drain, stdin=terminal) as asked:
        read_until(asked, "Stop 1 allocation")
        assert not intent(first).cordons
        os.write(keyboard, b"y\n")
        read_until(asked, "Waiting for batch.main[0]")
        asked.send_signal(signal.SIGINT)
        said = asked.stdout.read()
    os.close(keyboard), os.close(terminal)
    assert asked.returncode == 1 and "gpu-node-1: it was called off" in said, said
    assert cluster.untouched(batch) and not intent(second).cordons

    with laptop.spawn(f"{drain} --yes") as piped:  # as into tee, which the same Ctrl-C ends
        read_until(piped, "Waiting for batch.main[0]")
        piped.stdout.close()
        piped.send_signal(signal.SIGINT)
    wait_until("it to be called off", lambda: len(cluster.history(first, "remote-failed")) == 2)

    with laptop.spawn(f"{drain} --yes") as lost:
        read_until(lost, "Waiting for batch.main[0]")
        lost.kill()
    assert laptop.results("cordon 1 --node gpu-node-1") == [DONE]  # beside the drain
    done.touch()
    wait_until("the node to finish alone", lambda: intent(first).is_drained(first.gpus.uuid(0)))
    assert not cluster.history(first, "stop") and not cluster.history(second, "remote")

    # Nothing on a node says that a reset is done, so the rollout itself is remembered.
    second.gpus.change(1, recovery_action=1, reset_cures=False)
    reset = "reset 1 --node-pool default"
    assert laptop.results(f"{reset} --max-parallel 2", status=1) == [DONE, ("failed", True)]
    second.gpus.change(1, reset_cures=True)
    assert laptop.results(reset) == [SKIPPED, DONE]
    assert [node.gpus.read().cards[1].resets for node in (first, second)] == [1, 2]
    assert variables(cluster, "rollouts") == []

    second.stop()
    wait_until("it to be down", lambda: laptop.json("nodes")["nodes"][1]["status"] == "down")
    assert "gpu-node-2: it is down" in laptop.run("uncordon all --node-pool all", status=1).stderr
    assert intent(first).cordons
