"""The `config check` command, which validates the plugin's block."""

import click

from nomad_gpu.agent.config import DEFAULT_CONFIG
from nomad_gpu.agent.plugin_block import missing_block, missing_launcher, rival_blocks
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import print_json, say, warn
from nomad_gpu.core.offers.warnings import impossible_ignored_ids
from nomad_gpu.errors import ConfigError
from nomad_gpu.workflows.reports.checks import ConfigReport, settings_in


@click.group()
def config() -> None:
    """Work with the plugin's configuration."""


@config.command()
@json_option
@pass_context
def check(context: Context, as_json: bool) -> None:
    """Validate the plugin's block. Needs no GPU and no running agent.

    \b
    Example:
      nomad-gpu --config new-client.hcl config check
    """
    try:
        if not context.agent.files:
            where = ", ".join(map(str, context.paths or [DEFAULT_CONFIG]))
            raise ConfigError(
                f"no .hcl or .json files in {where}", fix="name the agent's with --config"
            )
        if refusals := context.agent.refusals:
            raise ConfigError(refusals[0].cause, fix=refusals[0].fix)
        if context.block is None:
            missing = missing_block(context.agent)
            raise ConfigError(missing.cause, fix=missing.fix)
        settings = settings_in(context.config)
    except ConfigError as error:
        if as_json:
            print_json(ConfigReport(False, str(error)))
        raise
    label = context.block.label
    for problem in [
        *rival_blocks(context.agent, label),
        *missing_launcher(context.agent, label),
        *impossible_ignored_ids(context.config),
    ]:
        warn(str(problem))
    if as_json:
        print_json(ConfigReport(True, None, str(context.block.source), label, settings))
    else:
        say(f'plugin "{label}" in {context.block.source} is valid.')
