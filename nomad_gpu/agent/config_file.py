"""One file of a Nomad agent's configuration: the settings that we use, and its plugin blocks.

Other settings are only parsed. Whether Nomad takes the file is for `nomad config validate` to say.
"""

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nomad_gpu import user_files
from nomad_gpu.agent import hcl1, hcl1_json
from nomad_gpu.agent.hcl1 import Block, HclValue, Item, List
from nomad_gpu.agent.hcl1_tokens import HclSyntaxError, mistake
from nomad_gpu.agent.hcl1_values import (
    as_flag,
    as_integer,
    as_mapping,
    as_text,
    as_text_map,
    as_texts,
    items_of,
    values_of,
)
from nomad_gpu.errors import ConfigError, Problem

_LARGEST_FILE = 256 * 1024


def _as_path(node: HclValue, name: str) -> str:
    if "\0" in (text := as_text(node, name)):
        raise mistake(node.line, f"{name} has a NUL character, which no path can", "remove it")
    return text


SETTINGS: dict[tuple[str, ...], Callable[[HclValue, str], Any]] = {
    ("acl", "enabled"): as_flag,
    ("addresses", "http"): as_text,
    ("bind_addr",): as_text,
    ("client", "enabled"): as_flag,
    ("client", "state_dir"): _as_path,
    ("data_dir",): _as_path,
    ("name",): as_text,
    ("plugin_dir",): _as_path,
    ("ports", "http"): as_integer,
    ("region",): as_text,
    ("server", "enabled"): as_flag,
    ("tls", "ca_file"): as_text,
    ("tls", "cert_file"): as_text,
    ("tls", "http"): as_flag,
    ("tls", "key_file"): as_text,
    ("tls", "verify_https_client"): as_flag,
}
MAPS = (("client", "meta"), ("client", "options"))  # of strings, under keys of the user's choice
# The path of each of those, and of each block that leads to one.
KNOWN_KEYS = {keys[:length] for keys in (*SETTINGS, *MAPS) for length in (1, 2)}
_REPEATABLE = (("client",), ("server",))


@dataclass(frozen=True)
class PluginBlock:
    """One `plugin "label" { ... }` block, and the file that it is in."""

    label: str
    config: Any
    source: Path
    stray_keys: tuple[str, ...] = ()  # beside `config`, where they do not belong


@dataclass(frozen=True)
class ConfigFile:
    """What one file sets. Where Nomad allows a repeat within a file, the last one stands."""

    path: Path
    settings: dict[tuple[str, ...], Any]  # those in SETTINGS, and each entry of those in MAPS
    plugins: dict[str, PluginBlock]
    refusals: tuple[Problem, ...]  # Nomad does not start, though the meaning is plain


def read_file(path: Path) -> ConfigFile:
    """The settings in one file. Raises ConfigError, and leaves an OSError to the caller."""
    data = user_files.read_limited(path, _LARGEST_FILE)
    if data.startswith(codecs.BOM_UTF8):
        cause = f"{path} starts with a byte order mark, which Nomad refuses"
        raise ConfigError(cause, fix="remove it")
    text = user_files.as_text(data, path)
    parse = hcl1_json.parse if text.lstrip().startswith("{") else hcl1.parse
    try:
        root = parse(text)
        settings = dict(_settings(root))
        plugins = {label: _plugin_block(label, body, path) for label, body in _plugin_bodies(root)}
        repeats = list(_repeats(root.items))
    except HclSyntaxError as error:
        raise ConfigError(f"{path}, {error.cause}", fix=error.fix) from None
    refusals = tuple(Problem(f"{path}, {each.cause}", each.fix) for each in repeats)
    return ConfigFile(path, settings, plugins, refusals)


def _settings(root: Block) -> Iterator[tuple[tuple[str, ...], Any]]:
    for keys, convert in SETTINGS.items():
        for node in _find(root, keys):
            yield keys, convert(node, ".".join(keys))
    for keys in MAPS:
        for node in _find(root, keys):
            for key, text in as_text_map(node, ".".join(keys)).items():
                yield (*keys, key), text


def _find(root: Block, keys: Sequence[str]) -> Iterator[HclValue]:
    if len(keys) == 1:
        yield from values_of(root.items, keys[0])
        return
    for block in _find(root, keys[:-1]):
        yield from values_of(items_of(block, keys[-2]), keys[-1])


def _repeats(items: Sequence[Item], within: tuple[str, ...] = ()) -> Iterator[Problem]:
    """The settings that come twice in one block. Nomad calls the second an unexpected key."""
    for keys in sorted(keys for keys in KNOWN_KEYS if keys[:-1] == within):
        lines = [item.line for item in items if item.keys[0].casefold() == keys[-1]]
        if len(lines) > 1 and keys not in _REPEATABLE:
            cause = f"Nomad refuses a second {'.'.join(keys)}"
            first = f"the one on line {lines[0]}" if lines[0] else "the first"
            yield mistake(lines[1], cause, f"merge it with {first}").problem
        for node in values_of(items, keys[-1]):
            if isinstance(node, Block):
                yield from _repeats(node.items, keys)


def _plugin_bodies(root: Block) -> Iterator[tuple[str, Sequence[Item]]]:
    """Each plugin's label and items, in the order in which Nomad takes them.

    JSON makes labels of the keys of an object that holds only objects. Nomad undoes that for
    `config`, but not for the blocks inside it.
    """
    for node in values_of(root.items, "plugin"):
        if isinstance(node, List) and not node.values:
            continue
        for (label, *inner), value, line in items_of(node, "plugin"):
            if len(inner) > 1:
                cause = f'Nomad loses the config of plugin "{label[:100]}": it holds only objects'
                raise mistake(line, cause, f'put each in a list: "{inner[1][:100]}": [{{...}}]')
            yield label, _body(label, inner, value)


def _body(label: str, inner: Sequence[str], value: HclValue) -> Sequence[Item]:
    if inner:
        return [Item(tuple(inner), value, value.line)]
    if isinstance(value, Block | List):
        return items_of(value, f'plugin "{label}"')
    if label.casefold() in ("config", "args"):  # the label was left out
        return [Item((label,), value, value.line)]
    return ()


def _plugin_block(label: str, body: Sequence[Item], source: Path) -> PluginBlock:
    for node in values_of(body, "args"):
        as_texts(node, "args")  # only checked: the launcher takes none
    config = [item for node in values_of(body, "config") for item in items_of(node, "config")]
    keys = dict.fromkeys(item.keys[0] for item in body)
    stray = tuple(key for key in keys if key.lower() not in ("config", "args", "name"))
    return PluginBlock(label, as_mapping(config), source, stray)
