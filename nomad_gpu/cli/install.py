"""The `install` command, which writes the launcher and prints the config to paste."""

import re
from pathlib import Path

import click

from nomad_gpu.agent import launcher
from nomad_gpu.agent.access_block import access_block
from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.agent.hcl1_tokens import literal
from nomad_gpu.agent.plugin_block import rival_blocks
from nomad_gpu.cli.answer import with_outcome
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import say, say_lines, warn
from nomad_gpu.errors import ConfigError


def _file_name(ctx: click.Context, parameter: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) or name.endswith(".exe"):
        raise click.BadParameter("use a plain file name: letters, digits, '-', '_' and '.'")
    return name


def _folder(ctx: click.Context, parameter: click.Parameter, folder: str | None) -> Path | None:
    if folder == "":
        raise click.BadParameter("it is empty; name the agent's plugin_dir")
    return Path(folder) if folder else None


plugin_dir_option = click.option(
    "--plugin-dir",
    metavar="DIR",
    callback=_folder,
    help="The agent's plugin_dir.  [default: from --config]",
)


def plugin_dir_of(agent: AgentConfig, given: Path | None) -> Path:
    if folder := given or agent.plugin_dir:
        return folder
    raise click.UsageError("the agent's config names no plugin_dir; give --plugin-dir")


@click.command()
@plugin_dir_option
@click.option(
    "--name",
    default=launcher.DEFAULT_NAME,
    show_default=True,
    callback=_file_name,
    help="The launcher's file name, which is also the label of its plugin block.",
)
@click.option("--force", is_flag=True, help="Replace another program's file, keeping a copy.")
@json_option
@pass_context
def install(
    context: Context, plugin_dir: Path | None, name: str, force: bool, as_json: bool
) -> None:
    """Write the launcher that Nomad runs, and print the config to paste.

    \b
    Examples:
      nomad-gpu install --plugin-dir /opt/nomad/data/plugins
      nomad-gpu install --name nomad-device-nvidia --force   # replace HashiCorp's plugin
    """
    with with_outcome(as_json) as outcome:
        outcome.changed = _install(context, plugin_dir, name, force)


def _install(context: Context, plugin_dir: Path | None, name: str, force: bool) -> bool:
    """Returns whether the launcher was written."""
    try:
        agent = context.agent
        configured = name in agent.plugins
    except ConfigError as error:
        if plugin_dir is None:
            raise
        warn(f"{error}. Going on without the agent's config")
        agent, configured = AgentConfig(), False
    if plugin_dir is None and agent.plugin_dir and not agent.plugin_dir.is_absolute():
        raise ConfigError(
            f'the agent\'s plugin folder "{agent.plugin_dir}" is relative, which Nomad refuses',
            fix="start plugin_dir or data_dir with /, or give --plugin-dir",
        )
    for mistake in agent.refusals:
        warn(str(mistake))
    plugin_dir = plugin_dir_of(agent, plugin_dir)
    result = launcher.install(plugin_dir, name, force)
    launcher.add_to_list(result.path)
    if result.saved_copy:
        say(f"Kept the file that was there as {result.saved_copy}")
    say(f"Wrote {result.path}" if result.changed else f"Unchanged: {result.path} is up to date.")
    if agent.plugin_dir and agent.plugin_dir.resolve() == plugin_dir.resolve():
        lines = []
    else:
        lines = [f"plugin_dir = {literal(str(result.path.parent))}", ""]
    for problem in rival_blocks(agent, name):
        warn(problem)

    access = access_block(agent)
    if not configured:
        lines += _plugin_block(name, access)
    elif access and "nomad" not in (agent.plugins[name].config or {}):
        lines += [f'# inside the config block of plugin "{name}"', *access]
    if lines:
        say_lines(
            "\n".join(["", "Add this to the agent's config, then restart Nomad:", "", *lines])
        )
    elif result.changed:
        say(f'The agent\'s config already has plugin "{name}". Restart Nomad to load it.')
    return result.changed


def _plugin_block(name: str, settings: list[str]) -> list[str]:
    """The lines of a `plugin` block that has these lines as its config."""
    if settings:
        config = ["  config {", *(f"    {line}" for line in settings), "  }"]
    else:
        config = ["  config {}"]
    return [f'plugin "{name}" {{', *config, "}"]
