"""Finds this plugin's block in an agent's configuration."""

from nomad_gpu.config import Config, parse_config
from nomad_gpu.errors import ConfigError
from nomad_gpu.nomad.agent_config import AgentConfig, PluginBlock
from nomad_gpu.nomad.launcher import DEFAULT_NAME, HASHICORP_NAME, is_launcher


def find_block(agent: AgentConfig) -> PluginBlock | None:
    """The block whose label is an installed launcher, or else one of the usual names."""
    plugins, folder = agent.plugins, agent.plugin_dir
    installed = [label for label in plugins if folder and is_launcher(folder / label)]
    if len(installed) > 1:
        raise ConfigError(
            f"nomad-gpu is configured twice, as {' and '.join(installed)}; remove one plugin block"
        )
    labels = [label for label in (*installed, DEFAULT_NAME, HASHICORP_NAME) if label in plugins]
    return plugins[labels[0]] if labels else None


def missing_block(agent: AgentConfig) -> str:
    """Why no block was found, and what to write."""
    alike = [label for label in agent.plugins if "nvidia" in label or "gpu" in label]
    if alike:
        return (
            f'plugin "{alike[0]}" names no nomad-gpu launcher in plugin_dir. The label must be the '
            f'launcher\'s file name: change it to "{DEFAULT_NAME}", '
            f"or run `nomad-gpu install --name {alike[0]}`"
        )
    return (
        "the agent's config has no block for nomad-gpu, so Nomad will not load it. "
        f'Add: plugin "{DEFAULT_NAME}" {{ config {{}} }}'
    )


def config_of(block: PluginBlock) -> Config:
    try:
        return parse_config(block.config)
    except ConfigError as error:
        raise ConfigError(f'{block.source}: plugin "{block.label}": {error}') from None
