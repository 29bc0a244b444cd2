"""What `queue`, `explain` and `make-room` say of teams, fixed GPUs and half-placed jobs."""

import json

from support.cluster import device, job, quick
from support.on_demand import ON_DEMAND, batch, on_node, sized
from support.processes import nomad_gpu
from support.secured import printed_block, token

from nomad_gpu.sim.nomad.agent import wait_until

AN_L4 = device(name="nvidia/gpu/NVIDIA L4")


def test_teams_holders_and_limits_as_each_token_sees_them(secured):
    cluster, admin = secured, secured.env
    policies = {"ml": ["user", "ml"], "viewer": ["viewer"], "operator": ["operator"], "node": []}
    secrets = {
        name: token(cluster, **{name: nomad_gpu("policy", *words).stdout})
        for name, words in policies.items()
    }
    user, viewer, operator = (admin | {"NOMAD_TOKEN": secrets[name]} for name in list(secrets)[:3])

    def add_node(*models, **config):
        node = cluster.node(*models, start=False)
        (file := node.folder / "token").write_text(secrets["node"])
        node.configure_plugin({"nomad": printed_block(cluster, node, file), **config})
        cluster.start_client(node)
        return node

    def says(env, *arguments, **options):
        result = nomad_gpu(*arguments, env=env, **options)
        return " ".join((result.stdout + result.stderr).split())

    def queue(env):
        return json.loads(nomad_gpu("queue", "--json", env=env).stdout)

    def waiting(env, name):
        return next((each for each in queue(env)["waiting"] if each["job"] == name), {})

    def set_meta(**meta):
        cluster.api.write("/v1/namespace/ml", {"Name": "ml", "Meta": meta})

    # Plain GPUs, and so no planner.
    set_meta()
    add_node("l4", "l4")
    cluster.run(job("rival", AN_L4, Namespace="secret", group=quick()))
    assert queue(viewer)["teams"] == []
    cluster.run(batch("mine", AN_L4, Namespace="ml"))
    assert [(t["namespace"], t["held"]) for t in queue(viewer)["teams"]] == [
        ("ml", 1),
        ("secret", 1),
    ]
    cluster.submit(batch("pair", AN_L4 | {"Count": 2}, Namespace="ml"))
    found = wait_until("it to wait", lambda: waiting(viewer, "pair").get("in_the_way"))
    assert {h["job"]: h["fate"] for h in found["holders"]} == {
        "rival": "needs_drain",
        "mine": "finishes",
    }
    said = says(operator, "make-room", "pair", "--namespace", "ml", "--yes", status=1)
    assert "not on demand; run `nomad-gpu drain" in said
    own = wait_until("what is held", lambda: waiting(user, "pair").get("in_the_way"))
    wait_until("the rival", lambda: waiting(user, "pair")["in_the_way"]["hidden"] == 1)
    assert [each["job"] for each in own["holders"]] == ["mine"]
    assert [each["namespace"] for each in queue(user)["teams"]] == ["ml"]
    for said in (says(user, "queue"), says(user, "explain", "pair", "--namespace", "ml", status=1)):
        assert "1 allocation of other teams" in said
        assert ("rival" in said, "secret" in said) == (False, False)
    assert "policy operator" in says(user, "make-room", "pair", "--namespace", "ml", status=1)

    # Each of two jobs gets one of the GPUs, and needs both.
    cluster.stop("pair", "ml")
    cluster.submit(job("rival", AN_L4, 2, Namespace="secret", group=quick()))
    cluster.submit(batch("mine", AN_L4, 2, Namespace="ml"))
    wait_until("the advice", lambda: "each hold what the other" in str(queue(viewer)["warnings"]))
    assert says(viewer, "queue").count("HALF PLACED, with 1 running") == 2
    assert (waiting(user, "mine")["half_placed"], waiting(user, "mine")["running"]) == (True, 1)
    cluster.stop("rival", "secret")
    cluster.stop("mine", "ml")

    # Cards on demand, and a limit.
    set_meta(gpu_limit="0.5", gpu_weight="lots")
    big = add_node("h100", **ON_DEMAND)
    whole = batch("whole", sized("80GB@ml"), Namespace="ml", Meta={"gpu_movable": "never"})
    cluster.run(job("small", sized("10GB@small"), Namespace="secret", group=quick()))
    said = says(user, "explain", "-", stdin=json.dumps(whole), status=1)
    assert "more than its namespace's gpu_limit of 0.5" in said
    assert "Wait for a holder" not in said
    assert 'gpu_movable = "never" cannot be read' in said
    cluster.submit(whole)
    wait_until("the planner", lambda: "gpu_limit" in waiting(user, "whole").get("status", ""))
    assert [waiting(env, "whole")["in_the_way"] for env in (user, viewer)] == [None, None]
    wait_until("its share", lambda: queue(user)["teams"][0]["share"] == 0.5)
    said = says(user, "queue")
    assert "WEIGHT ml 0 1 0.5 0.5 1" in said and 'gpu_weight = "lots"' in said
    assert "In the way" not in says(user, "explain", "whole", "--namespace", "ml", status=1)
    make_room = "make-room", "whole", "--namespace", "ml", "--yes"
    assert "room would not help" in says(operator, *make_room, status=1)

    set_meta()
    assert "has nowhere to go" in says(operator, *make_room, status=1)
    other = add_node("h100", **ON_DEMAND)
    cluster.stop("whole", "ml")
    cluster.run(job("second", sized("10GB@b"), Namespace="secret", Constraints=on_node(other)))
    cluster.submit(whole | {"Constraints": on_node(big)})
    wait_until("a plan", lambda: waiting(viewer, "whole").get("in_the_way"))
    assert "have an operator run `nomad-gpu make-room whole" in says(user, "queue")
    said = says(viewer, *make_room, status=1)
    assert "would be DOWN meanwhile" in said and "the token may not write" in said
    assert 'Job "whole" is running' in says(operator, *make_room)
