"""The requests to Nomad about this node and its allocations."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.drain_pace import Service
from nomad_gpu.core.offers.tasks import DeviceTask
from nomad_gpu.errors import ForbiddenError, NomadError, NotFoundError, Problem
from nomad_gpu.nomad.allocation_answer import AllocationAnswer, newest_task_with
from nomad_gpu.nomad.clock import ServersClock
from nomad_gpu.nomad.deployments import Deployments
from nomad_gpu.nomad.http import NomadHttp, Watched, any_server
from nomad_gpu.nomad.job_answer import GroupAnswer, JobAnswer
from nomad_gpu.nomad.jobs import job_path, read_spec
from nomad_gpu.nomad.node_answer import NodeAnswer
from nomad_gpu.nomad.releases import lost_batch_problem
from nomad_gpu.nomad.variables import Variables

_LOCK = "drain"  # a variable in the namespace of the job that is moved
DRAIN_MARK = "nomad-gpu"  # a key in the meta of node drains that we start


class NotProvenError(NomadError):
    """The agent that answered may be another machine's."""


class NomadNode:
    """The node behind the configured address, which prove() shows to be this machine.

    The leader answers, unless `stale` lets any server do so. No stop may rest on such an answer.
    """

    def __init__(self, http: NomadHttp) -> None:
        self.http = http
        agent = http.get("/v1/agent/self", dict[str, Any])
        node_id = agent.get("stats", {}).get("client", {}).get("node_id")
        if not node_id:
            raise NotProvenError(
                f"the agent at {http.address} is not a client",
                fix="set nomad.address to this node's own",
            )
        self.id: str = node_id
        self.name = ""  # until prove() has asked the servers
        config = agent.get("config", {})
        self.version: str = config.get("Version", {}).get("Version", "")
        self.lost_batch_problem = lost_batch_problem(self.version)
        usual_folder = Path(config.get("DataDir") or "/", "client")
        self._id_file = Path(config.get("Client", {}).get("StateDir") or usual_folder, "client-id")
        self._path = f"/v1/node/{quote(self.id, safe='')}"
        self.clock = ServersClock()  # it is close after the node's devices have changed

    def prove(self, uuids_here: Collection[str]) -> None:
        """Raises NotProvenError unless Nomad knows one of this machine's GPUs on the node."""
        node = self.view()
        self.name = node.Name
        grants = list(node.health())
        if not any(grant.uuid in uuids_here for grant in grants):
            grants += [grant for each in self.allocations() if each.alive for grant in each.grants]
        if any(grant.uuid in uuids_here for grant in grants):
            return
        with suppress(OSError):  # with no devices at all, there is nothing to stop either
            if not grants and self._id_file.read_text().strip() == self.id:
                return
        raise NotProvenError(
            f"the agent at {self.http.address} is node {node.Name}, which has none of this "
            "machine's GPUs",
            fix="set nomad.address to this node's own agent",
        )

    def view(self, stale: bool = False) -> NodeAnswer:
        """The node as the servers have it."""
        node = self.http.get(self._path, NodeAnswer, **any_server(stale))
        self.clock.note(node.StatusUpdatedAt)
        return node

    def allocations(self, stale: bool = False) -> list[Allocation]:
        """The node's allocations that have NVIDIA devices.

        The answer is large, since it has the whole job of every allocation on the node. Nomad
        silently omits namespaces that the token cannot read.
        """
        path = f"{self._path}/allocations"
        return _with_devices(self.http.get(path, list[AllocationAnswer], **any_server(stale)))

    def next_allocations(
        self, index: int, seconds: float, stale: bool
    ) -> Watched[list[Allocation]]:
        """The same, once they are newer than `index`, or after that long."""
        path = f"{self._path}/allocations"
        answer = self.http.watch(path, list[AllocationAnswer], index, seconds, **any_server(stale))
        return Watched(_with_devices(answer.value), answer.index, answer.size)

    def allocation_count(self) -> int:
        """How many allocations the agent itself has, ended or not. It does not ask the servers."""
        agent = self.http.get("/v1/agent/self", dict[str, Any])
        return int(agent.get("stats", {}).get("client", {}).get("num_allocations", 0))

    def every_allocation(self) -> list[Allocation]:
        """The node's live allocations, with devices or without."""
        answers = self.http.get(f"{self._path}/allocations", list[AllocationAnswer])
        return [each for answer in answers if (each := answer.translated()).alive]

    def task_with(self, ids: Sequence[str]) -> DeviceTask | None:
        """The live task that has a device block with these ids."""
        answers = self.http.get(f"{self._path}/allocations", list[AllocationAnswer])
        return newest_task_with(ids, [a for a in answers if a.is_alive])

    def status_of(
        self, allocation_id: str, namespace: str, stale: bool = False
    ) -> Allocation | None:
        """One allocation, without its job or its devices. None once Nomad has forgotten it."""
        query = {"prefix": allocation_id, "namespace": namespace, **any_server(stale)}
        read = partial(self.http.get, "/v1/allocations", list[AllocationAnswer], **query)
        found = read(task_states="false")
        if found and found[0].ClientStatus == "failed":  # only its tasks say whether it has ended
            found = read()
        if found:
            return found[0].translated()
        return self.status_of(allocation_id, namespace) if stale else None  # a follower may lag

    def group_of(self, allocation: Allocation, stale: bool = False) -> list[Allocation]:
        """Every allocation of the same task group, on any node."""
        return [each for each in self.job_of(allocation, stale) if each.group == allocation.group]

    def job_of(self, allocation: Allocation, stale: bool = False) -> list[Allocation]:
        """Every allocation of the same job, on any node."""
        path = f"{job_path(allocation.job)}/allocations"
        answers = self.http.get(
            path, list[AllocationAnswer], namespace=allocation.namespace, **any_server(stale)
        )
        self.clock.note(max((each.ModifyTime for each in answers), default=0) / 1e9)
        return [each.translated() for each in answers]

    def settings_of(self, allocation: Allocation, stale: bool = False) -> GroupAnswer:
        """The allocation's task group as its job has it now, which may be newer than its own."""
        try:
            spec = read_spec(self.http, allocation.namespace, allocation.job, stale)
        except NotFoundError:
            return GroupAnswer(allocation.group)
        return msgspec.convert(spec, JobAnswer).group(allocation.group)

    def service_of(self, member: Allocation) -> Service:
        """The allocation's task group, as the leader has it."""
        return self.settings_of(member).service(self.group_of(member))

    def deployment_problem(self, allocation: Allocation, stale: bool = False) -> Problem | None:
        """Why the allocation's replacement would get only one try at a place, if so."""
        if allocation.kind != "service":
            return None
        deployments = Deployments(self.http, allocation.namespace, allocation.job, stale)
        return deployments.problem(allocation.group)

    def stop(self, allocation: Allocation, skip_delay: bool = False) -> None:
        """Stop an allocation so that Nomad replaces it, with or without its `shutdown_delay`."""
        path = f"/v1/allocation/{quote(allocation.id, safe='')}/stop"
        no_delay = "true" if skip_delay else "false"
        self.http.write(path, namespace=allocation.namespace, no_shutdown_delay=no_delay)

    def signal(self, allocation: Allocation, name: str) -> bool:
        """Sends a signal to each task that the leader says is running. False if there is none."""
        query = {"prefix": allocation.id, "namespace": allocation.namespace}
        found = self.http.get("/v1/allocations", list[AllocationAnswer], **query)
        states = found[0].TaskStates or {} if found else {}
        running = [task for task, state in states.items() if state.State == "running"]
        for task in running:
            path = f"/v1/client/allocation/{quote(allocation.id, safe='')}/signal"
            self.http.write(path, {"Task": task, "Signal": name}, namespace=allocation.namespace)
        return bool(running)

    @contextmanager
    def turn_to_move(self, namespace: str) -> Iterator[bool]:
        """Takes the cluster's drain lock, and gives False while another node has it.

        The lock keeps two nodes from both counting a group's healthy allocations, and then both
        stopping one. A token that may not use the lock goes ahead without it.
        """
        variables, lock, is_our_turn = Variables(self.http, namespace), None, True
        with suppress(ForbiddenError):
            lock = variables.lock(_LOCK, claim=self.id, ttl=15)
            is_our_turn = lock is not None
        try:
            yield is_our_turn
        finally:
            with suppress(NomadError):  # it expires by itself
                if lock:
                    variables.unlock(_LOCK, lock)
                    variables.delete(_LOCK)

    def start_drain(self, reason: str) -> None:
        """Starts a node drain that has no deadline, and so stops no batch job."""
        meta = {"message": reason, DRAIN_MARK: "true"}
        self.http.write(f"{self._path}/drain", {"DrainSpec": {"Deadline": 0}, "Meta": meta})

    def cancel_drain(self, reason: str, make_eligible: bool) -> None:
        meta = {"message": reason, DRAIN_MARK: "true"}
        body = {"DrainSpec": None, "MarkEligible": make_eligible, "Meta": meta}
        self.http.write(f"{self._path}/drain", body)

    def make_eligible(self) -> None:
        self.http.write(f"{self._path}/eligibility", {"Eligibility": "eligible"})

    def meta(self) -> dict[str, str]:
        answer = self.http.get("/v1/client/metadata", dict[str, Any], node_id=self.id)
        return answer.get("Meta") or {}

    def set_meta(self, values: Mapping[str, str | None]) -> None:
        self.http.write("/v1/client/metadata", {"Meta": values}, node_id=self.id)


def _with_devices(answers: list[AllocationAnswer]) -> list[Allocation]:
    allocations = (answer.translated() for answer in answers)
    return sorted((each for each in allocations if each.grants), key=str)
