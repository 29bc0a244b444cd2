"""Turns parsed HCL 1 into values, by Nomad's rules for each type.

Every function takes the setting's name for its message, and raises HclSyntaxError.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from nomad_gpu.agent.hcl1 import Block, HclValue, Item, List
from nomad_gpu.agent.hcl1_tokens import HclSyntaxError, Token, mistake

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9a-zA-Z_]{0,99}")
_OCTAL = re.compile(r"[-+]?0[0-9_]")


def as_text(node: HclValue, name: str) -> str:
    """Any literal, as it was written."""
    if not isinstance(node, Token):
        raise _must_be("a string", node, name)
    return node.text


def as_flag(node: HclValue, name: str) -> bool:
    if not isinstance(node, Token) or node.text.lower() not in _FLAGS:
        raise _must_be("true or false", node, name)
    return _FLAGS[node.text.lower()]


def as_integer(node: HclValue, name: str) -> int:
    """A whole number of 64 bits, with or without quotes. A leading 0 makes it octal."""
    if isinstance(node, Token) and _INTEGER.fullmatch(node.text):
        with suppress(ValueError):
            number = int(node.text, 8 if _OCTAL.match(node.text) else 0)
            if -(2**63) <= number < 2**63:
                return number
    raise _must_be("a whole number of up to 18 digits, with no 0 in front", node, name)


def as_float(node: HclValue, name: str) -> float:
    if isinstance(node, Token) and node.kind in ("integer", "float"):
        with suppress(ValueError):
            if math.isfinite(number := float(node.text)):
                return number
    raise _must_be("a number such as 1.5", node, name)


_BY_KIND = {"bool": as_flag, "integer": as_integer, "float": as_float}


def items_of(node: HclValue, name: str) -> tuple[Item, ...]:
    if not isinstance(node, Block):
        raise _must_be("a { block }", node, name)
    return node.items


def as_texts(node: HclValue, name: str) -> list[str]:
    if not isinstance(node, List):
        raise _must_be('a list such as ["a", "b"]', node, name)
    return [as_text(value, f"an entry of {name}") for value in node.values]


def as_text_map(node: HclValue, name: str) -> dict[str, str]:
    """A block of strings under keys of the user's choice."""
    items = items_of(node, name)
    return {item.keys[0]: as_text(_under_key(item), f"{name}.{item.keys[0]}") for item in items}


def values_of(items: Sequence[Item], key: str) -> Iterator[HclValue]:
    """What is given for one of Nomad's own keys, which it matches in any case.

    Blocks with labels come first, as one block that has the labels as its keys.
    """
    matching = [item for item in items if item.keys[0].casefold() == key]
    if labelled := [_without_key(item) for item in matching if len(item.keys) > 1]:
        yield Block(tuple(labelled), labelled[0].line)
    yield from (item.value for item in matching if len(item.keys) == 1)


def as_plain(node: HclValue, name: str) -> Any:
    """A value of whichever type it is written in."""
    if isinstance(node, Block):
        return as_mapping(node.items)
    if isinstance(node, List):
        return [as_plain(value, name) for value in node.values]
    return _BY_KIND.get(node.kind, as_text)(node, name)


def as_mapping(items: Sequence[Item]) -> dict[str, Any]:
    """A block whose keys Nomad does not know, such as a plugin's config.

    Repeated blocks make a list, repeated lists join, and any other key takes its last value.
    """
    by_key: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        by_key[item.keys[0]].append(item)
    return {key: _combined(repeats, key) for key, repeats in by_key.items()}


def _combined(items: Sequence[Item], name: str) -> Any:
    values = [as_plain(_under_key(item), name) for item in items]
    if len({(len(i.keys) > 1, type(value)) for i, value in zip(items, values, strict=True)}) > 1:
        cause = f"{name[:100]} comes more than once, in different forms"
        raise mistake(items[-1].line, cause, "write each in the same way")
    if isinstance(values[0], list):
        return [each for value in values for each in value]
    return values if isinstance(values[0], dict) and len(values) > 1 else values[-1]


def _under_key(item: Item) -> HclValue:
    """An item's value, with any labels as the keys of a block around it."""
    return Block((_without_key(item),), item.line) if len(item.keys) > 1 else item.value


def _without_key(item: Item) -> Item:
    return Item(item.keys[1:], item.value, item.line)


def _must_be(allowed: str, node: HclValue, name: str) -> HclSyntaxError:
    if isinstance(node, Token):
        found = repr(node.text[:40])
    else:
        found = "a block" if isinstance(node, Block) else "a list"
    return mistake(node.line, f"{name[:100]} cannot be {found}", f"write {allowed}")
