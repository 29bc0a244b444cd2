"""One client agent and its servers, which have what a test says and schedule nothing."""

import time
from dataclasses import replace

from nomad_gpu.nomad.node import NomadNode
from support.stand_in import answers
from support.stand_in.routes import Refusal, Routes
from support.stand_in.variables import StoredVariables

_AMOUNTS = {"Cpu": {"CpuShares": 100_000}, "Memory": {"MemoryMB": 10**6}, "Disk": {"DiskMB": 10**6}}


class NomadStandIn(Routes):
    """A test sets and reads the attributes, and adds any other route with `serve`.

    `node` is a real NomadNode of this agent. A stop only marks its allocation as moved: the test
    plays the scheduler and the client, by changing `running`.
    """

    VIEW = "GET /v1/node/node"
    ALLOCATIONS = "GET /v1/node/node/allocations"
    STATUS = "GET /v1/allocations"
    STOP = "POST /v1/allocation/*/stop"
    DRAIN = "POST /v1/node/node/drain"
    ELIGIBILITY = "POST /v1/node/node/eligibility"
    SET_META = "POST /v1/client/metadata"

    def __init__(self):
        super().__init__()
        self.running = []  # our `Allocation`s, ended or not. One that names no node is on this one
        self.offered = frozenset()  # the grants that are in service
        self.withdrawn = {}  # the other grants, each with its reason
        self.counts = {}  # of a job's groups, by its id, if not as many as it has in `running`
        self.deployments = {}  # the status of a job's deployment, by its id, if it has one
        self.draining, self.eligible, self.last_drain = False, True, None
        self.metadata = {}
        self.stopped, self.drains = [], []  # allocations' ids, and the messages of node drains
        self.variables = StoredVariables(self)
        for route, answer in {
            "GET /v1/agent/self": self._agent,
            "GET /v1/acl/token/self": {"AccessorID": "acls-disabled"},
            "GET /v1/nodes": lambda request: [self._node(request)],
            "GET /v1/evaluations": [],
            "GET /v1/namespaces": [{"Name": "default"}],
            self.VIEW: self._node,
            self.ALLOCATIONS: self._node_allocations,
            self.STATUS: self._allocations,
            self.STOP: self._stop,
            self.DRAIN: self._drain,
            self.ELIGIBILITY: self._set_eligibility,
            "GET /v1/client/metadata": lambda request: {"Meta": self.metadata},
            self.SET_META: self._set_meta,
            "GET /v1/job/*": lambda request, job: self._job(job),
            "GET /v1/job/*/versions": lambda request, job: {"Versions": [self._job(job)]},
            "GET /v1/job/*/allocations": self._job_allocations,
            "GET /v1/job/*/deployments": self._deployments,
        }.items():
            self.serve(route, answer)
        self.node = NomadNode(self.http)
        self.node.view()  # which sets its clock, as to prove it does
        self.requests.clear()

    def change(self, allocation_id, **state):
        """Gives one allocation new values, such as `alive=False`."""
        self.running = [replace(a, **state) if a.id == allocation_id else a for a in self.running]

    def _placed(self):
        return [each if each.node else replace(each, node="node") for each in self.running]

    def _here(self):
        return [each for each in self._placed() if each.node == "node"]

    def _agent(self, request):
        client = {"node_id": "node", "num_allocations": str(len(self._here()))}
        return {"config": {"Version": {"Version": "1.11.3"}}, "stats": {"client": client}}

    def _node(self, request):
        devices = answers.offered_devices(dict.fromkeys(self.offered, "") | self.withdrawn)
        return {
            "ID": "node",
            "Name": "node",
            "Datacenter": "dc1",
            "Status": "ready",
            "Drivers": {"raw_exec": {"Healthy": True}},
            "Drain": self.draining,
            "SchedulingEligibility": "eligible" if self.eligible else "ineligible",
            "NodeResources": {"Devices": devices, **_AMOUNTS},
            "DrainStrategy": {"Deadline": 0} if self.draining else None,
            "LastDrain": self.last_drain,
            "StatusUpdatedAt": int(time.time()),
        }

    def _node_allocations(self, request):
        return [
            answers.with_resources(each) | {"Job": self._job(each.job)} for each in self._here()
        ]

    def _allocations(self, request):
        """The only filter that it follows is the one for live allocations."""
        found, prefix = self._placed(), request.query.get("prefix", "")
        if "ClientStatus" in request.query.get("filter", ""):
            found = [each for each in found if each.alive]
        form = answers.with_resources if "resources" in request.query else answers.listed
        # Real ids are all as long as each other, so a whole one is the prefix of no other.
        return [form(each) for each in found if prefix in ("", each.id)]

    def _job(self, job):
        if not (members := [each for each in self.running if each.job == job]):
            raise Refusal(404, "job not found")

        def count(group):
            return self.counts.get(job, sum(each.group == group for each in members))

        return answers.job_of(members, count)

    def _job_allocations(self, request, job):
        return [answers.listed(each) for each in self._placed() if each.job == job]

    def _deployments(self, request, job):
        if job not in self.deployments:
            return []
        names = {"ID": "1234abcd-0000", "Namespace": request.query["namespace"]}
        return [names | {"JobVersion": 0, "CreateIndex": 1, "Status": self.deployments[job]}]

    def _stop(self, request, allocation_id):
        if all(each.id != allocation_id for each in self.running):
            raise Refusal(404, "alloc not found")
        self.stopped.append(allocation_id)
        self.change(allocation_id, moved=True)

    def _drain(self, request):
        meta = request.body["Meta"]
        self.draining = request.body["DrainSpec"] is not None
        self.eligible = not self.draining and request.body["MarkEligible"]
        self.last_drain = {"Status": "draining" if self.draining else "canceled", "Meta": meta}
        if self.draining:
            self.drains.append(meta["message"])

    def _set_eligibility(self, request):
        self.eligible = request.body["Eligibility"] == "eligible"

    def _set_meta(self, request):
        merged = self.metadata | request.body["Meta"]
        self.metadata = {key: value for key, value in merged.items() if value is not None}
