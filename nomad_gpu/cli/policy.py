"""The `policy` command, which prints the ACL policy for a node, or for a person's role."""

import re
from importlib.resources import files
from string import Template

import click

from nomad_gpu.cluster.remote.paths import LONGEST_NAMESPACE

# Longer names share the path of their stops with others that begin alike.
_LONGEST = LONGEST_NAMESPACE - 1
_NAMESPACE = re.compile(f"[a-zA-Z0-9-]{{1,{_LONGEST}}}")
_NODE_READ = """\
# To see the node's devices and allocations as the servers have them.
node {
  policy = "read"
}"""
_NODE_WRITE = """\
# To write node meta and start node drains. Nomad cannot limit this to one node.
node {
  policy = "write"
}"""


@click.command()
@click.argument("role", type=click.Choice(["node", "operator", "viewer", "user"]), default="node")
@click.argument("namespace", required=False)
@click.option(
    "--node-write",
    is_flag=True,
    help='The wider node policy that mig_from_meta and on_mig_change = "drain_node" need.',
)
def policy(role: str, namespace: str | None, node_write: bool) -> None:
    """Print a Nomad ACL policy: for the plugin's token on a node (the default), or for a person's.

    A viewer can look at the fleet. An operator can also send commands to its nodes. A user can
    run jobs in one NAMESPACE, and sees no job of any other.

    \b
    Examples:
      nomad-gpu policy | nomad acl policy apply nomad-gpu -
      nomad-gpu policy operator | nomad acl policy apply gpu-operator -
      nomad-gpu policy user research | nomad acl policy apply research -
    """
    if node_write and role != "node":
        raise click.UsageError("--node-write is only for a node's policy")
    if role != "user" and namespace is not None:
        raise click.UsageError("only a user's policy takes a namespace")
    if role == "user" and not _NAMESPACE.fullmatch(namespace or ""):
        raise click.UsageError(
            f"a user's policy needs one namespace, of up to {_LONGEST} letters, digits and "
            "hyphens, as in `nomad-gpu policy user research`"
        )
    text = (files("nomad_gpu.nomad") / "policies" / f"{role}.hcl").read_text()
    node_rule = _NODE_WRITE if node_write else _NODE_READ
    click.echo(Template(text).substitute(node_rule=node_rule, namespace=namespace), nl=False)
