"""What we ask of Nomad about this node and its allocations."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.responses import AllocationAnswer, NodeAnswer

_LOCK = "/v1/var/nomad-gpu/drain"
DRAIN_MARK = "nomad-gpu"  # a key in the meta of node drains that we start


class NotProvenError(NomadError):
    """The agent that answered may be another machine's."""


class NomadNode:
    """The node behind the configured address, which prove() shows to be this machine."""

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
        self._id_file = Path(agent.get("config", {}).get("DataDir") or "/", "client/client-id")
        self._path = f"/v1/node/{quote(self.id, safe='')}"

    def prove(self, uuids_here: Collection[str]) -> None:
        """Raises NotProvenError unless Nomad knows one of this machine's GPUs on the node."""
        node = self.view()
        grants = [*node.health(), *(g for a in self.allocations() if a.alive for g in a.grants)]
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

    def view(self) -> NodeAnswer:
        """The node as the servers have it."""
        return self.http.get(self._path, NodeAnswer)

    def allocations(self) -> list[Allocation]:
        """The node's allocations that have NVIDIA devices.

        Nomad silently omits namespaces that the token cannot read.
        """
        return _with_devices(self.http.get(f"{self._path}/allocations", list[AllocationAnswer]))

    def next_allocations(self, index: int, seconds: float) -> tuple[list[Allocation], int]:
        path = f"{self._path}/allocations"
        answer = self.http.watch(path, list[AllocationAnswer], index, seconds)
        return _with_devices(answer.value), answer.index

    def group_of(self, allocation: Allocation) -> list[Allocation]:
        """Every allocation of the same task group, on any node."""
        path = f"/v1/job/{quote(allocation.job, safe='')}/allocations"
        answers = self.http.get(path, list[AllocationAnswer], namespace=allocation.namespace)
        return [each.translated() for each in answers if each.TaskGroup == allocation.group]

    def stop(self, allocation: Allocation) -> None:
        """Stop an allocation so that Nomad replaces it."""
        path = f"/v1/allocation/{quote(allocation.id, safe='')}/stop"
        self.http.write(path, namespace=allocation.namespace)

    @contextmanager
    def turn_to_move(self, namespace: str) -> Iterator[bool]:
        """Takes the cluster's drain lock, and gives False while another node has it.

        The lock keeps two nodes from both counting a group's healthy allocations, and then both
        stopping one. A token that may not use the lock goes ahead without it.
        """
        try:
            body = {"Lock": {"TTL": "15s", "LockDelay": "1s"}}
            lock = self.http.write(_LOCK, body, "PUT", namespace=namespace, **{"lock-acquire": ""})
        except NomadError as error:
            if error.status is None:
                raise
            lock = None
            is_our_turn = error.status == 403
        else:
            is_our_turn = bool(lock)
        try:
            yield is_our_turn
        finally:
            with suppress(NomadError):  # it expires by itself
                if lock:
                    body = {"Lock": {"ID": lock["Lock"]["ID"]}}
                    self.http.write(_LOCK, body, "PUT", namespace=namespace, **{"lock-release": ""})
                    self.http.write(_LOCK, None, "DELETE", namespace=namespace)

    def start_drain(self, seconds: float, reason: str) -> None:
        spec = {"Deadline": int(seconds * 1e9) or -1}  # to Nomad, 0 is never and -1 is now
        meta = {"message": reason, DRAIN_MARK: "true"}
        self.http.write(f"{self._path}/drain", {"DrainSpec": spec, "Meta": meta})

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
