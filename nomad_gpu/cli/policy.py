"""The `policy` command, which prints the ACL policy for the plugin's token."""

from importlib.resources import files

import click


@click.command()
@click.option(
    "--node-write",
    is_flag=True,
    help='The wider policy that mig_from_meta and on_mig_change = "drain_node" need.',
)
def policy(node_write: bool) -> None:
    """Print the Nomad ACL policy that the plugin's token needs.

    \b
    Example:
      nomad-gpu policy | nomad acl policy apply nomad-gpu -
    """
    name = "node-write.hcl" if node_write else "evict.hcl"
    click.echo((files("nomad_gpu.nomad") / "policies" / name).read_text(), nl=False)
