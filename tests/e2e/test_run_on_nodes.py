"""`nomad-gpu run --nodes` against real agents."""

import re
import signal
from functools import partial

import pytest
from support.on_demand import ON_DEMAND
from support.running import User, finish, job_in, read_until, spec_of
from support.secured import printed_block, token

from nomad_gpu.sim.nomad.agent import wait_until

SAY = 'echo "$NODE_RANK of $NNODES at $MASTER_ADDR:$MASTER_PORT"'


def sh(script):
    return "--", "/bin/sh", "-c", script


def await_reports(cluster, count):
    reports = partial(cluster.api.get, "/v1/vars", list, prefix="nomad-gpu/on-demand/rep")
    wait_until("the nodes' reports", lambda: len(reports()) == count)


def address_in(text):
    """The one address that both parts have printed."""
    lines = sorted(line for line in text.splitlines() if " of 2 at " in line)
    address = lines[0].rpartition(" ")[2]
    assert lines == [f"[{rank}] {rank} of 2 at {address}" for rank in (0, 1)]
    assert re.fullmatch(r"127\.0\.0\.1:\d+", address)
    return address


def next_start(process):
    return address_in(read_until(process.stdout, " at ") + read_until(process.stdout, " at "))


def live(cluster, name):
    running = [each for each in cluster.allocations(name) if each["ClientStatus"] == "running"]
    return sorted(running, key=lambda each: each["Name"])


@pytest.mark.long
def test_two_jobs_that_each_need_both_nodes_finish_one_after_the_other(three_servers):
    cluster = three_servers
    for _ in range(2):
        cluster.node("h100", **ON_DEMAND)
    await_reports(cluster, 2)
    ann = User(cluster)
    both = [ann.start("--nodes 2", *sh(f"{SAY}; printf end >&2")) for _ in range(2)]
    spans = []
    for process in both:
        out, said = finish(process, 0)
        address_in(out.decode())
        assert "[0] end\n" in said and "[1] end\n" in said
        parts = [a for a in cluster.allocations(job_in(said)) if a["DesiredStatus"] == "run"]
        assert len({each["NodeID"] for each in parts}) == len(parts) == 2
        tasks = [each["TaskStates"]["main"] for each in parts]
        spans.append((min(t["StartedAt"] for t in tasks), max(t["FinishedAt"] for t in tasks)))
    assert min(spans)[1] < max(spans)[0]
    assert "are on only 2 nodes" in ann.run("--nodes 3", *sh("true"), status=1)[1]


@pytest.mark.long
def test_a_team_s_parts_start_again_together_and_end_together(secured, tmp_path):
    for _ in range(2):
        node = secured.node("h100", start=False)
        policy = lambda *words: secured.command(node, "policy", *words).stdout  # noqa: B023, E731
        (file := tmp_path / node.name).write_text(token(secured, node=policy()))
        access = printed_block(secured, node, file)
        node.configure_plugin({"nomad": access, "queue_only": True, **ON_DEMAND})
        # Nomad's templates cannot reach its services if the agent's own variable says https.
        node.env["NOMAD_ADDR"] = node.address.replace("https:", "http:")
        secured.start_client(node)
    secured.api.write("/v1/namespace/ml", {"Name": "ml"})
    ann = User(secured, NOMAD_TOKEN=token(secured, ml=policy("user", "ml")), NOMAD_NAMESPACE="ml")
    await_reports(secured, 2)
    flags, fail = "--nodes 2 --memory 10GB", tmp_path / "fail"
    script = f'{SAY}; until [ -e {fail} ] && [ "$NODE_RANK" = 1 ]; do sleep 1; done; exit 7'
    process = ann.start(flags, *sh(script))
    limited = ann.start(f"{flags} --time 2s", *sh(f"{SAY}; exec sleep 999"))
    interrupted = ann.start(flags, *sh(f"{SAY}; exec sleep 999"))
    detached = ann.run(f"{flags} --detach", *sh(SAY))[0].decode().strip()
    name = job_in(read_until(process.stderr, "asks for"))

    for stopped in (slice(None), slice(1, None)):  # as by preemption, and as by a drain
        address = next_start(process)
        parts = wait_until("both", lambda: len(found := live(secured, name)) == 2 and found)
        ports = parts[0]["AllocatedResources"]["Shared"]["Ports"]
        assert address == f"127.0.0.1:{ports[0]['Value']}"
        for each in parts[stopped]:
            secured.api.write(f"/v1/allocation/{each['ID']}/stop", namespace="ml")
    next_start(process)
    assert {each["ID"] for each in live(secured, name)}.isdisjoint(each["ID"] for each in parts)
    fail.touch()
    said = finish(process, 7)[1]
    assert said.count("starts again as a whole") == 2 and "part 1 has failed" in said
    assert spec_of(secured, name, "ml")["Stop"] and not live(secured, name)

    out, said = finish(limited, 128 + signal.SIGTERM)
    assert address_in(out.decode()) and "--time of 2s" in said
    next_start(interrupted)
    interrupted.send_signal(signal.SIGINT)
    assert spec_of(secured, job_in(finish(interrupted, -signal.SIGINT)[1]), "ml")["Stop"]
    statuses = [e["ClientStatus"] for e in secured.allocations(detached)]
    assert statuses.count("complete") == 2
