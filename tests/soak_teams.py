"""Three teams on a full cluster that moves and preempts, while plugins and servers are killed.

Each task writes when it began and how it ended in a file of its own. From those files alone, the
soak checks that only what the rules allow was stopped, that the limit held, that no device had two
tasks, and that every job ran to its end.
"""

import os
import re
import signal
import time
from collections import Counter
from dataclasses import dataclass
from itertools import combinations

from soak import footprint, main, report_leaks
from support.cluster import job, quick
from support.on_demand import ON_DEMAND, sized

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.waiting import wait_for

MIN_RUN_TIME, LIMIT = 20, 1.5
CONFIG = {
    **ON_DEMAND,
    "make_room": "preempt",
    "make_room_after": "15s",
    "min_run_time": f"{MIN_RUN_TIME}s",
    "queue_only": True,
}
TEAMS = {"red": {"gpu_limit": str(LIMIT)}, "green": {"gpu_weight": "2"}, "blue": {}}
CARDS = {"10GB": 1 / 7, "20GB": 1 / 7, "40GB": 3 / 7, "gpu": 1}
MOST_OPEN, MOST_SERVICES = 14, 3  # jobs
SCRIPT = """\
say() {{ echo "$1 $(date +%s.%N) $NOMAD_JOB_ID $NOMAD_ALLOC_INDEX $NOMAD_GPU_UUIDS" >> {file}; }}
trap 'say stopped; kill $!; exit 0' INT TERM
say began; sleep {seconds} & wait; say done
"""


@dataclass
class Job:
    team: str
    size: str
    priority: int
    count: int
    is_service: bool
    meta: dict
    ended_at: float = float("inf")  # when its owner stopped it


@dataclass
class Run:
    job: str
    index: int
    device: str
    began: float
    ended: float = float("inf")
    ending: str = ""


class Soak:
    def __init__(self, cluster, chance):
        self.cluster, self.chance, self.jobs = cluster, chance, {}
        self.folder = cluster.folder / "runs"
        self.folder.mkdir()
        for name, meta in TEAMS.items():
            cluster.api.write(f"/v1/namespace/{name}", {"Name": name, "Meta": meta})
        self.victim, self.steady = (cluster.node(*["h100"] * 2, **CONFIG) for _ in range(2))

    def runs(self):
        found = {}
        for file in self.folder.iterdir():
            for word, at, name, index, device in map(str.split, file.read_text().splitlines()):
                if word == "began":
                    found[file.name] = Run(name, int(index), device, float(at))
                else:
                    found[file.name].ended, found[file.name].ending = float(at), word
        return found

    def unfinished(self):
        done = {(run.job, run.index) for run in self.runs().values() if run.ending == "done"}
        batch = {name: each for name, each in self.jobs.items() if not each.is_service}
        return [n for n, j in batch.items() if any((n, i) not in done for i in range(j.count))]

    def services(self):
        return [
            n for n, each in self.jobs.items() if each.is_service and each.ended_at > time.time()
        ]

    def submit(self):
        chance, name = self.chance, f"job-{len(self.jobs)}"
        is_service = chance.random() < 0.2
        if is_service and len(self.services()) >= MOST_SERVICES:
            self.end(self.services()[0])
        size = chance.choice(["10GB", "20GB"] if is_service else list(CARDS))
        count, team = (
            chance.choice([1, 2, 2] if is_service else [1, 1, 1, 2]),
            chance.choice(list(TEAMS)),
        )
        meta = chance.choice([{}, {}, {}, {}, {"gpu_movable": "false"}, {"gpu_movable": "true"}])
        if count > 1 and not is_service and count * CARDS[size] <= LIMIT:
            meta = {**meta, "gpu_all_or_nothing": "true"}
        priority = (
            75 if is_service and chance.random() < 0.7 else chance.choice([20, 50, 50, 55, 80])
        )
        self.jobs[name] = Job(team, size, priority, count, is_service, meta)
        seconds = 86400 if is_service else chance.randint(15, 90)
        script = SCRIPT.format(file=f"{self.folder}/$NOMAD_ALLOC_ID", seconds=seconds)
        # A task that is about to start fails while there is no plugin, and then needs a retry.
        retry = {"Unlimited": True, "Attempts": 0, "Delay": 5 * 10**9, "DelayFunction": "constant"}
        group = {**(quick() if is_service else {}), "ReschedulePolicy": retry}
        more = {"Namespace": team, "Priority": priority, "Meta": meta, "group": group}
        kind = "service" if is_service else "batch"
        self.cluster.submit(
            job(name, sized(f"{size}@{name}"), count, script=script, Type=kind, **more)
        )

    def end(self, name):
        self.jobs[name].ended_at = time.time()
        self.cluster.stop(name, namespace=self.jobs[name].team)

    def kill_plugin(self):
        pid = self.cluster.plugin_pid(self.victim)
        os.kill(pid, signal.SIGKILL)
        time.sleep(8)  # Nomad starts it again in 5

    def kill_agent(self):
        self.victim.stop(signal.SIGKILL)
        self.cluster.restart(self.victim, **CONFIG)

    def has_steady_planned(self):
        return "this node is now the planner" in self.steady.log.read_text()

    def hand_over_planning(self):
        """Kills the planner's plugin until the other node has taken over."""
        while not wait_for(self.has_steady_planned, 10):
            self.kill_plugin()

    def kill_leader(self):
        self.cluster.kill_leader()

    def entries(self, action):
        found = (e for client in self.cluster.clients for e in self.cluster.history(client, action))
        return {entry.evidence["allocation"]: entry for entry in found}

    def check(self):
        runs = self.runs()
        for at in (run.began for run in runs.values()):
            own = [
                r
                for r in runs.values()
                if self.jobs[r.job].team == "red" and r.began <= at < r.ended
            ]
            assert sum(CARDS[self.jobs[run.job].size] for run in own) <= LIMIT + 1e-6, own
        for one, other in combinations(runs.values(), 2):
            is_at_once = max(one.began, other.began) < min(one.ended, other.ended)
            assert not (is_at_once and one.device == other.device), (one, other)
        done = Counter((run.job, run.index) for run in runs.values() if run.ending == "done")
        assert set(done.values()) <= {1}, done.most_common(1)

    def check_stops(self):
        """Returns how many stops there were on each ground."""
        runs, stops, grounds = self.runs(), self.entries("stop"), Counter()
        for name, run in runs.items():
            own = self.jobs[run.job]
            if run.ending != "stopped" or run.ended >= own.ended_at:
                continue
            assert name in stops, f"{run} was stopped, with nothing in the history"
            reason = stops[name].reason
            assert own.meta.get("gpu_movable") != "false", (run, reason)
            if reason.startswith("moved"):
                others = (r for r in runs.values() if r.job == run.job and r is not run)
                is_up = any(each.began < run.ended < each.ended for each in others)
                assert own.is_service and (is_up or own.meta.get("gpu_movable")), (run, reason)
                grounds["move"] += 1
                continue
            assert run.ended - run.began >= MIN_RUN_TIME - 1, (run, reason)
            if found := re.search(r"which has priority (\d+)", reason):
                assert int(found[1]) >= own.priority + 10, (run, reason)
                grounds["priority"] += 1
            else:
                assert "more than its share" in reason, (run, reason)
                grounds["share"] += 1
        return grounds

    def start_gaps(self):
        """For each job that needs all its parts, the seconds between their first starts."""
        starts = {}
        for run in sorted(self.runs().values(), key=lambda run: run.began):
            if "gpu_all_or_nothing" in self.jobs[run.job].meta:
                starts.setdefault(run.job, {}).setdefault(run.index, run.began)
        return sorted(round(max(each.values()) - min(each.values())) for each in starts.values())

    def finish(self):
        for name in self.services():
            self.end(name)
        while left := self.unfinished():
            print("Waiting for", *left, flush=True)
            count = len(self.runs())
            try:
                wait_until(
                    "progress", lambda n=count: len(self.runs()) > n or not self.unfinished(), 420
                )
            except Exception:
                print(self.cluster.command(self.steady, "queue", status=None).stdout)
                raise


def soak(cluster, chance, seconds):
    story, kills, samples = Soak(cluster, chance), Counter(), []
    plugin, start = cluster.plugin_pid(story.steady), time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        if elapsed > seconds / 4 and not story.has_steady_planned():
            story.hand_over_planning()
        if len(story.unfinished()) < MOST_OPEN:
            story.submit()
        if chance.random() < 0.06:
            kill = chance.choice(["kill_plugin", "kill_plugin", "kill_agent", "kill_leader"])
            print(f"{elapsed:5.0f} s  {kill}", flush=True)
            getattr(story, kill)()
            kills[kill] += 1
        story.check()
        if chance.random() < 0.05:  # the plugin is sent every ended allocation that Nomad keeps
            cluster.collect_garbage()
        if story.has_steady_planned():  # which takes memory of its own
            samples.append((elapsed, *footprint(plugin)))
        time.sleep(chance.uniform(2, 8))
    story.finish()
    story.check()
    print(f"{len(story.jobs)} jobs, {len(story.runs())} runs; {dict(kills)}")
    print("Stops, all due:", dict(story.check_stops()))
    print("Seconds between the starts of a job's parts:", *story.start_gaps())
    for action in ("turned-away", "eviction-declined"):
        print(f"{action}: {len(story.entries(action))}")
    for entry in story.entries("eviction-declined").values():
        print(f"  {entry.reason}")
    began = samples[0][0]
    print(f"The plugin that is never killed has planned from {began:.0f} s on. Since then:")
    report_leaks([((at - began) / (seconds - began), *rest) for at, *rest in samples])


if __name__ == "__main__":
    main(soak, __doc__)
