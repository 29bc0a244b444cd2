"""Nomad servers that one test after another uses, each time with clients of its own.

A server is lent again only once it is seen to be empty. Any other is ended and replaced.
"""

import warnings
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

from nomad_gpu.errors import NomadGpuError
from nomad_gpu.sim.nomad.agent import wait_until
from support.cluster import TestCluster

_LISTS = ("jobs", "nodes", "allocations", "evaluations", "deployments", "vars", "namespaces")


class BorrowingCluster(TestCluster):
    """One test's clients, folder and processes, joined to the server of another cluster."""

    def __init__(self, lender):
        super().__init__(lender.nomad)
        self._unused_servers = self.servers
        self.servers, self.env = lender.servers, dict(lender.env)

    def close(self):
        """Ends everything but the lender's server."""
        self.servers = self._unused_servers
        super().close()


class SharedServers:
    """One worker's servers. A second is started only if the first is lent out, or was ended."""

    def __init__(self, nomad):
        self._nomad = nomad
        self._idle = []

    @contextmanager
    def cluster(self):
        """A cluster whose server is running and empty."""
        with ExitStack() as unless_empty:
            if self._idle:
                lender = unless_empty.enter_context(self._idle.pop())
            else:
                lender = unless_empty.enter_context(TestCluster(self._nomad))
                lender.start()
            with BorrowingCluster(lender) as cluster:
                yield cluster
            try:
                empty(lender.api)
            except NomadGpuError as error:
                warnings.warn(f"a shared Nomad server is replaced: {error}", stacklevel=1)
            else:
                unless_empty.pop_all()
                self._idle.append(lender)

    def close(self):
        while self._idle:
            self._idle.pop().close()


def contents(api):
    """What a server has that a new one does not, by the name of its list in the API."""
    found = {name: api.get(f"/v1/{name}", list, namespace="*") for name in _LISTS}
    found["namespaces"] = [each for each in found["namespaces"] if each["Name"] != "default"]
    return found


def empty(api):
    """Removes everything from a server whose clients have ended."""

    def is_empty():
        found = contents(api)
        if not any(found.values()):
            return True
        _remove(api, found)
        return False

    api.get("/v1/status/leader", str)  # raises at once if the server has ended
    wait_until("the server to be empty", is_empty, seconds=10)


def _remove(api, found):
    for job in found["jobs"]:
        path = f"/v1/job/{quote(job['ID'], safe='')}"
        api.write(path, method="DELETE", namespace=job["Namespace"], purge="true")
    for node in found["nodes"]:
        api.write(f"/v1/node/{node['ID']}/purge")
    for variable in found["vars"]:
        _remove_variable(api, f"/v1/var/{variable['Path']}", variable["Namespace"])
    api.write("/v1/system/gc", method="PUT")  # for allocations, evaluations and deployments
    for namespace in found["namespaces"]:
        api.write(f"/v1/namespace/{namespace['Name']}", method="DELETE")


def _remove_variable(api, path, namespace):
    if lock := api.get(path, dict, namespace=namespace).get("Lock"):
        body = {"Lock": {"ID": lock["ID"]}}
        api.write(path, body, "PUT", namespace=namespace, **{"lock-release": ""})
    api.write(path, method="DELETE", namespace=namespace)
