"""A Nomad agent's configuration: which files count, and how they merge."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nomad_gpu.agent import hcl1
from nomad_gpu.errors import ConfigError
from nomad_gpu.reading import as_text, read_limited

_LARGEST_FILE = 256 * 1024
# The closing quote is optional, so that an unclosed string is passed once, and not at each quote.
_STRING_OR_TRAILING_COMMA = re.compile(r'(?P<string>"(?:\\.|[^"\\])*"?)|,(?=\s*[]}])')


@dataclass(frozen=True)
class PluginBlock:
    """One `plugin "label" { ... }` block, and the file that it is in."""

    label: str
    config: Any
    source: Path
    stray_keys: tuple[str, ...] = ()  # beside `config`, where they do not belong


@dataclass(frozen=True)
class AgentConfig:
    """An agent's config files with their contents, in the order in which Nomad reads them."""

    files: tuple[tuple[Path, dict[str, Any]], ...] = ()

    def get(self, *keys: str) -> Any:
        """A setting such as ("ports", "http"). The last file that sets it wins."""
        found = [value for _, body in self.files for value in _walk(body, keys)]
        return found[-1] if found else None

    def is_on(self, *keys: str) -> bool:
        return self.get(*keys) in (True, "true", "1")

    @property
    def plugin_dir(self) -> Path | None:
        if folder := self.get("plugin_dir"):
            return Path(str(folder))
        data_dir = self.get("data_dir")
        return Path(str(data_dir), "plugins") if data_dir else None

    @property
    def plugins(self) -> dict[str, PluginBlock]:
        """The plugin blocks, by label.

        As in Nomad, a later `config` replaces an earlier one whole, unless it is empty.
        """
        plugins: dict[str, PluginBlock] = {}
        for source, body in self.files:
            for labelled in _blocks(_field(body, "plugin")):
                for label, blocks in labelled.items():
                    for block in _blocks(blocks):
                        plugin = _plugin_block(label, block, source)
                        if plugin.config or plugin.stray_keys or label not in plugins:
                            plugins[label] = plugin
        return plugins


def _plugin_block(label: str, block: dict[str, Any], source: Path) -> PluginBlock:
    config = _field(block, "config")
    if isinstance(config, list) and config == _blocks(config):
        config = hcl1.Body([pair for part in config for pair in part.items()])
    stray = tuple(key for key in block if key.lower() not in ("config", "args", "name"))
    return PluginBlock(label, {} if config is None else config, source, stray)


def _field(body: dict[str, Any], key: str) -> Any:
    """The value of one of Nomad's own keys, which it reads in upper or lower case."""
    return next((value for name, value in body.items() if name.lower() == key), None)


def _blocks(value: object) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _walk(body: dict[str, Any], keys: Sequence[str]) -> Iterator[Any]:
    value = _field(body, keys[0])
    if len(keys) > 1:
        for block in _blocks(value):
            yield from _walk(block, keys[1:])
    elif value not in (None, ""):
        yield value


def read_agent_config(paths: Sequence[Path]) -> AgentConfig:
    try:
        return AgentConfig(tuple((file, _parse(file)) for path in paths for file in _files(path)))
    except OSError as error:
        fix = "run as root" if isinstance(error, PermissionError) else "check --config"
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}", fix=fix) from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.iterdir()
        if file.suffix in (".hcl", ".json") and not file.name.startswith(".#") and not file.is_dir()
    )


def _parse(file: Path) -> dict[str, Any]:
    data = read_limited(file, _LARGEST_FILE)
    if data.startswith(codecs.BOM_UTF8):
        cause = f"{file} starts with a byte order mark, which Nomad refuses"
        raise ConfigError(cause, fix="remove it")
    text = as_text(data, file).replace("\r\n", "\n")
    if text.lstrip().startswith("{"):
        return _parse_json(file, text)
    try:
        return hcl1.loads(text)
    except hcl1.HclSyntaxError as error:
        raise ConfigError(f"{file}, {error.cause}", fix=error.fix) from None


def _parse_json(file: Path, text: str) -> dict[str, Any]:
    """The body of a JSON file, in which Nomad allows a comma before a closing bracket."""
    text = _STRING_OR_TRAILING_COMMA.sub(lambda match: match["string"] or "", text)
    try:
        body: hcl1.Body = json.loads(text, object_pairs_hook=hcl1.Body)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}: invalid JSON: {error.msg}") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply", fix="is it the right file?") from None
    except ValueError:
        raise ConfigError(f"{file} has a number that is too long", fix="shorten it") from None
    return body
