"""Times GPUs that follow the queue. All but `pass` run under real Nomad, on simulated GPUs."""

import argparse
import os
import random
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from subprocess import DEVNULL, PIPE

import msgspec
from replay import workloads
from replay.cluster import Planner, Replay
from support import planning
from support.cluster import TestCluster, device, job
from support.on_demand import (
    ON_DEMAND,
    assert_no_harm,
    batch,
    group_of,
    instance,
    planner,
    sized,
    withdrawn_here,
)

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.allocations import Amounts
from nomad_gpu.core.job_terms import JobTerms
from nomad_gpu.core.offers.groups import profile_in
from nomad_gpu.core.on_demand.messages import CardDevice, NodeReport, places
from nomad_gpu.daemon.controllers.planner import memory_for_one_pass
from nomad_gpu.sim.nomad.agent import clean_environment, wait_until
from nomad_gpu.sim.nomad.binary import find_nomad

TIMES = 10


def timed(cluster, spec):
    began = time.monotonic()
    cluster.run(spec)
    return time.monotonic() - began


def show(what, times):
    print(f"{what}: median {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")


def starts(cluster):
    """Submit to running. Each job is submitted when no update of its node is under way."""
    node = cluster.node(*["h100"] * TIMES, **ON_DEMAND)
    planner(cluster)
    idle, free, replacing, updates = [], [], [], []
    for number in range(TIMES):
        began = time.monotonic()
        cluster.submit(job(f"first-{number}", instance("4g.40gb")))
        (card,) = wait_until("a withdrawal", lambda: withdrawn_here(node))
        withdrawn = time.monotonic()
        wait_until("the servers", lambda card=card: card not in cluster.healthy(node))
        updates.append(time.monotonic() - withdrawn)
        cluster.running(f"first-{number}")
        idle.append(time.monotonic() - began)
    for number in range(TIMES):
        free.append(timed(cluster, job(f"second-{number}", instance("3g.40gb"))))
    for number in range(TIMES):
        cluster.stop(f"first-{number}")
        wait_until("its end", lambda n=number: not is_alive(cluster, f"first-{n}"))
        replacing.append(timed(cluster, job(f"third-{number}", instance("2g.20gb"), 2)))
    show("Into free space", free)
    show("Into an idle card, which is withdrawn first", idle)
    show("  of which the withdrawal takes to reach the servers", updates)
    show("In place of an idle instance, which is withdrawn first", replacing)
    assert_no_harm(cluster)


def queue_only_starts(cluster):
    """Submit to running, for labelled jobs on idle cards that have `queue_only`."""
    node = cluster.node(*["h100"] * TIMES, queue_only=True, **ON_DEMAND)
    planner(cluster)
    wait_until("the marks", lambda: "mark" in str(cluster.instances(node)))
    wants = [sized(f"{'gpu' if n % 2 else '70GB' if n % 4 else '40GB'}@{n}") for n in range(TIMES)]
    times = [timed(cluster, job(f"job-{n}", each)) for n, each in enumerate(wants)]
    show("Onto an idle card, under queue_only", times)
    assert_no_harm(cluster)


def urgent(cluster, tries):
    """A priority-100 job for a whole card, which preempts two instances on one of four H100s."""
    for _ in range(2):
        cluster.node("h100", "h100", make_room="preempt", min_run_time="1s", **ON_DEMAND)
    planner(cluster)
    cluster.submit(batch("low", sized("40GB@low"), 8, Priority=10))
    times = []
    for number in range(tries):
        cluster.running("low", 8, seconds=300)
        time.sleep(random.uniform(2, 7))  # so that they are old enough, and it meets any rhythm
        times.append(timed(cluster, batch(f"urgent-{number}", sized("gpu@urgent"), Priority=100)))
        print(f"Try {number + 1}: {times[-1]:.1f} s", flush=True)
        cluster.stop(f"urgent-{number}")
    show("From submission to running, with victims that exit at once", times)
    stops = sum(len(cluster.history(node, "stop")) for node in cluster.clients)
    print(f"{sum(each <= 30 for each in times)} of {tries} within 30 s, with {stops} stops")


def first_output(cluster, memory):
    """The seconds from starting `run` to the first line of output, and its process."""
    words = (
        "run",
        "--memory",
        memory,
        "--driver",
        "raw_exec",
        "--",
        "sh",
        "-c",
        "echo; exec sleep 999",
    )
    env = {**clean_environment(), **cluster.env, "NOMAD_GPU_CONFIG": os.devnull}
    began = time.monotonic()
    command = subprocess.Popen(
        [sys.executable, "-m", "nomad_gpu.cli", *words], env=env, stdout=PIPE, stderr=DEVNULL
    )
    assert command.stdout.readline() == b"\n"
    return time.monotonic() - began, command


def runs(cluster):
    """`run` to first output. Each round fills one card, and frees one of its devices again."""
    cluster.node(*["h100"] * TIMES, **ON_DEMAND)
    planner(cluster)
    times, commands = defaultdict(list), []
    for _ in range(TIMES):
        for where, memory in (("idle", "40GB"), ("space", "20GB"), ("rest", "20GB")):
            seconds, command = first_output(cluster, memory)
            times[where].append(seconds)
            commands.append(command)
        end(commands.pop())
        seconds, command = first_output(cluster, "20GB")
        times["free"].append(seconds)
        commands.append(command)
    end(*commands)
    show("On a free device", times["free"])
    show("Into free space on a divided card", times["space"])
    show("Onto an idle card, which is withdrawn first", times["idle"])
    assert_no_harm(cluster)


def end(*commands):
    for command in commands:
        command.terminate()
    for command in commands:
        command.communicate()


def is_alive(cluster, name):
    return any(each["ClientStatus"] == "running" for each in cluster.allocations(name))


def burst(cluster):
    """56 jobs for 1g.10gb at once, on 8 idle H100s."""
    cluster.node(*["h100"] * 8, **ON_DEMAND)
    planner(cluster)
    began = time.monotonic()
    for number in range(56):
        cluster.submit(job(f"small-{number}", instance("1g.10gb")))
    query = {"filter": 'ClientStatus == "running"', "task_states": "false"}
    wait_until("all to run", lambda: len(cluster.api.get("/v1/allocations", list, **query)) == 56)
    print(f"56 jobs: all running after {time.monotonic() - began:.1f} s")
    assert_no_harm(cluster)


def mixed_sizes(cluster):
    """100 jobs of four sizes and several priorities, which queue for four H100s."""
    chance = random.Random(1)
    for _ in range(2):
        cluster.node("h100", "h100", make_room_after="30s", **ON_DEMAND)
    planner(cluster)
    sizes = chance.choices(workloads.SIZES, workloads.STEADY[0], k=100)
    for number, size in enumerate(sizes):
        more = {"script": f"sleep {chance.randint(3, 15)}", "Priority": chance.choice([30, 50, 70])}
        cluster.submit(batch(f"job-{number}", sized(f"{size}GB"), **more))
        time.sleep(chance.uniform(0, 2))

    def finished():
        everything = cluster.api.get("/v1/allocations", list, resources="true")
        done = [each for each in everything if each["ClientStatus"] == "complete"]
        done = [each for each in done if each["TaskStates"]["main"]["StartedAt"][0] != "0"]
        return len(done) == len(sizes) and done

    least = {10: "1g.10gb", 20: "1g.20gb", 40: "3g.40gb", 80: ""}
    larger = sum(
        profile_in(group_of(each)[0]) != least[sizes[int(each["JobID"].removeprefix("job-"))]]
        for each in wait_until("all to finish", finished, 900)
    )
    print(f"{larger} of {len(sizes)} jobs got a larger device than their size needs")


def check_replay(cluster):
    """The same 40 jobs over five minutes, under real Nomad and in the replay."""
    chance = random.Random(1)
    sizes = chance.choices(workloads.SIZES, workloads.STEADY[0], k=40)
    tasks = sorted(workloads.Task(chance.uniform(0, 300), chance.randint(15, 60), s) for s in sizes)
    wants = [*map(instance, ["1g.10gb", "2g.20gb", "3g.40gb"]), device()]
    for _ in range(2):
        cluster.node("h100", "h100", **ON_DEMAND)
    planner(cluster)
    began, submitted = time.time(), []
    for number, task in enumerate(tasks):
        time.sleep(max(began + task.arrives - time.time(), 0))
        submitted.append(time.time())
        wanted = wants[workloads.SIZES.index(task.size)]
        cluster.submit(batch(f"job-{number}", wanted, script=f"sleep {task.runs}"))
    waits = []
    for number, at in enumerate(submitted):
        cluster.wait_until_complete(f"job-{number}", 1)
        started = cluster.allocations(f"job-{number}")[0]["TaskStates"]["main"]["StartedAt"]
        waits.append(datetime.fromisoformat(started[:19] + "+00:00").timestamp() + 0.5 - at)
    changes = sum(len(cluster.history(node, "on-demand")) for node in cluster.clients)
    print(f"Under Nomad: mean wait {statistics.mean(waits):.1f} s, with {changes} changes")
    replays = [Replay(Planner(), workloads.EXACT, seed, 2, 2) for seed in range(100)]
    means = sorted(statistics.mean(each.run(tasks)) for each in replays)
    changes = statistics.median(each.changes for each in replays)
    print(
        f"Replayed 100 times: {means[50]:.1f} s ({means[5]:.1f} to {means[94]:.1f} in 90 of them),"
    )
    print(f"  with {changes:.0f} changes")
    assert_no_harm(cluster)


def large_fleet(chance, busy):
    """1,000 nodes of 8 H100s in random layouts. `busy` is the part of their devices in use."""
    share = [{"memory_unit": "1GiB", "on_demand": True}]
    template = planning.report([planning.gpu("GPU-0")], share=share)
    forms, sites = template.models[0].kinds, []
    usable = [at for at, form in enumerate(forms) if form.can_be_made and form.ids == 1]
    for node in range(1000):
        cards, tenants = [], []
        for index in range(8):
            uuid, taken, pieces = f"GPU-{node}-{index}", 0, []
            for form in chance.choices(usable, k=chance.randint(1, 12)):
                start = chance.choice(forms[form].profile.starts)
                if not taken & (region := places(start, forms[form].profile.size)):
                    taken |= region
                    pieces.append(CardDevice(form, start, f"MIG-{uuid}-{start}" if form else uuid))
            for piece in (each for each in pieces if chance.random() < busy):
                kind, amounts = chance.choice(["batch", "service"]), Amounts(2000, 8000, 300)
                tenants.append(
                    planning.holder(piece.uuid, kind, forms[piece.kind].type, amounts=amounts)
                )
            pieces.sort(key=lambda piece: piece.start)
            cards.append(
                msgspec.structs.replace(
                    template.cards[0], uuid=uuid, index=index, devices=tuple(pieces)
                )
            )
        report = msgspec.structs.replace(template, cards=tuple(cards))
        pool = DeviceGroup(
            "", "", "", {}, tuple(DeviceId(p.uuid) for card in cards for p in card.devices)
        )
        host = planning.host(f"node-{node}", tenants, [pool], Amounts(200_000, 10**6, 10**6))
        host = replace(host, attributes={**host.attributes, "meta.rack": str(node % 20)})
        sites.append(
            replace(host, report=msgspec.json.decode(msgspec.json.encode(report), type=NodeReport))
        )
    return sites


def long_queue(chance, labels):
    """2,000 groups of 1 to 3 allocations. Each has its own amounts, and a fifth a constraint.

    With any `labels`, all ask for a size, and for one of that many labels.
    """
    demands = []
    for number in range(2000):
        request = chance.choice(
            [
                *workloads.EXACT.values(),
                planning.at_least(chance.randint(1, 70)),
                planning.ask(count=chance.choice([2, 4, 8])),
                planning.ask(name="nvidia/gpu-memory", count=chance.choice([4, 10, 24, 40])),
            ]
        )
        if labels:
            request = planning.sized(f"{chance.choice(workloads.SIZES)}GB@{number % labels}")
        rack = (Constraint("${meta.rack}", "=", str(chance.randrange(20))),)
        demands.append(
            planning.demand(
                f"job-{number}",
                request,
                queued=chance.randint(1, 3),
                since=-chance.uniform(0, 600),
                constraints=rack if chance.random() < 0.2 else (),
                priority=chance.choice([30, 50, 70]),
                amounts=Amounts(chance.randint(500, 8000), chance.randint(1000, 32000), 300),
            )
        )
    return demands


def with_teams(chance, sites, demands):
    """The same for ten teams, two of which have a limit, on nodes that may preempt and move."""
    names, terms, replacements = [f"team-{n}" for n in range(10)], {}, {}

    def of_a_team(allocation, site):
        own = replace(allocation, namespace=chance.choice(names), node=site.id, created_at=-3600)
        terms[own.group_key[:2]] = JobTerms(chance.choice([30, 50, 70]), movable=True)
        if own.kind == "service":
            new = planning.demand(own.job, planning.sized("10GB"), kind="service")
            replacements[own.group_key] = replace(
                new, job=replace(new.job, namespace=own.namespace)
            )
        return own

    sites = [
        replace(
            site,
            allocations=tuple(of_a_team(each, site) for each in site.allocations),
            report=msgspec.structs.replace(site.report, make_room="preempt"),
        )
        for site in sites
    ]
    demands = [replace(d, job=replace(d.job, namespace=chance.choice(names))) for d in demands]
    teams = {name: Team(limit=3000) for name in names[:2]}
    return sites, demands, {"teams": teams, "running": Running(terms, replacements)}


def one_pass(busy, labels, has_teams):
    chance, more = random.Random(1), {}
    sites, demands = large_fleet(chance, busy), long_queue(chance, labels)
    if has_teams:
        sites, demands, more = with_teams(chance, sites, demands)
    began = time.perf_counter()
    with memory_for_one_pass():
        planned = plan(sites, demands, PlannerMemory(), 0.0, **more)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    served = sum(note.served for note in planned.notes)
    print(f"{busy:.0%} of the devices in use: {seconds:.2f} s and {peak:.0f} MiB; {served} served")


MEASURES = {
    "starts": starts,
    "queue-only": queue_only_starts,
    "run": runs,
    "burst": burst,
    "mixed": mixed_sizes,
    "replay": check_replay,
    "urgent": lambda cluster: urgent(cluster, options.tries),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=[*MEASURES, "pass"])
    parser.add_argument("--busy", type=float, default=0.9, help="for `pass`, from 0 to 1")
    parser.add_argument("--labels", type=int, default=0, help="for `pass`, with sized requests")
    parser.add_argument("--teams", action="store_true", help="for `pass`, which then preempts")
    parser.add_argument("--tries", type=int, default=20, help="for `urgent`")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.measure == "pass":
        one_pass(options.busy, options.labels, options.teams)
    else:
        servers = 3 if options.measure in ("mixed", "urgent") else 1  # one hides schedulers' races
        with TestCluster(find_nomad(print), servers=servers) as cluster:
            cluster.start()
            MEASURES[options.measure](cluster)
