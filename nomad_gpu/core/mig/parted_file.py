"""Reads the YAML of a mig-parted file. The plugin's own process never loads this."""

from typing import Any, Literal

import msgspec
import yaml

from nomad_gpu.core.mig.parted import PartedEntry, request_of
from nomad_gpu.errors import ConfigError
from nomad_gpu.text import did_you_mean

LARGEST_FILE = 256 * 1024


class _File(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    """A whole file. Only the config that is asked for is checked further."""

    version: Literal["v1"]
    mig_configs: dict[str | int, object]


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that refuses a key which is given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:  # PyYAML would silently take the last
                raise ConfigError(f'line {key.start_mark.line + 1}: "{key.value}" is there twice')
            seen.add(key.value)
        return node


def _load(text: bytes) -> object:
    if "\N{NO-BREAK SPACE}".encode() in text.partition(b"#")[0]:
        raise ConfigError("it has non-breaking spaces, as from a web page", fix="use plain ones")
    try:
        document = yaml.load(text, _Loader)
    except (LookupError, AttributeError):
        raise ConfigError("a value does not fit its !! tag", fix="remove the tag") from None
    if document is None:
        raise ConfigError("it is empty", fix="`nomad-gpu mig export` prints an example")
    return document


def read_entries(text: bytes, name: str | None) -> tuple[PartedEntry, ...]:
    """The entries of the named config, each of them checked."""
    try:
        file = msgspec.convert(_load(text), _File, strict=False)
        configs = {str(key): value for key, value in file.mig_configs.items()}
        if name is None and len(configs) == 1:
            (name,) = configs
        if name not in configs:
            problem = f'no config "{name}"{did_you_mean(name, configs)}' if name else "give --name"
            raise ConfigError(problem, fix=f"it has {', '.join(configs) or 'none'}")
        entries = msgspec.convert(configs[name], list[PartedEntry], strict=False)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"line {line}: invalid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"not in mig-parted's format: {error}".partition("\n")[0]) from None
    for entry in entries:
        request_of(entry)
    return tuple(entries)
