"""A cluster under ACLs and mutual TLS, and its tokens."""

from contextlib import contextmanager

import trustme

from support import hcl
from support.cluster import TestCluster


def issue(authority, folder, name):
    names = ("server.global.nomad", "client.global.nomad")
    certificate = authority.issue_cert(*names)
    certificate.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
    certificate.private_key_pem.write_to_path(folder / f"{name}-key.pem")
    return {"cert_file": str(folder / f"{name}.pem"), "key_file": str(folder / f"{name}-key.pem")}


@contextmanager
def secured_cluster(nomad, tmp_path):
    """A private cluster, since ACLs and TLS are settings of the server."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    files = {"ca_file": str(tmp_path / "ca.pem"), **issue(authority, tmp_path, "agent")}
    tls = {"http": True, "rpc": True, "verify_https_client": True, **files}
    acl = {"enabled": True, "token_min_expiration_ttl": "1s"}
    with TestCluster(nomad, {"tls": tls, "acl": acl}) as cluster:
        cluster.authority = authority
        cluster.env |= {
            "NOMAD_CACERT": files["ca_file"],
            "NOMAD_CLIENT_CERT": files["cert_file"],
            "NOMAD_CLIENT_KEY": files["key_file"],
            "NOMAD_TLS_SERVER_NAME": "server.global.nomad",
        }
        cluster.start()
        cluster.env["NOMAD_TOKEN"] = cluster.api.write("/v1/acl/bootstrap")["SecretID"]
        cluster.api.write("/v1/namespace/secret", {"Name": "secret"})
        yield cluster
        cluster.print_logs()


def token(cluster, **policies):
    for name, rules in policies.items():
        cluster.cli("acl", "policy", "apply", name, "-", stdin=rules)
    return cluster.api.write("/v1/acl/token", {"Type": "client", "Policies": list(policies)})[
        "SecretID"
    ]


def printed_block(cluster, node, token_file):
    printed = cluster.command(node, "install", "--name", "another").stdout
    (node.plugin_dir / "another").unlink()
    block = hcl.loads(printed[printed.index("plugin ") :])["plugin"]["another"]["config"]["nomad"]
    assert block["token_file"]
    return {**block, "token_file": str(token_file)}
