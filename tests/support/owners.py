"""The soak's users: their jobs finish, fail, are scaled and are purged, and they keep accounts.

Each task writes what becomes of it in a file of its own, which outlasts a purge and Nomad's garbage
collection. So the accounts rest on what really ran, and not on what Nomad remembers.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store
from support.cluster import device, granted, job, quick, rule
from support.on_demand import H100, sized
from support.processes import is_running

ON_H100 = {"LTarget": "${device.attr.model}", "Operand": "=", "RTarget": H100}
_INSTANCE = partial(device, ON_H100, name="nvidia/gpu-mig")
SMALL = [
    _INSTANCE(rule("mig_profile", "=", "1g.10gb")),
    _INSTANCE(rule("mig_profile", "=", "2g.20gb")),
    _INSTANCE(rule("memory", ">=", "9 GiB")),
    sized("10GB"),
    sized("10GB@sweep"),
    sized("6GB", rule("isolation", "=", "none")),
    sized("8GB", rule("isolation", "=", "none")),
]
ANY_SIZE = [
    *SMALL,
    _INSTANCE(rule("mig_profile", "=", "3g.40gb")),
    _INSTANCE(rule("memory", ">=", "19 GiB")),
    *map(sized, ["20GB", "40GB", "80GB", "gpu@train"]),
    device(ON_H100, name="nvidia/gpu-memory", count=2),
    device(ON_H100),
    device(ON_H100, rule("mig", "=", "false"), name="nvidia/gpu-shared"),
    device(ON_H100, rule("mig_profile", "=", "3g.40gb"), name="nvidia/gpu-shared"),
]
TURNED_AWAY, RETRY = "turned-away", "retry"  # actions in a node's history

_PREFIX = "owned-"
_MOST_WAITING, _MOST_SCALED, _LARGEST_COUNT = 6, 2, 3
_EXPLAINED_WITHIN = 60.0  # Nomad can show what a plugin did before its history does
_LONGEST_STANDSTILL = 420.0  # the planner may have backed off from a job, twice
_SHOWN_EVERY = 45.0  # during a standstill
# No restart in place, so that a failure is one for the scheduler, with its default policy.
_NO_RESTART = {"RestartPolicy": {"Attempts": 0, "Mode": "fail"}}


@dataclass
class Owned:
    """One job. It is to finish unless it is `endless`."""

    name: str
    endless: bool
    count: int = 1  # 0 once its owner has ended it
    # When its count was lowered, and to what. The allocations from that index on may be killed.
    cuts: list[tuple[float, int]] = field(default_factory=list)

    def set_count(self, count):
        if count < self.count:
            self.cuts.append((time.time(), count))
        self.count = count

    def was_cut(self, index, since):
        return any(at >= since and count <= index for at, count in self.cuts)


@dataclass(frozen=True)
class Run:
    """What the task of one allocation wrote."""

    job: str
    index: int
    pid: int  # of its latest start
    started_at: float
    starts: int
    ending: str  # "done", "failed", or nothing
    began_again_at: float = 0.0  # if that was after it had ended by itself


def read_run(path):
    """None if the task has yet to write its first line."""
    lines = [line.split() for line in path.read_text().split("\n")[:-1]]
    starts = [line for line in lines if line[0] == "started"]
    if not starts:
        return None
    (_, name, index, _, at), pid = starts[0], starts[-1][3]
    ending = "" if lines[-1] in starts else lines[-1][0]
    again_at = float(starts[1][-1]) if len(starts) == 2 and lines[1] not in starts else 0.0
    return Run(name, int(index), int(pid), float(at), len(starts), ending, again_at)


class Owners:
    """The jobs on the cards that follow the queue. `subjects` are the soak's nodes."""

    def __init__(self, cluster, chance, subjects):
        self._cluster, self._chance = cluster, chance
        self._subjects = {each.node.node_id: each for each in subjects}
        self._folder = cluster.folder / "runs"
        self._folder.mkdir()
        self._jobs = {}
        self._allocations = {}  # each as it was last seen, by its id
        self._entries = {TURNED_AWAY: {}, RETRY: {}}  # by the allocation's id
        self._unexplained_since = {}
        self._failed_in_kills = {}  # the job's name, by the allocation's id
        self._acts = Counter()

    def act(self):
        """One round of what users do."""
        jobs = self._cluster.api.get("/v1/jobs", list, prefix=_PREFIX)
        for _ in range(_MOST_WAITING - sum(map(_is_queued, jobs))):
            self._submit_batch(fails=self._chance.random() < 0.4)
        endless = [each for each in self._jobs.values() if each.endless and each.count]
        luck = self._chance.random()
        if len(endless) < _MOST_SCALED:
            self._submit_endless()
        elif luck < 0.3:
            self._scale(self._chance.choice(endless))
        elif luck < 0.35:
            self._purge(self._chance.choice(endless))
        elif luck < 0.45 and (owed := self._owed()):
            self._purge(self._chance.choice(owed))

    def _submit_batch(self, fails):
        name, work = self._next_name(), f"sleep {self._chance.randint(2, 30)}"
        if fails:  # only its first run
            first = f"mkdir {self._folder}/{name}.failed 2>/dev/null"
            work += f"; if {first}; then echo failed >> $log; exit 1; fi"
        self._submit(Owned(name, endless=False), ANY_SIZE, f"{work}; echo done >> $log", "batch")

    def _submit_endless(self):
        kind = self._chance.choice(["batch", "service"])
        self._submit(Owned(self._next_name(), endless=True), SMALL, "exec sleep 86400", kind)

    def _next_name(self):
        return f"{_PREFIX}{len(self._jobs)}"

    def _submit(self, owned, sizes, work, kind):
        # Without braces, or Nomad would fill the variables in itself.
        script = f"log={self._folder}/$NOMAD_ALLOC_ID; "
        script += f"echo started {owned.name} $NOMAD_ALLOC_INDEX $$ "
        script += f"$(date +%s.%N) >> $log; {work}"
        group = _NO_RESTART | (quick() if kind == "service" else {})
        wants = self._chance.choice(sizes)
        self._jobs[owned.name] = owned
        self._cluster.submit(job(owned.name, wants, script=script, group=group, Type=kind))

    def _scale(self, owned):
        """Not under a cordon, where Nomad itself turns any update into a restart."""
        self._note_allocations()
        own = [each for each in self._allocations.values() if each["JobID"] == owned.name]
        live = [each for each in own if each["ClientStatus"] in ("pending", "running")]
        if any(self._subjects[each["NodeID"]].is_cordoned(granted(each)[0]) for each in live):
            return
        count = self._chance.choice([n for n in range(1, _LARGEST_COUNT + 1) if n != owned.count])
        self._acts["scaled up" if count > owned.count else "scaled down"] += 1
        owned.set_count(count)
        body, api = {"Count": count, "Target": {"Group": "main"}}, self._cluster.api
        answer = wait_until("the scaling", lambda: api.write(f"/v1/job/{owned.name}/scale", body))
        path = f"/v1/evaluation/{answer['EvalID']}"
        wait_until("its evaluation", lambda: api.get(path, dict)["Status"] != "pending")

    def _purge(self, owned):
        self._note_allocations()
        self._acts["purged"] += 1
        owned.set_count(0)
        self._cluster.stop(owned.name, purge=True)

    def _runs(self):
        """By the allocation's id."""
        runs = {path.name: read_run(path) for path in self._folder.iterdir() if path.is_file()}
        return {id_: run for id_, run in runs.items() if run}

    def _owed(self):
        """The jobs that have yet to finish, and have not used up their one retry."""
        runs = self._runs().values()
        done = {run.job for run in runs if run.ending == "done"}
        failures = Counter(run.job for run in runs if run.ending == "failed")
        failures.update(self._failed_in_kills.values())
        left = [each for each in self._jobs.values() if each.count and not each.endless]
        return [each for each in left if each.name not in done and failures[each.name] <= 1]

    def has_dead_job_that_is_owed_a_run(self):
        """Nomad's garbage collection would take such a job, and its retry with it."""
        jobs = self._cluster.api.get("/v1/jobs", list, prefix=_PREFIX)
        dead = {each["ID"] for each in jobs if each["Status"] == "dead"}
        return any(each.name in dead for each in self._owed())

    def _note_allocations(self):
        for each in self._cluster.api.get("/v1/allocations", list, resources="true"):
            if each["JobID"] in self._jobs:
                self._allocations[each["ID"]] = each

    def check(self, grace=_EXPLAINED_WITHIN):
        """Nothing has been restarted, killed, failed or stopped but by its owner's will."""
        self._note_allocations()
        for client in self._cluster.clients:
            for entry in Store(client.folder / "state").history.entries():
                if entry.action in self._entries:
                    self._entries[entry.action][entry.evidence["allocation"]] = entry
        gone = {id_ for id_, run in self._runs().items() if not is_running(run.pid)}
        runs = self._runs()  # again, for the last words of those that have only just gone
        for id_, run in runs.items():
            is_excused = self._was_node_killed(id_, run.started_at)  # before Nomad noted the start
            is_excused |= self._was_node_killed(id_, run.began_again_at)  # or the end
            assert run.starts == 1 or is_excused, f"{id_} was restarted: {self._story_of(id_)}"
            assert id_ not in self._entries[TURNED_AWAY], f"{id_} ran, and was turned away: {run}"
            if id_ in gone and not run.ending:
                assert self._was_cut(id_, run.job, run.index), f"{id_} was killed: {run}"
        finished = Counter(run.job for run in runs.values() if run.ending == "done")
        assert set(finished.values()) <= {1}, f"a job ran twice: {finished.most_common(1)}"
        for id_, each in self._allocations.items():
            if id_ not in runs and self._has_failed_in_a_kill(each):
                self._failed_in_kills[id_] = each["JobID"]
            elif doubt := self._doubt_about(each, runs.get(id_)):
                since = self._unexplained_since.setdefault(id_, time.monotonic())
                assert time.monotonic() < since + grace, f"{id_} {doubt}: {each}"

    def _story_of(self, id_):
        """What an allocation's task wrote, and Nomad's events for it."""
        states = self._allocations.get(id_, {}).get("TaskStates") or {}
        events = [
            (e["Time"] / 1e9, e["DisplayMessage"]) for s in states.values() for e in s["Events"]
        ]
        return f"{(self._folder / id_).read_text()!r}, {events}"

    def _was_cut(self, id_, name, index):
        """Whether its owner has scaled an allocation away, or purged it, since it was placed."""
        placed_at = self._allocations.get(id_, {}).get("CreateTime", 0) / 1e9
        return self._jobs[name].was_cut(index, since=placed_at - 5)  # a scheduler may be under way

    def _was_node_killed(self, id_, at):
        """Whether the soak had the allocation's plugin or agent down at that time."""
        allocation = self._allocations.get(id_)
        return bool(allocation) and self._subjects[allocation["NodeID"]].was_down(at)

    def _has_failed_in_a_kill(self, allocation):
        """Nomad fails a task that is about to start while there is no plugin to reserve with."""
        if allocation["ClientStatus"] != "failed" or allocation["ID"] in self._entries[TURNED_AWAY]:
            return False
        events = allocation["TaskStates"]["main"]["Events"]
        times = [each["Time"] / 1e9 for each in events if each["Type"] == "Task hook failed"]
        return any(self._was_node_killed(allocation["ID"], at) for at in times)

    def _doubt_about(self, allocation, run):
        id_, has_failed_by_itself = allocation["ID"], run and run.ending == "failed"
        if id_ in self._entries[TURNED_AWAY]:
            return ""
        if id_ in self._entries[RETRY]:
            return "" if has_failed_by_itself else "was retried, though its task had not failed"
        if allocation["DesiredTransition"].get("Migrate"):
            return "was stopped, with nothing in the history"
        if allocation["ClientStatus"] in ("failed", "lost") and not has_failed_by_itself:
            is_excused = self._was_cut(id_, allocation["JobID"], _index_of(allocation))
            return "" if is_excused else "failed through no fault of its task"
        return ""

    def finish(self):
        """Waits until every job has had the runs that it is owed. No GPU may be cordoned."""
        endless = [each for each in self._jobs.values() if each.endless and each.count]

        def below_their_counts():
            live = Counter(run.job for run in self._runs().values() if is_running(run.pid))
            return [each.name for each in endless if live[each.name] < each.count]

        self._await_none("are below their counts", below_their_counts)
        for each in endless:
            each.set_count(0)
            self._cluster.stop(each.name)
        self._await_none("never finished", lambda: [each.name for each in self._owed()])
        self.check(grace=0)
        self._check_that_the_turned_away_ran()

    def _await_none(self, complaint, names):
        """Waits for as long as tasks keep starting."""
        started, latest_start, shown_at = 0, time.monotonic(), 0.0
        while left := names():
            self.check()
            now = time.monotonic()
            if (count := len(self._runs())) > started:
                started, latest_start = count, now
            if now > max(latest_start, shown_at) + _SHOWN_EVERY:
                self._show(left)
                shown_at = now
            assert now < latest_start + _LONGEST_STANDSTILL, f"{left} {complaint}"
            time.sleep(1)

    def _show(self, names):
        """Prints why those jobs wait. One that is dead has lost its retry."""
        jobs = self._cluster.api.get("/v1/jobs", list, prefix=_PREFIX)
        print("Waiting for", {each["ID"]: each["Status"] for each in jobs if each["ID"] in names})
        queue = self._cluster.command(self._cluster.clients[-1], "queue", status=None)
        print(queue.stdout + queue.stderr, flush=True)

    def _check_that_the_turned_away_ran(self):
        runs = self._runs().values()
        for id_ in self._entries[TURNED_AWAY].keys() & self._allocations.keys():
            allocation = self._allocations[id_]  # one that was never seen has been purged
            name, index = allocation["JobID"], _index_of(allocation)
            later = [run for run in runs if run.started_at > allocation["CreateTime"] / 1e9]
            has_run = any((run.job, run.index) == (name, index) for run in later)
            is_excused = self._was_cut(id_, name, index) or name in self._failed_in_kills.values()
            assert has_run or is_excused, f"{name} never ran after {id_}"

    def summary(self):
        endings = Counter(run.ending for run in self._runs().values())
        counts = {"finished": endings["done"], "failed once": endings["failed"], **self._acts}
        counts["could not start during a kill"] = len(self._failed_in_kills)
        counts |= {action: len(entries) for action, entries in self._entries.items()}
        return f"{len(self._jobs)} jobs on demand; " + ", ".join(
            f"{k}: {n}" for k, n in counts.items()
        )


def _is_queued(listed_job):
    return listed_job["JobSummary"]["Summary"]["main"]["Queued"] > 0 and not listed_job["Stop"]


def _index_of(allocation):
    return int(allocation["Name"].rpartition("[")[2].removesuffix("]"))
