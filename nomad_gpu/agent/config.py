"""A Nomad agent's configuration: which files count, and how they merge."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nomad_gpu.agent.config_file import MAPS, SETTINGS, ConfigFile, PluginBlock, read_file
from nomad_gpu.errors import ConfigError, Problem

__all__ = ["DEFAULT_CONFIG", "AgentConfig", "PluginBlock", "read_agent_config"]

DEFAULT_CONFIG = Path("/etc/nomad.d")
_FOLDERS = (("data_dir",), ("plugin_dir",), ("client", "state_dir"))


@dataclass(frozen=True)
class AgentConfig:
    """An agent's config files, in the order in which Nomad reads them."""

    files: tuple[ConfigFile, ...] = ()

    def get(self, *keys: str) -> Any:
        """A setting such as ("ports", "http"), or None. It must be in SETTINGS, or in one of MAPS.

        The last file that sets it wins. But Nomad cannot tell false, 0 or "" from unset, so outside
        a map those change nothing: a `true` in one file beats a later `false`.
        """
        found = [file.settings[keys] for file in self.files if keys in file.settings]
        if keys in SETTINGS:
            found = [value for value in found if value]
        elif keys[:-1] not in MAPS:
            raise KeyError(keys)
        return found[-1] if found else None

    def is_on(self, *keys: str) -> bool:
        return self.get(*keys) is True

    @cached_property
    def plugin_dir(self) -> Path | None:
        """Where Nomad looks for plugins. `client { state_dir }` does not move it."""
        if folder := self.get("plugin_dir"):
            return Path(folder)
        data_dir = self.get("data_dir")
        return Path(data_dir, "plugins") if data_dir else None

    @cached_property
    def plugins(self) -> dict[str, PluginBlock]:
        """The plugin blocks, by label.

        As in Nomad, a later file's `config` replaces an earlier one whole, unless it is empty.
        """
        plugins: dict[str, PluginBlock] = {}
        for file in self.files:
            for label, plugin in file.plugins.items():
                if plugin.config or plugin.stray_keys or label not in plugins:
                    plugins[label] = plugin
        return plugins

    @property
    def refusals(self) -> list[Problem]:
        """What keeps Nomad from starting, though the files could be read."""
        problems = [problem for file in self.files for problem in file.refusals]
        for keys in _FOLDERS:
            if (folder := self.get(*keys)) and not folder.startswith("/"):
                cause = f'Nomad refuses the relative {".".join(keys)} "{folder[:100]}"'
                problems.append(Problem(cause, "write the whole path, starting with /"))
        if self.is_on("client", "enabled"):
            problems += [problem for file in self.files for problem in _bad_meta_keys(file)]
        return problems


def _bad_meta_keys(file: ConfigFile) -> list[Problem]:
    names = [keys[-1] for keys in file.settings if keys[:-1] == ("client", "meta")]
    fix = "give it a name on both sides of every dot"
    return [
        Problem(f'{file.path}: Nomad refuses the meta key "{name[:100]}"', fix)
        for name in names
        if "" in name.split(".")
    ]


def read_agent_config(paths: Sequence[Path]) -> AgentConfig:
    try:
        return AgentConfig(tuple(read_file(file) for path in paths for file in _files(path)))
    except OSError as error:
        fix = "run as root" if isinstance(error, PermissionError) else "check --config"
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}", fix=fix) from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.iterdir()
        if file.name.endswith((".hcl", ".json"))
        and not file.name.startswith(".#")
        and (file.is_symlink() or not file.is_dir())
    )
    for file in files:
        if file.is_fifo():
            raise ConfigError(f"{file} is a pipe, on which Nomad would wait", fix="remove it")
    return files
