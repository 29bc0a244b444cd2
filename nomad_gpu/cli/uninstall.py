"""The `uninstall` command, which goes back to HashiCorp's plugin."""

import sys
from pathlib import Path

import click

from nomad_gpu.agent import launcher
from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.agent.plugin_block import usable_config
from nomad_gpu.cli.answer import with_outcome
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.install import plugin_dir_of, plugin_dir_option
from nomad_gpu.cli.views.output import say, say_wrapped
from nomad_gpu.cluster.remote.previews import Outcome
from nomad_gpu.errors import ConfigError, RefusedError
from nomad_gpu.text import plural
from nomad_gpu.workflows import uninstall as workflow
from nomad_gpu.workflows.local_node import LocalNode


@click.command()
@plugin_dir_option
@click.option("--name", help="Which launcher, if there are several.")
@click.option("--yes", "-y", is_flag=True, help="Go on despite what would go wrong.")
@json_option
@pass_context
def uninstall(
    context: Context, plugin_dir: Path | None, name: str | None, yes: bool, as_json: bool
) -> None:
    """Go back to HashiCorp's plugin, first naming what it would get wrong here.

    This stops MPS, and puts back the file that `install` replaced, or else removes the launcher.
    It stops no job, and keeps state_dir.

    \b
    Example:
      nomad-gpu uninstall && systemctl restart nomad
    """
    with with_outcome(as_json) as outcome:
        _uninstall(context, plugin_dir, name, yes, outcome)


def _uninstall(
    context: Context, plugin_dir: Path | None, name: str | None, yes: bool, outcome: Outcome
) -> None:
    hazards = []
    try:
        agent = context.agent
    except ConfigError as error:
        if plugin_dir is None:
            raise
        agent = AgentConfig()
        hazards.append(f"{error}. So only the default state_dir was checked for cordons and MPS")
    folder = plugin_dir_of(agent, plugin_dir)
    launchers = launcher.launchers_in(folder)
    found = [path for path in launchers if name in (None, path.name)]
    if not found:
        say(f"Nothing to do: {folder} has no such launcher of nomad-gpu's.")
        return
    if len(found) > 1:
        raise click.UsageError(f"give --name: {' or '.join(path.name for path in found)}")
    block = agent.plugins.get(found[0].name)
    # A launcher that the agent does not load, beside one that it does, can simply be removed.
    is_stray = not block and any(path.name in agent.plugins for path in launchers)
    if not is_stray:
        local = LocalNode(usable_config(block)[0], report=say)
        hazards += workflow.hazards(local)
        if block and (keys := workflow.foreign_keys(block)):
            hazards.append(
                f"it does not know {', '.join(keys)}, so the agent would not start; "
                f"leave those out of its block in {block.source}"
            )
        workflow.require_idle_mps(local)
        _confirm(hazards, yes)
        if daemons := workflow.stop_mps(local):
            outcome.changed = True
            say(f"Stopped {plural(daemons, 'MPS daemon')}.")
    saved = launcher.uninstall(found[0])
    outcome.changed = True
    if saved:
        say(f"Put {saved} back as {found[0]}. Restart Nomad to load it.")
    else:
        say(f"Removed {found[0]}.")
        if block:
            say(f'Remove plugin "{block.label}" from {block.source}, then restart Nomad.')


def _confirm(hazards: list[str], yes: bool) -> None:
    if not hazards:
        return
    say("With HashiCorp's plugin:", "bold")
    for hazard in hazards:
        say_wrapped(f"- {hazard}", 0, 2)
    if yes:
        return
    if not sys.stdin.isatty():
        raise RefusedError("nothing was changed. Put those right, or add --yes to go ahead")
    click.confirm("Uninstall all the same?", abort=True)
