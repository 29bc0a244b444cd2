"""`explain` with a token for one namespace, and for a job of another region."""

import json

from support.cluster import TestCluster, device, job
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until

JOB = """
job "train" {
  %s
  task "main" {
    driver = "raw_exec"
    config { command = "/bin/true" }
    resources {
      device "nvidia/gpu" { count = %d }
    }
  }
}
"""


def explain(env, *arguments, stdin="", status=0):
    result = nomad_gpu("explain", *(arguments or "-"), env=env, stdin=stdin, status=status)
    return " ".join((result.stdout + result.stderr).split())


def test_a_token_for_one_namespace(nomad):
    with TestCluster(nomad, {"acl": {"enabled": True}}) as cluster:
        cluster.start()
        cluster.env["NOMAD_TOKEN"] = cluster.api.write("/v1/acl/bootstrap")["SecretID"]
        cluster.api.write("/v1/namespace/ml", {"Name": "ml"})
        node = cluster.node("l4")
        cluster.wait_for_healthy(node, [node.gpus.uuid(0)])

        def holding(name, rules):
            cluster.api.write(f"/v1/acl/policy/{name}", {"Name": name, "Rules": rules})
            token = cluster.api.write("/v1/acl/token", {"Type": "client", "Policies": [name]})
            return cluster.env | {"NOMAD_TOKEN": token["SecretID"]}

        one, two = (JOB % ('namespace = "ml"', count) for count in (1, 2))
        env = holding("nodes", 'namespace "ml" { policy = "write" }\nnode { policy = "read" }')
        said = explain(env, stdin=one)
        assert "Fits NVIDIA L4" in said
        assert "cannot read every namespace" in said
        assert "Fits NVIDIA L4" in explain(env | {"NOMAD_NAMESPACE": "ml"}, stdin=JOB % ("", 1))
        assert "--namespace ml" in explain(env, stdin=JOB % ("", 1), status=1)
        cluster.submit(job("waiting", device(count=2), Namespace="ml"))
        assert "--namespace ml" in explain(env, "waiting", status=1)
        assert "Use count = 1" in explain(env, "waiting", "--namespace", "ml", status=1)

        env = holding("jobs", 'namespace "ml" { policy = "write" }')
        assert "can be placed, as Nomad's own plan shows" in explain(env, stdin=one)
        said = explain(env, stdin=two, status=1)
        assert "missing devices" in said
        assert "lacks node:read" in said
        answer = json.loads(nomad_gpu("explain", "-", "--json", env=env, stdin=one).stdout)
        assert (answer["placeable"], answer["devices_fit"]) == (True, None)
        assert [each["count"] for each in answer["groups"][0]["devices"]] == [1]
        assert "asks for no NVIDIA device" not in said

        env = holding("reader", 'namespace "ml" { policy = "read" }')
        assert "one that has node:read" in explain(env, stdin=one, status=1)


def test_a_job_is_judged_in_its_own_region(private_cluster, nomad):
    home = private_cluster  # its region has Nomad's default name, "global"
    with TestCluster(nomad, {"region": "east"}) as east:
        east.start()
        east.api.write("/v1/agent/join", address=f"127.0.0.1:{home.server.ports['serf']}")
        for cluster, model in ((home, "t4"), (east, "l4")):
            node = cluster.node(model)
            cluster.wait_for_healthy(node, [node.gpus.uuid(0)])
            wait_until("both regions", lambda c=cluster: len(c.api.get("/v1/regions", list)) == 2)

        plain = JOB % ("", 1)
        assert "Fits Tesla T4" in explain(home.env, stdin=plain)
        assert "Fits NVIDIA L4" in explain(home.env, stdin=JOB % ('region = "east"', 1))
        assert "Fits NVIDIA L4" in explain(home.env, "-", "--region", "east", stdin=plain)
        assert "Fits NVIDIA L4" in explain(home.env | {"NOMAD_REGION": "east"}, stdin=plain)
        said = explain(home.env, stdin=JOB % ('region = "mars"', 1), status=1)
        assert 'in region "mars"' in said
        assert "No path to region" in said

        east.run(job("there", device()))
        assert "nothing left to place" in explain(home.env, "there", "--region", "east")

        # Nomad plans a job of region "global" wherever it is asked, so east's plan must not count.
        named = job("here", device(name="nvidia/gpu/Tesla T4"), Region="global")
        assert not east.can_place(named)
        assert "There are: NVIDIA L4" in explain(east.env, stdin=json.dumps(named), status=1)
        home.run(named)
        assert "nothing left to place" in explain(east.env, "here", "--region", "global")
