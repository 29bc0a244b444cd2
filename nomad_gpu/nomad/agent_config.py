"""Reads a Nomad agent's configuration: which files count, and how they merge."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nomad_gpu.errors import ConfigError
from nomad_gpu.nomad import hcl1

_LARGEST_FILE = 256 * 1024


@dataclass(frozen=True)
class PluginBlock:
    label: str
    config: Any
    source: Path


@dataclass(frozen=True)
class AgentConfig:
    files: tuple[tuple[Path, dict[str, Any]], ...] = ()

    def get(self, *keys: str) -> Any:
        """A setting such as ("ports", "http"). The last file that sets it wins."""
        found = [value for _, body in self.files for value in _walk(body, keys)]
        return found[-1] if found else None

    @property
    def plugin_dir(self) -> Path | None:
        if folder := self.get("plugin_dir"):
            return Path(str(folder))
        data_dir = self.get("data_dir")
        return Path(str(data_dir), "plugins") if data_dir else None

    @property
    def plugins(self) -> dict[str, PluginBlock]:
        """As in Nomad, a later `config` replaces an earlier one whole, unless it is empty."""
        plugins: dict[str, PluginBlock] = {}
        for source, body in self.files:
            for labelled in _blocks(body.get("plugin")):
                for label, blocks in labelled.items():
                    for block in _blocks(blocks):
                        config = _plugin_config(label, block, source)
                        if config or label not in plugins:
                            plugins[label] = PluginBlock(label, config, source)
        return plugins


def _plugin_config(label: str, block: dict[str, Any], source: Path) -> Any:
    config = block.get("config") or {}
    if isinstance(config, list) and config == _blocks(config):
        config = hcl1.Body([pair for part in config for pair in part.items()])
    if stray := sorted(set(block) - {"config", "args"}):
        raise ConfigError(
            f'{source}: in plugin "{label}", {", ".join(stray)} must be inside config {{ ... }}'
        )
    return config


def _blocks(value: object) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _walk(body: dict[str, Any], keys: Sequence[str]) -> Iterator[Any]:
    if len(keys) > 1:
        for block in _blocks(body.get(keys[0])):
            yield from _walk(block, keys[1:])
    elif body.get(keys[0]) not in (None, ""):
        yield body[keys[0]]


def read_agent_config(paths: Sequence[Path]) -> AgentConfig:
    try:
        return AgentConfig(tuple((file, _parse(file)) for path in paths for file in _files(path)))
    except OSError as error:
        fix = "run as root" if isinstance(error, PermissionError) else "check --config"
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}; {fix}") from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.iterdir()
        if file.suffix in (".hcl", ".json") and not file.name.startswith(".#") and not file.is_dir()
    )


def _parse(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        data = stream.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"{file} is over {_LARGEST_FILE // 1024} KiB; is it an agent config?")
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
        if text.lstrip().startswith("{"):
            body: hcl1.Body = json.loads(text, object_pairs_hook=hcl1.Body)
            return body
        return hcl1.loads(text)
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}: invalid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file}, {error}") from None
