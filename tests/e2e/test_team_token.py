"""A token with `policy user` gets true answers, and can read no other team's jobs."""

import json
import re
from contextlib import suppress

from support.cluster import device, job, rule
from support.on_demand import ON_DEMAND, batch
from support.processes import nomad_gpu
from support.secured import printed_block, token

from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.sim.nomad.agent import wait_until

ADVICE = "`nomad-gpu policy user NAMESPACE`"
AN_L4 = device(rule("model", "regexp", "L4"))
OURS, THEIRS = {"Namespace": "ml"}, {"Namespace": "secret"}


class Person:
    """Someone at a machine that has only a token."""

    def __init__(self, cluster, secret):
        self.env = cluster.env | {"NOMAD_TOKEN": secret}
        self.api = NomadHttp(NomadAccess(), self.env)
        self.has_read = ""

    def says(self, *arguments, **options):
        result = nomad_gpu(*arguments, env=self.env, **options)
        self.has_read += result.stdout + result.stderr
        return " ".join((result.stdout + result.stderr).split())

    def json(self, *arguments, **options):
        printed = nomad_gpu(*arguments, "--json", env=self.env, **options).stdout
        self.has_read += printed
        return json.loads(printed)

    def gpus_of(self, node):
        (row,) = self.json("nodes", "--node", node.name)["nodes"]
        return {state: row[state]["gpus"] for state in ("used", "free", "unknown")}

    def positions(self, *arguments):
        return {e["job"]: e["position"] for e in self.json("queue", *arguments)["waiting"]}

    def submit(self, spec):
        self.api.write("/v1/jobs", {"Job": spec}, namespace=spec["Namespace"])


def add_node(cluster, token_file, *models, **config):
    node = cluster.node(*models, start=False)
    access = printed_block(cluster, node, token_file)
    node.configure_plugin({"nomad": access, "remote_control": True, **config})
    cluster.start_client(node)
    return node


def all_that_is_shown(api, admin):
    """By request, what a token is shown of each thing that a management token can find."""
    lists = ["jobs", "allocations", "evaluations", "deployments", "vars", "services", "namespaces"]
    requests = [(f"/v1/{name}", space) for name in lists for space in ("*", "secret", "default")]
    for each in admin.get("/v1/vars", list, namespace="*"):
        requests.append((f"/v1/var/{each['Path']}", each["Namespace"]))
    for kind in ("job", "allocation", "evaluation"):
        for each in admin.get(f"/v1/{kind}s", list, namespace="*"):
            requests.append((f"/v1/{kind}/{each['ID']}", each["Namespace"]))
    shown = {"nodes": api.get("/v1/nodes", list, resources="true")}
    for node_id in (each["ID"] for each in shown["nodes"]):
        requests += [(f"/v1/node/{node_id}{rest}", "*") for rest in ("", "/allocations")]
        for path in ("/v1/client/stats", "/v1/client/metadata"):
            shown[f"{path} {node_id}"] = api.get(path, dict, node_id=node_id)
    for path, namespace in requests:
        with suppress(NomadError):
            shown[f"{path} {namespace}"] = api.get(path, object, namespace=namespace)
    return {request: json.dumps(answer) for request, answer in shown.items()}


def test_a_teams_token_gets_true_answers_and_no_other_teams_jobs(secured, tmp_path):
    cluster, token_file = secured, tmp_path / "token"
    cluster.api.write("/v1/namespace/ml", {"Name": "ml"})
    token_file.write_text(token(cluster, node=nomad_gpu("policy").stdout))
    user = Person(cluster, token(cluster, ml=nomad_gpu("policy", "user", "ml").stdout))
    viewer = Person(cluster, token(cluster, viewer=nomad_gpu("policy", "viewer").stdout))
    own_rights = 'namespace "ml" { policy = "write" }'
    ordinary = Person(cluster, token(cluster, own=own_rights))
    with_nodes = Person(cluster, token(cluster, own=own_rights, nodes='node { policy = "read" }'))

    # Plain GPUs, and so no planner.
    plain = add_node(cluster, token_file, "l4", "l4")
    memory_mb = cluster.api.get(f"/v1/node/{plain.node_id}", dict)["NodeResources"]["Memory"]
    over_half = memory_mb["MemoryMB"] // 2 + 1

    def hungry(name, **more):
        spec = job(name, AN_L4, **more)
        spec["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = over_half
        return spec

    cluster.run(hungry("rival-holder", **THEIRS))
    half_used = {"used": 1, "free": 1, "unknown": 0}
    wait_until("the other team's GPU to show", lambda: user.gpus_of(plain) == half_used)
    assert user.json("nodes")["warnings"] == []
    assert re.search(r"another team \(\w{8}\)", user.says("devices", "--node", plain.name))
    (capacity,) = user.json("devices", "--cluster")["capacity"]
    assert (capacity["used"], capacity["free"]) == (1, 1)
    said = user.says("explain", "-", stdin=json.dumps(hungry("mine", **OURS)), status=1)
    assert "1 of 2 free" in said and "has too little memory left" in said
    assert with_nodes.gpus_of(plain) == {"used": 0, "free": 0, "unknown": 2}
    assert ADVICE in with_nodes.says("nodes") and ADVICE in ordinary.says("nodes", status=1)

    user.submit(job("mine-holder", AN_L4, **OURS))
    cluster.running("mine-holder")
    assert user.gpus_of(plain) == {"used": 2, "free": 0, "unknown": 0}
    cluster.submit(batch("rival-waiting", AN_L4, Priority=70, **THEIRS))
    user.submit(batch("mine-waiting", AN_L4, Priority=60, **OURS))
    wait_until("both to wait", lambda: len(viewer.positions()) == 2)
    assert user.positions() == {"mine-waiting": 1}
    said = user.says("queue")
    assert "more may be waiting ahead" in said and "no planner is at work" not in said
    said = user.says("explain", "mine-waiting", "--namespace", "ml", status=1)
    assert "held by another team" in said and "held by ml/mine-holder" in said

    # A card on demand, and its planner.
    add_node(cluster, token_file, "h100", **ON_DEMAND)
    cluster.submit(batch("rival-made", device(name="nvidia/40GB"), Priority=80, **THEIRS))
    user.submit(batch("sweep", AN_L4, Priority=40, ParameterizedJob={}, **OURS))
    for _ in range(3):
        user.api.write("/v1/job/sweep/dispatch", {}, namespace="ml")
    wait_until("the planner", lambda: user.json("queue")["planner"])
    wait_until("the new node to tell what is held", lambda: not user.json("nodes")["warnings"])
    user.submit(batch("mine-made", device(name="nvidia/20GB"), **OURS))

    def states():
        return {each["job"]: each["state"] for each in user.json("queue")["waiting"]}

    wait_until("a device to be made", lambda: states().get("mine-made") == "making")
    assert "cannot" not in user.says("explain", "mine-made", "--namespace", "ml")
    for person in (ordinary, with_nodes):
        said = person.says("explain", "mine-waiting", "--namespace", "ml", status=1)
        assert ADVICE in said and "cannot be placed" not in said
        assert ADVICE in person.says("queue") and "no planner is at work" not in person.has_read
    for name in ("rival-made", "mine-made"):
        cluster.running(name)

    wait_until("the positions", lambda: list(user.positions().values()) == [2, 3, 4, 5])
    assert user.positions() == viewer.positions("--namespace", "ml")
    both = cluster.api.write("/v1/acl/token", {"Type": "client", "Policies": ["viewer", "ml"]})
    assert Person(cluster, both["SecretID"]).positions() == viewer.positions()
    viewer.env["NOMAD_NAMESPACE"] = "ml"
    assert "rival-waiting" in viewer.positions()
    assert viewer.positions("--namespace", "secret") == {"rival-waiting": 1}
    said = user.says("queue")
    assert re.search(r"2 ml/mine-waiting main 60 1 .* 3-5 ml/sweep \(3 jobs\) main 40 3 ", said)
    assert user.json("queue")["warnings"] == []
    assert ADVICE in user.says("queue", "--namespace", "secret", status=1)

    for arguments in (["health", "--cluster"], ["top", "--cluster"], ["usage"]):
        user.says(*arguments)
    user.says("history", "--node", "*")
    assert "rival" not in user.has_read
    shown, everything = (all_that_is_shown(api, cluster.api) for api in (user.api, cluster.api))
    assert [request for request, answer in shown.items() if "rival" in answer] == []
    assert "secret" not in shown["/v1/namespaces *"]
    assert "mine-waiting" in shown["/v1/var/nomad-gpu/on-demand/boards/ml default"]
    assert "rival" in everything["/v1/var/nomad-gpu/on-demand/board default"]

    # A node that has lost its token cannot take back what it last wrote.
    token_file.write_text(token(cluster, nothing='agent { policy = "read" }'))
    cluster.stop("mine-holder", "ml")
    unknown = {"used": 0, "free": 0, "unknown": 2}
    wait_until("the node to say so", lambda: user.gpus_of(plain) == unknown)
    assert f"not known which devices are free on {plain.name};" in user.says("nodes")
