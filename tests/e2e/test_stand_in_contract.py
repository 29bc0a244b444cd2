"""The unit tests' stand-in for Nomad answers as a real agent does: each check runs on both."""

import pytest
from support.cluster import KEEPS_BATCH_JOBS, device, job, only, release_in
from support.stand_in import NomadStandIn

from nomad_gpu.cluster.scheduling.forecast import Destination
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.acl import require_every_namespace
from nomad_gpu.nomad.cluster import read_gpu_nodes
from nomad_gpu.nomad.node import DRAIN_MARK, NomadNode
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.token import lifetime
from nomad_gpu.nomad.variables import ListedVariable, Variables
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.workflows.cluster.forecaster import Forecaster

UNKNOWN = "00000000-0000-0000-0000-000000000000"


class Real:
    """A node with three L4s, of which the last is cordoned."""

    def __init__(self, cluster):
        self._cluster, client = cluster, cluster.node("l4", "l4", "l4")
        self.gpus = [Grant("gpu", "NVIDIA L4", client.gpus.uuid(n)) for n in range(3)]
        cluster.command(client, "cordon", "2", "--reason", "a loose fan")
        cluster.wait_for_healthy(client, [each.id for each in self.gpus[:2]])
        self.node = NomadNode(cluster.api_of(client))

    def run(self, name, kind, gpu):
        """The job asks for any GPU, and that must be the only free one."""
        self._cluster.run(job(name, device(), Type=kind))

    def run_with_a_failed_deployment(self, name, gpu):
        update = {"MaxParallel": 1, "HealthCheck": "manual"}
        self._cluster.run(job(name, device(only(gpu.id)), group={"Update": update}))
        deployment = self._cluster.api.get(f"/v1/job/{name}/deployment", dict)
        self._cluster.api.write(f"/v1/deployment/fail/{deployment['ID']}")

    def end(self, allocation):
        self._cluster.stop(allocation.job)


class Pretended:
    """The same node, on the stand-in."""

    def __init__(self):
        self._nomad = nomad = NomadStandIn()
        self.gpus = [Grant("gpu", "NVIDIA L4", f"GPU-{n}") for n in range(3)]
        nomad.offered, nomad.withdrawn = self.gpus[:2], {self.gpus[2]: "a loose fan"}
        self.node = nomad.node

    def run(self, name, kind, gpu):
        names = f"id-of-{name}", "default", name, "main", f"{name}.main[0]"
        self._nomad.running.append(Allocation(*names, kind, (gpu,), exit_seconds=5))

    def run_with_a_failed_deployment(self, name, gpu):
        self.run(name, "service", gpu)
        self._nomad.deployments[name] = "failed"

    def end(self, allocation):
        self._nomad.change(allocation.id, alive=False, wanted=False)


@pytest.fixture(params=["stand-in", "real"])
def agent(request):
    return Real(request.getfixturevalue("cluster")) if request.param == "real" else Pretended()


@pytest.fixture(params=["stand-in", "real"])
def http(request):
    return (
        request.getfixturevalue("cluster").api if request.param == "real" else NomadStandIn().http
    )


def allocation_of(node, name):
    (found,) = (each for each in node.allocations() if each.job == name)
    return found


def test_a_node_and_its_allocations(agent):
    """One client serves all of these, in this order."""
    check_devices(agent)
    check_meta(agent.node)
    check_allocations(agent)
    check_the_cluster_s_lists(agent)
    check_node_drain(agent.node)
    check_stop(agent)


def check_devices(agent):
    view, (first, second, cordoned) = agent.node.view(), agent.gpus
    agent.node.prove([first.id])
    assert view.health() == {first: True, second: True, cordoned: False}
    assert view.reasons()[first.id] == [""]
    assert "a loose fan" in view.reasons()[cordoned.id][0]
    keeps_batch_jobs = release_in(agent.node.version) >= KEEPS_BATCH_JOBS
    assert (agent.node.lost_batch_problem is None) == keeps_batch_jobs


def check_meta(node):
    node.set_meta({"kept": "1", "dropped": "2"})
    node.set_meta({"dropped": None, "added": "3"})
    assert [node.meta().get(key) for key in ("kept", "dropped", "added")] == ["1", None, "3"]


def check_allocations(agent):
    node, (first, second, _) = agent.node, agent.gpus
    agent.run_with_a_failed_deployment("web", second)
    agent.run("train", "batch", first)
    train, web = allocation_of(node, "train"), allocation_of(node, "web")
    assert (train.name, train.kind, train.node) == ("train.main[0]", "batch", node.id)
    assert (train.grants, train.exit_seconds, train.newcomer) == ((first,), 5, None)
    assert (train.stoppable, list(train.reserved_after)) == (True, [first.id])
    assert node.allocation_count() == len(node.every_allocation()) == 2

    status = node.status_of(train.id, "default")
    assert (status.kind, status.grants, status.stoppable) == ("batch", (), True)
    assert node.status_of(UNKNOWN, "default", stale=True) is None
    assert [each.id for each in node.group_of(web)] == [web.id]
    assert node.settings_of(web).Count == 1
    assert node.deployment_problem(web).cause.endswith("has failed")

    agent.end(web)
    wait_until("web to end", lambda: not allocation_of(node, "web").alive)
    assert not node.status_of(web.id, "default").wanted
    assert [each.id for each in node.every_allocation()] == [train.id]


def check_the_cluster_s_lists(agent):
    node, (first, second, _) = agent.node, agent.gpus
    train = allocation_of(node, "train")
    (listed,) = read_gpu_nodes(node.http)
    assert (listed.id, listed.closed, listed.drivers) == (node.id, "", {"raw_exec"})
    assert [(each.id, each.grants) for each in listed.allocations] == [(train.id, (first,))]
    assert QueueReader(node.http).read() == []

    def destination(*leaving):
        return Forecaster(node, [each.id for each in leaving]).look([train])[train.id].destination

    assert destination(first) is Destination.ELSEWHERE
    assert destination(first, second) is Destination.NOWHERE


def check_node_drain(node):
    def state():
        view = node.view()
        assert view.LastDrain.Meta[DRAIN_MARK] == "true"
        return view.DrainStrategy is not None, view.SchedulingEligibility, view.LastDrain.Status

    assert node.view().LastDrain is None
    node.start_drain("why")  # the batch job keeps it from finishing
    assert state() == (True, "ineligible", "draining")
    node.cancel_drain("why", make_eligible=False)
    assert state() == (False, "ineligible", "canceled")
    node.make_eligible()
    assert state() == (False, "eligible", "canceled")


def check_stop(agent):
    node, train = agent.node, allocation_of(agent.node, "train")
    with node.turn_to_move("default") as is_ours, node.turn_to_move("default") as is_theirs:
        assert (is_ours, is_theirs) == (True, False)
    with node.turn_to_move("default") as is_ours:
        assert is_ours
    node.stop(train)
    assert node.status_of(train.id, "default").moved
    with pytest.raises(NomadError) as unknown:
        node.stop(Allocation(UNKNOWN, "default", "j", "g", "n"))
    assert unknown.value.status == 404


def test_without_acls_everything_is_visible_for_ever(http):
    require_every_namespace(http)
    assert lifetime(http) is None
    assert http.get("/v1/job/none/deployments", list, namespace="default") == []
    assert http.get("/v1/job/none/allocations", list, namespace="default") == []


def test_variables_are_written_listed_by_the_page_and_deleted(http):
    variables = Variables(http)
    assert variables.read("a/1") is None
    for path in ("a/3", "a/1", "b/1", "a/2"):
        variables.write(path, path)
    first = variables.read("a/1")
    variables.create("a/1", "not again")
    assert variables.read("a/1") == first
    variables.write("a/1", "again")
    later = variables.watch("a/1", first.index, 60)
    assert (first.json, later.json) == (b'"a/1"', b'"again"')
    assert first.index < later.index == variables.under("a/")["1"].ModifyIndex
    assert first.written_at <= later.written_at <= variables.leaders_time("spare")

    paged = http.each("/v1/vars", ListedVariable, 2, prefix="nomad-gpu/a/")
    assert [each.Path[-1] for each in paged] == ["1", "2", "3"]
    variables.delete("a/2")
    variables.delete("a/2")
    assert list(variables.under("")) == ["a/1", "a/3", "b/1"]


def test_a_lock_has_one_holder(http):
    variables = Variables(http)
    assert not variables.renew("lock", UNKNOWN)
    lock = variables.lock("lock", "first")
    assert variables.lock("lock", "second") is None
    assert (variables.renew("lock", lock), variables.renew("lock", UNKNOWN)) == (True, False)
    variables.unlock("lock", UNKNOWN)
    held = variables.read("lock")
    variables.unlock("lock", lock)
    released = variables.read("lock")
    assert (released.json, released.index > held.index) == (b'"first"', True)
    assert not variables.renew("lock", lock)
    assert variables.lock("lock", "second") not in (None, lock)
