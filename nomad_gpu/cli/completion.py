"""The `completion` command, which prints a shell's completion script."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and GPUs in a shell.

    \b
    Examples:
      nomad-gpu completion bash > /etc/bash_completion.d/nomad-gpu
      source <(nomad-gpu completion zsh)
      nomad-gpu completion fish > ~/.config/fish/completions/nomad-gpu.fish
    """
    script = _SHELLS[shell](ctx.find_root().command, {}, "nomad-gpu", "_NOMAD_GPU_COMPLETE")
    click.echo(script.source())
