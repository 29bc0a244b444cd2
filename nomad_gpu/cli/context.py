"""The context that each command is given: the agent's config, this node, and Nomad's API."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import click

from nomad_gpu.agent import plugin_block
from nomad_gpu.agent.config import DEFAULT_CONFIG, AgentConfig, PluginBlock, read_agent_config
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.config import Config, NomadAccess
from nomad_gpu.errors import ConfigError
from nomad_gpu.nomad.acl import USER_POLICIES
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.leader_wait import LONGEST_ELECTION
from nomad_gpu.nomad.settings import DEFAULT_ADDRESS, shown_address, variable
from nomad_gpu.workflows.local_node import LocalNode


class Context:
    """What a command is given: the agent's config, the plugin's settings, and the way to Nomad.

    Each is read when it is first used, so a command fails only on what it needs.
    """

    def __init__(self, paths: tuple[Path, ...]) -> None:
        self.paths = paths

    @cached_property
    def agent(self) -> AgentConfig:
        """The Nomad agent's config. It is empty without Nomad here, unless --config was given."""
        if not self.paths and not DEFAULT_CONFIG.exists():
            return AgentConfig()
        return read_agent_config(self.paths or [DEFAULT_CONFIG])

    @cached_property
    def block(self) -> PluginBlock | None:
        return plugin_block.find_block(self.agent)

    @cached_property
    def config(self) -> Config:
        return plugin_block.config_of(self.block) if self.block else Config()

    @cached_property
    def local(self) -> LocalNode:
        return LocalNode(self.config, say, warn)

    @cached_property
    def cluster(self) -> NomadHttp:
        """The API for questions about jobs."""
        return self._api(
            f"may read nodes and jobs, and has parse-job for job files, as with {USER_POLICIES}"
        )

    @cached_property
    def viewer(self) -> NomadHttp:
        """The API for looking at other nodes."""
        return self._api(f"has {USER_POLICIES}")

    @cached_property
    def operator(self) -> NomadHttp:
        """The API for sending commands to other nodes."""
        return self._api("has the policy from `nomad-gpu policy operator`")

    def _api(self, token_needed: str) -> NomadHttp:
        """The API of the whole cluster. The user's own variables come first.

        Only this follows NOMAD_REGION. What `local` asks is about this node, in its own region.
        """
        access = NomadAccess()
        with suppress(ConfigError):  # a job's author need not be able to read the agent's config
            access = self.config.nomad
        fix = f"set NOMAD_TOKEN to one that {token_needed}"
        http = NomadHttp(_behind_variables(access), token_fix=fix)
        http = http.waiting_for_leader(LONGEST_ELECTION, warn)
        return http.in_region(variable(os.environ, "NOMAD_REGION"))


def _behind_variables(access: NomadAccess) -> NomadAccess:
    """What is left of the plugin's `nomad` block once the user's variables have had their say."""
    if address := variable(os.environ, "NOMAD_ADDR"):
        # The plugin's token and key go only to the plugin's address.
        if shown_address(address) != shown_address(access.address or DEFAULT_ADDRESS):
            return NomadAccess()
        if "@" in address:  # the user's own login
            access = replace(access, address=address)
    if os.environ.get("NOMAD_TOKEN") or not os.access(access.token_file, os.R_OK):
        access = replace(access, token_file="")
    if os.environ.get("NOMAD_CACERT") or os.environ.get("NOMAD_CAPATH"):
        access = replace(access, ca_file="")
    if os.environ.get("NOMAD_CLIENT_CERT"):
        access = replace(access, cert_file="", key_file="")
    if os.environ.get("NOMAD_TLS_SERVER_NAME"):
        access = replace(access, tls_server_name="")
    return access


pass_context = click.make_pass_decorator(Context)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
