"""This plugin's block in an agent's configuration: which one it is, and what is wrong with it."""

import json
import os
import re
from dataclasses import replace

from nomad_gpu.agent.config import AgentConfig, PluginBlock
from nomad_gpu.agent.launcher import DEFAULT_NAME, HASHICORP_NAME, is_launcher
from nomad_gpu.config import Config, parse_config
from nomad_gpu.errors import ConfigError, Problem

_INTERPOLATION = re.compile(r"(?<!\$)\$\{[^}]*\}?")


def find_block(agent: AgentConfig) -> PluginBlock | None:
    """The block whose label is an installed launcher, or else one of the usual names."""
    plugins, folder = agent.plugins, agent.plugin_dir
    installed = [label for label in plugins if folder and is_launcher(folder / label)]
    if len(installed) > 1:
        raise ConfigError(
            f"nomad-gpu is configured twice, as {' and '.join(installed)}",
            fix="remove one plugin block",
        )
    labels = [label for label in (*installed, DEFAULT_NAME, HASHICORP_NAME) if label in plugins]
    return plugins[labels[0]] if labels else None


def lookalike_block(agent: AgentConfig) -> PluginBlock | None:
    """A block that was probably meant for this plugin, under another label."""
    blocks = agent.plugins.values()
    return next((each for each in blocks if "nvidia" in each.label or "gpu" in each.label), None)


def missing_block(agent: AgentConfig) -> Problem:
    """Why no block was found, and what to write."""
    if alike := lookalike_block(agent):
        return Problem(
            f'plugin "{alike.label}" names no nomad-gpu launcher in plugin_dir',
            f'the label must be the launcher\'s file name: change it to "{DEFAULT_NAME}", '
            f"or run `nomad-gpu install --name {alike.label}`",
        )
    return Problem(
        "the agent's config has no block for nomad-gpu, so Nomad will not load it",
        f'add: plugin "{DEFAULT_NAME}" {{ config {{}} }}',
    )


def config_of(block: PluginBlock) -> Config:
    try:
        if block.stray_keys:
            raise ConfigError(f"{', '.join(block.stray_keys)} must be inside config {{ ... }}")
        if match := _INTERPOLATION.search(json.dumps(block.config)):
            cause = f"Nomad does not fill in {match[0][:100]} here"
            raise ConfigError(cause, fix="write the value out")
        return parse_config(block.config)
    except ConfigError as error:
        raise error.within(f'{block.source}: plugin "{block.label}"') from None


def usable_config(block: PluginBlock | None) -> tuple[Config, list[Problem]]:
    """The config without the keys that are wrong, and what is wrong with each."""
    if block is None or not isinstance(block.config, dict):
        return Config(), []
    sound, problems = {}, []
    for key, value in block.config.items():
        try:
            config_of(replace(block, config={key: value}, stray_keys=()))
            sound[key] = value
        except ConfigError as error:
            problems.append(error.problem)
    return parse_config(sound), problems


def rival_blocks(agent: AgentConfig, label: str) -> list[str]:
    return [
        f'remove the plugin "{rival}" block, or two plugins will offer the same GPUs'
        for rival in (DEFAULT_NAME, HASHICORP_NAME)
        if rival != label and rival in agent.plugins
    ]


def missing_launcher(agent: AgentConfig, label: str) -> list[Problem]:
    if agent.plugin_dir is None or is_launcher(path := agent.plugin_dir / label):
        return []
    force = " --force" if os.path.lexists(path) else ""
    fix = f"run `nomad-gpu install --name {label}{force}`"
    return [Problem(f"{path} is not nomad-gpu's launcher", fix)]
