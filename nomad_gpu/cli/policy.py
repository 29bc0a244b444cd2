"""The `policy` command, which prints the ACL policy for a node, an operator or a viewer."""

from importlib.resources import files
from string import Template

import click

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
@click.argument("role", type=click.Choice(["node", "operator", "viewer"]), default="node")
@click.option(
    "--node-write",
    is_flag=True,
    help='The wider node policy that mig_from_meta and on_mig_change = "drain_node" need.',
)
def policy(role: str, node_write: bool) -> None:
    """Print a Nomad ACL policy: for the plugin's token on a node (the default), or for a person's.

    A viewer can look at the fleet. An operator can also send commands to its nodes.

    \b
    Examples:
      nomad-gpu policy | nomad acl policy apply nomad-gpu -
      nomad-gpu policy operator | nomad acl policy apply gpu-operator -
    """
    if node_write and role != "node":
        raise click.UsageError("--node-write is only for a node's policy")
    text = (files("nomad_gpu.nomad") / "policies" / f"{role}.hcl").read_text()
    node_rule = _NODE_WRITE if node_write else _NODE_READ
    click.echo(Template(text).substitute(node_rule=node_rule), nl=False)
