"""ACLs and mutual TLS, with the shipped policies and the block that `install` prints."""

import json
import time

import trustme
from support.cluster import HALVES, device, job, quick, rule
from support.processes import REPOSITORY, nomad_gpu
from support.prometheus import values
from support.secured import issue, printed_block, token

from nomad_gpu.config import NomadAccess
from nomad_gpu.core.held import HELD
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.token import expiry_warning
from nomad_gpu.sim.nomad.agent import free_port, wait_until

# An older Nomad still describes a token that has expired, and its servers say "Permission denied".
REFUSES_EXPIRED = (1, 10, 1)


def test_the_default_policy_evicts_and_drains_after_token_and_certificate_rotate(secured, tmp_path):
    cluster, token_file = secured, tmp_path / "token"
    node, port = cluster.node("a100", "a100", start=False), free_port()
    token_file.write_text("\n")
    access = printed_block(cluster, node, token_file) | issue(trustme.CA(), tmp_path, "plugin")
    node.configure_plugin({"nomad": access, "metrics_address": f"127.0.0.1:{port}"})
    cluster.start_client(node)
    (system,) = cluster.run(job("system", device(), Type="system", Namespace="secret"))
    (web,) = cluster.run(job("web", device(), group=quick()))

    issue(cluster.authority, tmp_path, "plugin")
    cluster.wait_for_log(node, f"the empty token file {token_file}; put the Secret ID of a token")
    assert values(port, "node_info", nomad_node=node.name) == [1]
    for command in ("devices", "health"):
        wait_until(command, lambda c=command: str(token_file) in cluster.command(node, c).stderr)

    unknown = "5ec4e700-0000-0000-0000-000000000000"
    for text in (unknown, f"NOMAD_TOKEN={unknown}", f"Secret ID = {unknown}", ""):
        token_file.write_text(text)
        for command in (["doctor", "--json"], ["nodes"], ["drain", "all", "--yes"]):
            result = cluster.command(node, *command, status=1, env={"NOMAD_TOKEN": ""})
            said = result.stdout + result.stderr
            assert str(token_file) in said and unknown not in said, said
    assert unknown not in node.log.read_text()

    secret = token(cluster, evict=nomad_gpu("policy").stdout)
    token_file.write_text(f'\ufeff\r\n"{secret}"\r\n\r\n')
    for index in (0, 1):
        node.gpus.partition(index, HALVES)
    cluster.running("system", besides=[system])
    (web,) = cluster.running("web", besides=[web])
    assert cluster.command(node, "devices").stderr == ""

    def variables():
        paths = (each["Path"] for each in cluster.api.get("/v1/vars", list, namespace="*"))
        return [path for path in paths if path != f"nomad-gpu/{HELD}{node.node_id}"]

    with_lock = variables()
    assert "deployment" not in cluster.command(node, "drain", "all", "--dry-run").stdout
    cluster.command(node, "drain", "all", "--yes", "--deadline", "1h")
    assert cluster.refreshed(web)["ClientStatus"] == "complete"
    assert variables() == with_lock == []
    assert not cluster.failures()


def test_a_token_that_cannot_see_every_namespace_is_not_trusted(secured, tmp_path):
    cluster, token_file = secured, tmp_path / "token"
    node = cluster.node("a100", start=False)
    node.configure_plugin({"nomad": printed_block(cluster, node, token_file)})
    cluster.start_client(node)
    (hidden,) = cluster.run(job("hidden", device(), Namespace="secret"))
    policy = nomad_gpu("policy").stdout
    switch = ["mig", "apply", "--gpu", "0", "--layout", "7g.40gb", "--yes"]

    for policies, message in (
        ({"one": policy.replace('"*"', '"default"')}, "in every namespace"),
        ({"all": policy, "but": 'namespace "sec*" { policy = "deny" }'}, 'in namespace "sec*"'),
    ):
        token_file.write_text(token(cluster, **policies))
        assert message in cluster.command(node, *switch, status=1).stderr
    assert node.gpus.read().writes == 0
    assert cluster.untouched(hidden)


def test_node_write_policy_covers_meta_and_node_drains(secured, tmp_path):
    cluster, token_file = secured, tmp_path / "token"
    token_file.write_text(token(cluster, wide=nomad_gpu("policy", "--node-write").stdout))
    node = cluster.node("a100", start=False)
    access = printed_block(cluster, node, token_file)
    node.configure_plugin({"nomad": access, "mig_from_meta": True, "on_mig_change": "drain_node"})
    cluster.start_client(node)

    cluster.cli("node", "meta", "apply", "-node-id", node.node_id, "gpu.mig.layout=7g.40gb")
    (first,) = cluster.run(job("web", device(rule("mig", "=", "true"))))
    meta = json.loads(cluster.cli("node", "meta", "read", "-json", "-node-id", node.node_id))
    assert meta["Meta"]["gpu.mig.state"] == "applied"

    node.gpus.partition(0, HALVES)
    cluster.running("web", besides=[first])
    assert cluster.history(node, "drain-node")


def test_doctor_and_explain_say_what_a_token_may_do(secured, tmp_path):
    cluster, token_file, policy = secured, tmp_path / "token", nomad_gpu("policy").stdout
    token_file.write_text(token(cluster, evict=policy))
    node = cluster.node("l4", start=False)
    access = printed_block(cluster, node, token_file)
    node.configure_plugin({"nomad": access})
    cluster.start_client(node)
    assert "may see and stop every allocation" in cluster.command(node, "doctor").stdout

    greedy = job("greedy", device())
    greedy["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 10**8
    cluster.submit(greedy)
    cluster.wait_until_blocked("greedy")
    assert "memory (exhausted" in cluster.command(node, "explain", "greedy", status=1).stdout
    example = REPOSITORY / "example-jobs/raw-exec-by-memory.nomad.hcl"
    assert "may not plan jobs" in cluster.command(node, "explain", example).stderr

    node.configure_plugin({"nomad": access, "remote_control": True})
    cluster.command(node, "doctor")
    token_file.write_text(token(cluster, older=policy.replace("doorbells", "other")))
    assert "remote_control needs" in cluster.command(node, "doctor", status=1).stdout
    node.configure_plugin({"nomad": access, "mig_from_meta": True})
    assert "lacks node:write" in cluster.command(node, "doctor", status=1).stdout
    token_file.write_text(token(cluster, reader=policy.replace('"alloc-lifecycle", ', "")))
    assert "cannot stop allocations" in cluster.command(node, "doctor", status=1).stdout
    token_file.write_text("")
    assert "the empty token file" in cluster.command(node, "doctor", "--json", status=1).stdout
    token_file.unlink()
    assert "put a token with the policy" in cluster.command(node, "doctor", status=1).stdout


def lasting(cluster, ttl):
    """A token with the shipped policy that expires."""
    cluster.cli("acl", "policy", "apply", "evict", "-", stdin=nomad_gpu("policy").stdout)
    wanted = {"Type": "client", "Policies": ["evict"], "ExpirationTTL": ttl}
    return cluster.api.write("/v1/acl/token", wanted)["SecretID"]


def test_a_token_is_warned_of_then_expires_and_then_is_renewed(secured, tmp_path):
    cluster, token_file = secured, tmp_path / "token"
    token_file.write_text(lasting(cluster, "24h"))
    node = cluster.node("l4", start=False)
    access = printed_block(cluster, node, token_file)
    node.configure_plugin({"nomad": access})
    cluster.start_client(node)
    http, now = NomadHttp(NomadAccess(**access), {}), time.time()

    def token_check():
        checks = json.loads(cluster.command(node, "doctor", "--json").stdout)["checks"]
        return next(check for check in checks if check["name"] == "token")

    assert expiry_warning(cluster.api, now + 10**9) is None
    assert expiry_warning(http, now + 17 * 3600) is None
    assert f"put a new one in {token_file}" in expiry_warning(http, now + 19 * 3600)
    assert "every allocation, until 20" in token_check()["finding"]

    token_file.write_text(lasting(cluster, "30m"))
    check = token_check()
    assert check["result"] == "warn"
    assert f"{check['finding']}; {check['fix']}" == expiry_warning(http, time.time())

    token_file.write_text(lasting(cluster, "1s"))
    cluster.run(job("wakes-the-watch", device()))
    cluster.wait_for_log(node, f"the token in {token_file} has expired; put the Secret ID")
    assert f"{token_file} has expired" in cluster.command(node, "doctor", "--json", status=1).stdout
    wait_until(  # a client takes a token for expired two seconds before the servers do
        "the servers to agree",
        lambda: (
            (expiry_warning(http, time.time()) is None) == (cluster.version() >= REFUSES_EXPIRED)
        ),
    )

    token_file.write_text(lasting(cluster, "24h"))
    cluster.wait_for_log(node, "Nomad's API can be used again")


def test_every_agent_s_answer_to_a_bad_token_is_a_lasting_refusal(secured):
    cluster, node, expired = secured, secured.node("l4"), lasting(secured, "1s")

    def refusal(secret, address, path):
        http = NomadHttp(NomadAccess(address=address), cluster.env | {"NOMAD_TOKEN": secret})
        try:
            http.get(path, object)
        except NomadError as error:
            return error

    wait_until("the token to expire", lambda: refusal(expired, node.address, "/v1/nodes"))
    secrets = ["00000000-0000-0000-0000-000000000001", "cut-short", "a.b.c"]
    paths = ["/v1/agent/self", "/v1/nodes"]
    if cluster.version() >= REFUSES_EXPIRED:
        secrets.append(expired)
        paths.append("/v1/acl/token/self")  # an older Nomad answers 404 here
    else:
        assert refusal(expired, node.address, "/v1/nodes").fix.startswith("set nomad.token_file")
    for secret in secrets:
        for address in (node.address, cluster.env["NOMAD_ADDR"]):
            for path in paths:
                error = refusal(secret, address, path)
                assert (error.status, error.is_transient) == (403, False), error
                assert ("the token has expired" in error.cause) == (secret == expired), error
                assert error.fix.startswith("set nomad.token_file")
