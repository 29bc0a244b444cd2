"""What every command knows of the node: the agent's configuration, read when first needed."""

from functools import cached_property
from pathlib import Path

import click

from nomad_gpu.cli.output import say
from nomad_gpu.config import Config
from nomad_gpu.nomad import plugin_config
from nomad_gpu.nomad.agent_config import AgentConfig, PluginBlock, read_agent_config
from nomad_gpu.ops.site import Site

DEFAULT_CONFIG = Path("/etc/nomad.d")


class Node:
    def __init__(self, paths: tuple[Path, ...]) -> None:
        self.paths = paths

    @cached_property
    def agent(self) -> AgentConfig:
        """Empty on a machine without Nomad, unless --config was given."""
        if not self.paths and not DEFAULT_CONFIG.exists():
            return AgentConfig()
        return read_agent_config(self.paths or [DEFAULT_CONFIG])

    @cached_property
    def block(self) -> PluginBlock | None:
        return plugin_config.find_block(self.agent)

    @cached_property
    def config(self) -> Config:
        return plugin_config.config_of(self.block) if self.block else Config()

    @cached_property
    def site(self) -> Site:
        return Site(self.config, report=say)


pass_node = click.make_pass_decorator(Node)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
