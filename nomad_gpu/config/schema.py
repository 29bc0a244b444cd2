"""Turns a dataclass of settings into checks. The HCL spec is made from the same fields.

Values are converted as Nomad converts them, so that `enabled = "true"` means the same to the
CLI, which reads the file, and to the plugin, which gets Nomad's reading of it.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from nomad_gpu.errors import ConfigError
from nomad_gpu.text import cut_short, did_you_mean, hide_password, parse_duration

T = TypeVar("T")


@dataclass(frozen=True)
class ValueKind:
    """A kind of attribute. `convert` raises ValueError for what `allowed` does not describe."""

    hcl_type: str
    allowed: str
    convert: Callable[[object], object]
    may_be_secret: bool = False  # so a message does not repeat a wrong value


@dataclass(frozen=True)
class BlockKind:
    """A kind of setting that is a nested block, whose keys are the fields of `settings`."""

    settings: type
    repeatable: bool = False


def setting(kind: ValueKind | BlockKind, default: T) -> T:
    """A dataclass field that is also a config key."""
    return dataclasses.field(default=default, metadata={"kind": kind})


def kinds(settings: type) -> dict[str, ValueKind | BlockKind]:
    """The kind of each key in a dataclass of settings."""
    return {field.name: field.metadata["kind"] for field in dataclasses.fields(settings)}


def parse(settings: type[T], given: object, prefix: str = "") -> T:
    """Check a mapping of keys to raw values, and fill in the defaults."""
    if not isinstance(given, Mapping):
        name = prefix.rstrip(".") or "config"
        raise ConfigError(f"{name} must be a block: {name} {{ ... }}")
    known = kinds(settings)
    values: dict[str, Any] = {}
    for key, raw in given.items():
        if raw is None:  # Nomad sends every key of the schema, set or not
            continue
        if key not in known:
            raise ConfigError(
                f"unknown key {_shown(prefix + key)}{did_you_mean(key, known)}",
                fix=f"the keys are {', '.join(known)}",
            )
        values[key] = _parse_one(known[key], raw, prefix + key)
    return settings(**values)


def _parse_one(kind: ValueKind | BlockKind, raw: object, key: str) -> object:
    if isinstance(kind, ValueKind):
        try:
            return kind.convert(raw)
        except ValueError:
            given = key if kind.may_be_secret else f"{key} = {_shown(raw)}"
            raise ConfigError(f"{given}: must be {kind.allowed}") from None
    bodies = raw if isinstance(raw, list) else [raw]
    if kind.repeatable:
        return tuple(parse(kind.settings, body, f"{key}.") for body in bodies)
    if len(bodies) > 1:
        raise ConfigError(f"there are {len(bodies)} {key} blocks", fix="merge them into one")
    return parse(kind.settings, bodies[0] if bodies else {}, f"{key}.")


def _shown(raw: object) -> str:
    if isinstance(raw, str):
        text = json.dumps(hide_password(raw))
    else:
        text = hide_password(json.dumps(raw, default=repr))
    return cut_short(text, 80)


def _text(raw: object) -> str:
    if isinstance(raw, bool | int | float):
        return json.dumps(raw)
    if not isinstance(raw, str) or "\0" in raw:
        raise ValueError
    return raw


def _flag(raw: object) -> bool:
    if not isinstance(raw, bool) and raw not in ("true", "false", "1", "0"):
        raise ValueError
    return raw in (True, "true", "1")


def list_of(item: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    def convert(raw: object) -> tuple[T, ...]:
        if not isinstance(raw, list):
            raise ValueError
        return tuple(item(entry) for entry in raw)

    return convert


def text_that(allowed: str, test: Callable[[str], object]) -> ValueKind:
    def convert(raw: object) -> str:
        if not test(text := _text(raw)):
            raise ValueError
        return text

    return ValueKind("string", allowed, convert)


def whole_number(least: int, most: int) -> ValueKind:
    def convert(raw: object) -> int:
        number = float(_text(raw))
        if not (least <= number <= most and number.is_integer()):
            raise ValueError
        return int(number)

    return ValueKind("number", f"a whole number from {least} to {most}", convert)


def patterns_such_as(example: str, item: Callable[[object], str] = _text) -> ValueKind:
    """A list that means everything if left out. An empty one, as from a template, is wrong."""

    def convert(raw: object) -> tuple[str, ...]:
        if not raw:
            raise ValueError
        return list_of(item)(raw)

    return ValueKind("list(string)", f"a list such as {example}, or left out for all", convert)


def one_of(*choices: str) -> ValueKind:
    return text_that(" or ".join(f'"{choice}"' for choice in choices), lambda text: text in choices)


TEXT = ValueKind("string", "a string", _text)
FLAG = ValueKind("bool", "true or false", _flag)
TEXTS = ValueKind("list(string)", 'a list of strings, such as ["a", "b"]', list_of(_text))
DURATION = ValueKind(
    "string",
    'a duration with a unit, such as "30s" or "5m"',
    lambda raw: parse_duration(_text(raw)),
)
