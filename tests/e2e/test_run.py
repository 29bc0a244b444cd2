"""`nomad-gpu run` against real agents."""

import json
import os
import pty
import re
import signal
import threading
from functools import partial

import pytest
from support import running
from support.cluster import HALVES, device, granted
from support.drivers import needs_root, with_exec
from support.faulty_proxy import DROP, faulty_proxy
from support.on_demand import ON_DEMAND, batch, wait_for_state
from support.processes import nomad_gpu
from support.running import finish, job_in, read_until, spec_of
from support.secured import printed_block, token

from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.run import job_file, shell
from nomad_gpu.sim.nomad.agent import wait_until

WORDS = [
    *("${x}", "$${x}", "$$${HOME}", "${NOMAD_ALLOC_ID}", "${attr.kernel.name}", "$", "$$", "${"),
    *("{{x}}", '{{ env "HOME" }}', "%{x}", "%%{ if x }", "%", "$%{${}}"),
    *("'a' \"b\"", "one\ntwo\r\n", "", " ", "\\n\\", "é 漢 😀", "\x1b[31m\x7f\u200b", "--gpus"),
]
RESPELT = ["e\u0301 '\u212b' ${x}\n", "\u0958"]  # Nomad would put these in another form
ECHO = 'printf "<%s>" "$@" "$V"'


def echoed(words=WORDS):
    return "".join(f"<{word}>" for word in (*words, "|".join(words))).encode()


class User(running.User):
    """A user who can also have words echoed."""

    def echo(self, flags, words=WORDS, script=ECHO):
        variable = f"V={'|'.join(words)}"
        return self.run(flags, "--env", variable, "--", "/bin/sh", "-c", script, "sh", *words)[0]


def ended(cluster, name):
    """The job's one allocation, once Nomad has nothing more to do for the job."""
    (first, *_) = wait_until("an allocation", lambda: cluster.allocations(name))
    wait_until("the end", lambda: spec_of(cluster, name, first["Namespace"])["Status"] == "dead")
    (only,) = cluster.allocations(name)
    return only


@needs_root
def test_words_output_and_status_arrive_unchanged(cluster):
    node = cluster.node("l40s", "a100", mig={1: HALVES}, settings=with_exec())
    ann = User(cluster)
    assert ann.echo("--driver raw_exec") == echoed()
    assert ann.echo("--memory 10GB", WORDS + RESPELT) == echoed(WORDS + RESPELT)

    printed = ann.echo("--memory 10GB --name kept --print").decode()
    cluster.cli("job", "run", "-detach", "-", stdin=printed)
    kept = ended(cluster, re.match(r'job "(ann-kept-\w+)"', printed)[1])
    log = node.folder / "data/alloc" / kept["ID"] / "alloc/logs/main.stdout.0"
    assert log.read_bytes() == echoed()
    assert granted(kept)[0] in node.gpus.mig_uuids(1)
    assert spec_of(cluster, kept["JobID"])["Meta"]["gpu_run_by"].startswith("ann@")

    script = r"printf 'a\377\000'; printf 'no newline' >&2; exit 3"
    out, said = ann.run("--model l40s /bin/sh -c", script, status=3)
    assert (out, said.splitlines()[-1]) == (b"a\xff\x00", "no newline")
    failed = ended(cluster, job_in(said))
    assert failed["TaskStates"]["main"]["Restarts"] == 0
    assert granted(failed) == [node.gpus.read().cards[0].uuid]

    ann.run("--driver raw_exec /bin/sh -c", "kill -USR1 $$", status=128 + signal.SIGUSR1)
    _, said = ann.run("no-such-program", status=1)
    assert re.search(f"could not start on {node.name}: .*no-such-program", said)

    jobs = len(cluster.api.get("/v1/jobs", list))
    assert "the most is" in ann.run("--memory 100GB true", status=1)[1]
    assert len(cluster.api.get("/v1/jobs", list)) == jobs

    with faulty_proxy(cluster.server) as proxy:
        turns = iter(range(10**9))  # four in a row outlast the client's own quick retries
        proxy.trouble = lambda _, path: DROP if "readat" in path and 1 < next(turns) < 6 else None
        remote = User(cluster, NOMAD_ADDR=proxy.address)
        out, said = remote.run("--driver raw_exec seq 3000000")
    assert out == "".join(f"{number + 1}\n" for number in range(3_000_000)).encode()
    logs = node.folder / "data/alloc" / ended(cluster, job_in(said))["ID"] / "alloc/logs"
    assert len(proxy.spoiled) == 4
    assert (logs / "main.stdout.2").exists()


def test_the_job_ends_with_its_user_s_wish_and_not_with_the_terminal(cluster):
    node, ann = cluster.node("l4"), User(cluster)
    script = "trap 'echo saved; exit 0' INT; while :; do echo going; sleep 0.2; done"

    def going():
        process = ann.start("/bin/sh -c", script)
        read_until(process.stdout, "going")
        return process

    first = going()
    first.send_signal(signal.SIGHUP)
    name = job_in(said := finish(first, -signal.SIGHUP)[1])
    assert f"nomad alloc logs -f -job {name}" in said
    (left,) = cluster.running(name)
    assert name in cluster.command(node, "devices").stdout
    assert name.startswith("ann-sh-")

    second = ann.start("true")
    said = read_until(second.stderr, "number 1 in the queue: no node has a free device")
    second.send_signal(signal.SIGINT)
    finish(second, -signal.SIGINT)
    assert spec_of(cluster, job_in(said))["Stop"]

    third = ann.start("true")
    cluster.stop(job_in(read_until(third.stderr, "in the queue")))
    assert "stopped before it had started" in finish(third, 1)[1]
    assert cluster.untouched(left)
    cluster.stop(name)

    for number in (signal.SIGINT, signal.SIGTERM):
        process = going()
        process.send_signal(number)
        out, said = finish(process, -number)
        assert out.endswith(b"saved\n")
        assert spec_of(cluster, job_in(said))["Stop"]

    piped = going()
    piped.stdout.close()
    assert piped.wait() == -signal.SIGPIPE
    assert spec_of(cluster, job_in(piped.stderr.read().decode()))["Stop"]

    rebooted = ann.start("/bin/sh -c", "echo $PPID $$; exec sleep 600")
    executor, task = map(int, rebooted.stdout.readline().split())
    node.stop(signal.SIGKILL)
    os.kill(executor, signal.SIGKILL)
    os.kill(task, signal.SIGKILL)
    cluster.start_client(node)
    _, said = finish(rebooted, 1)
    assert "has lost the command" in said
    assert spec_of(cluster, job_in(said))["Stop"]

    drained = going()
    cluster.cli("node", "drain", "-enable", "-force", "-detach", node.node_id)
    _, said = finish(drained, 1)
    assert "it is not run again" in said
    assert spec_of(cluster, job_in(said))["Stop"]


def test_runs_that_start_together_do_not_wait_for_one_device_while_others_are_free(cluster):
    cluster.node("l4", "l40s", "h100")
    together, turns = threading.Barrier(3, timeout=60), iter(range(10**9))

    def hold_until_all_have_chosen(method, path):
        if method != "GET" and path.partition("?")[0] == "/v1/jobs" and next(turns) < 3:
            together.wait()

    with faulty_proxy(cluster.server) as proxy:
        proxy.trouble = hold_until_all_have_chosen
        ann = User(cluster, NOMAD_ADDR=proxy.address)
        detached = [ann.start("--memory 10GB --detach sleep 600") for _ in range(3)]
        names = [finish(each, 0)[0].decode().strip() for each in detached]
    holders = {granted(each)[0]: name for name in names for each in cluster.running(name)}
    assert [len(cluster.allocations(name)) for name in holders.values()] == [1, 1, 1]


def test_a_job_whose_node_is_drained_before_it_starts_is_followed(cluster):
    node = cluster.node("l4")
    plugin = cluster.plugin_pid(node)
    os.kill(plugin, signal.SIGSTOP)  # so the task waits for its device
    try:
        process = User(cluster).start("echo once")
        name = job_in(read_until(process.stderr, "asks for"))
        (first,) = wait_until("an allocation", lambda: cluster.allocations(name))
        wait_until("the node to have it", lambda: cluster.refreshed(first).get("TaskStates"))
        cluster.cli("node", "drain", "-enable", "-force", "-detach", node.node_id)
        wait_until("the node to hear", lambda: "'Killing'" in str(cluster.refreshed(first)))
    finally:
        os.kill(plugin, signal.SIGCONT)
    wait_until("its end", lambda: cluster.refreshed(first)["ClientStatus"] != "pending")
    cluster.cli("node", "drain", "-disable", "-detach", node.node_id)
    out, said = finish(process, 0)
    assert (out, first["ID"][:8] in said) == (b"once\n", False)


@pytest.mark.long
def test_a_job_that_is_turned_away_from_kept_room_runs_once_and_wherever_it_can(cluster):
    cluster.skip_unless_it_keeps_batch_jobs()
    units = [{"match": ["*L40S"], "memory_unit": "4GiB", "on_demand": True}]
    node, ann = cluster.node("l40s", "l4", make_room_after="1s", share=units), User(cluster)
    (other,) = cluster.run(batch("other", device(name="nvidia/gpu/NVIDIA L4")))
    for name in ("stays", "leaves"):
        cluster.submit(batch(name, device(name="nvidia/20GiB")))
    cluster.running("stays")
    cluster.running("leaves")
    cluster.submit(batch("big", device(name="nvidia/gpu/NVIDIA L40S")))
    wait_for_state(cluster, node, "big", "keeping_room")
    process = ann.start("--memory 20GiB printenv NOMAD_GPU_UUIDS")
    assert "asks for nvidia/20GiB@default," in read_until(process.stderr, "in the queue")
    cluster.stop("leaves")
    wait_until("it to be turned away", lambda: cluster.history(node, "turned-away"))
    cluster.stop("other")
    assert finish(process, 0)[0].decode().split() == granted(other)


@pytest.mark.long
def test_a_team_runs_sized_jobs_on_two_nodes_and_is_held_to_its_limits(secured, tmp_path, request):
    docker = request.getfixturevalue("docker") if os.geteuid() == 0 else None
    kept = [PlannerTimers(idle_for=3600)]  # whichever node plans, freed devices stay on offer
    node = secured.node("h100", start=False, settings=with_exec(), timers=kept)
    policy = lambda *words: secured.command(node, "policy", *words).stdout  # noqa: E731
    (tmp_path / "token").write_text(token(secured, node=policy()))
    node.configure_plugin({"nomad": printed_block(secured, node, tmp_path / "token"), **ON_DEMAND})
    secured.start_client(node)
    drivers = {"client": {"options": {"driver.allowlist": "raw_exec,docker"}}}
    weak = secured.node(
        "l4", start=False, settings=docker and docker.settings | drivers, timers=kept
    )
    (tmp_path / "weak").write_text(token(secured, weak=policy().replace('"alloc-lifecycle",', "")))
    units = [{"memory_unit": "1GiB", "on_demand": True}]
    weak.configure_plugin(
        {"nomad": printed_block(secured, weak, tmp_path / "weak"), "share": units}
    )
    secured.start_client(weak)
    secured.api.write("/v1/namespace/ml", {"Name": "ml"})
    ann = User(secured, NOMAD_TOKEN=token(secured, ml=policy("user", "ml")), NOMAD_NAMESPACE="ml")
    reports = partial(secured.api.get, "/v1/vars", list, prefix="nomad-gpu/on-demand/rep")
    wait_until("their reports", lambda: len(reports()) == 2)
    wait_until(
        "it to say so", lambda: '\\"keeps_limits\\":false' in json.dumps(secured.groups(weak))
    )

    where = f"--image {docker.image}" if docker else "--driver raw_exec"
    share = ann.start(f"{where} --model l4 --memory 4GB /bin/sh -c", "env; exec sleep 600")
    deaf = "trap '' TERM; sleep 600"
    flags = "--driver raw_exec --memory 10GB"
    timed, _ = ann.run(f"{flags} --detach --time 2s /bin/sh -c", deaf)
    idle = ann.start(f"{flags} --idle-limit 2s --time 1h sleep 600")
    assert "for its --idle-limit of 2s" in finish(idle, 128 + signal.SIGTERM)[1]
    allocation = ended(secured, timed.decode().strip())
    events = allocation["TaskStates"]["main"]["Events"]
    signals = [each["Details"]["signal"] for each in events if each["Type"] == "Signaling"]
    assert signals == ["SIGTERM", "SIGKILL"]
    assert len(secured.history(node, "limit")) == 2

    read_until(share.stdout, f"NOMAD_GPU_UUIDS={weak.gpus.read().cards[0].uuid}")
    share.terminate()
    label = f"team-{secured.api.get('/v1/namespace/ml', dict)['CreateIndex']}"
    assert "@ml" not in json.dumps(secured.api.get(f"/v1/node/{weak.node_id}", dict))
    assert f"asks for nvidia/4GB@{label}," in finish(share, -signal.SIGTERM)[1]

    _, said = ann.run("--driver raw_exec --model l4 --time 1h true", status=1)
    assert "on the 1 of 2 GPU nodes" in said
    assert node.node_id in ann.run("--driver raw_exec --time 1h --print true")[0].decode()

    # The devices that those two had are on offer, under a name that serves.
    out, said = ann.run("--driver raw_exec --memory 9gb env")
    assert f"asks for nvidia/10GB@{label}," in said
    assert b"NOMAD_GPU_UUIDS=MIG-" in out
    assert "policy user secret" in ann.run("--namespace secret true", status=1)[1]
    if os.geteuid() == 0:  # for the exec driver; a shell under raw_exec needs alloc-node-exec
        out, _ = ann.run("--memory 10GB", stdin=b"echo $NOMAD_GPU_UUIDS; exit 4\n", status=4)
        assert out.startswith(b"MIG-")


def test_a_shell_holds_its_gpu_only_while_run_is_heard_from(cluster, monkeypatch):
    cluster.node("l4")
    opened = f"echo {shell.OPENED} >&2"
    monkeypatch.setattr(job_file, "KEEPER", shell.keeper(3))
    monkeypatch.setattr(shell, "ON_A_PIPE", ("/bin/sh", "-c", f"{opened}; sleep 5; exit 4"))
    monkeypatch.setattr(shell, "BETWEEN_HEARTBEATS", 0.2)
    nomad_gpu("run", env=User(cluster).env, status=4)

    monkeypatch.setattr(shell, "ON_A_PIPE", ("/bin/sh", "-c", f"{opened}; sleep 600"))
    monkeypatch.setattr(shell, "BETWEEN_HEARTBEATS", 600)
    said = nomad_gpu("run", env=User(cluster).env, status=None).stderr
    events = ended(cluster, job_in(said))["TaskStates"]["main"]["Events"]
    assert [each["Type"] for each in events[:4]] == [
        "Received",
        "Task Setup",
        "Started",
        "Terminated",
    ]


def test_under_docker(docker, cluster, tmp_path):
    settings = json.loads(json.dumps(docker.settings))
    settings["plugin"]["docker"]["config"]["volumes"] = {"enabled": True}
    settings["client"]["host_volume"] = [{"sets": [{"path": str(tmp_path)}]}]
    node, ann = cluster.node("l4", settings=settings), User(cluster)
    (tmp_path / "seen").touch()
    # On a busy machine, Nomad can lose the output of a container that exits at once.
    assert ann.echo(f"--image {docker.image}", script=f"{ECHO}; echo; sleep 10") == echoed() + b"\n"

    flags = f"--image {docker.image} -v {tmp_path}:/a:ro -v sets:/b --port 8888 --ram 64MiB"
    script = b"ls /a/seen /b/seen; echo $NVIDIA_VISIBLE_DEVICES $NOMAD_MEMORY_LIMIT; exit 5\n"
    out, said = ann.run(flags, stdin=script, status=5)
    assert out.decode().split() == ["/a/seen", "/b/seen", node.gpus.read().cards[0].uuid, "64"]
    assert re.search(r"port 8888 is at 127\.0\.0\.1:\d+", said)
    assert spec_of(cluster, job_in(said))["Stop"]

    script = 'echo "$NODE_RANK $NNODES $MASTER_ADDR:$MASTER_PORT"; sleep 10'
    out, _ = ann.run(f"--image {docker.image} --nodes 1", "--", "/bin/sh", "-c", script)
    assert re.fullmatch(rb"\[0\] 0 1 127\.0\.0\.1:\d+\n", out)


HASTY_NOMAD = """#!/bin/sh
if mkdir {marker} 2>/dev/null; then timeout 1 cat >/dev/null; exit 0; fi
exec {nomad} "$@"
"""


def test_a_shell_that_nomad_does_not_wait_for_is_opened_again(cluster, tmp_path):
    cluster.node("l4")
    ann, marker = User(cluster), tmp_path / "tried"
    (tmp_path / "nomad").write_text(HASTY_NOMAD.format(marker=marker, nomad=cluster.nomad))
    (tmp_path / "nomad").chmod(0o755)
    ann.env["PATH"] = f"{tmp_path}:{ann.env['PATH']}"
    out, said = ann.run("", stdin=b"echo out; echo error >&2; exit 5\n", status=5)
    assert (out, "\nerror\n" in said, shell.OPENED in said) == (b"out\n", True, False)

    marker.rmdir()
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "r+b", buffering=0) as terminal:
        process = ann.start("", stdin=theirs, stdout=theirs)
        os.close(theirs)
        assert terminal.read(1)  # of the prompt
        terminal.write(b"exit\n")
        finish(process, 0, stdin=None)
    assert marker.exists()
