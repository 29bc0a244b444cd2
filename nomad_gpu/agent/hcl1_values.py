"""Turns parsed HCL 1 into values, by Nomad's rules for each type.

Every function takes the setting's name for its message, and raises HclSyntaxError.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from nomad_gpu.agent.hcl1_tree import Block, HclSyntaxError, Item, List, Node, Token, mistake

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9a-zA-Z_]{0,99}")
_OCTAL = re.compile(r"[-+]?0[0-9_]")


def as_text(node: Node, name: str) -> str:
    """Any literal, as it was written."""
    if not isinstance(node, Token):
        raise _must_be("a string", node, name)
    return node.text


def as_flag(node: Node, name: str) -> bool:
    if not isinstance(node, Token) or node.text.lower() not in _FLAGS:
        raise _must_be("true or false", node, name)
    return _FLAGS[node.text.lower()]


def as_integer(node: Node, name: str) -> int:
    """A whole number of 64 bits, with or without quotes. A leading 0 makes it octal."""
    if isinstance(node, Token) and _INTEGER.fullmatch(node.text):
        with suppress(ValueError):
            number = int(node.text, 8 if _OCTAL.match(node.text) else 0)
            if -(2**63) <= number < 2**63:
                return number
    raise _must_be("a whole number of up to 18 digits, with no 0 in front", node, name)


def as_float(node: Node, name: str) -> float:
    if isinstance(node, Token) and node.kind in ("integer", "float"):
        with suppress(ValueError):
            if math.isfinite(number := float(node.text)):
                return number
    raise _must_be("a number such as 1.5", node, name)


_BY_KIND = {"bool": as_flag, "integer": as_integer, "float": as_float}


def items_of(node: Node, name: str) -> tuple[Item, ...]:
    if not isinstance(node, Block):
        raise _must_be("a { block }", node, name)
    return node.items


def as_texts(node: Node, name: str) -> list[str]:
    if not isinstance(node, List):
        raise _must_be('a list such as ["a", "b"]', node, name)
    return [as_text(value, f"an entry of {name}") for value in node.values]


def as_text_map(node: Node, name: str) -> dict[str, str]:
    """A block of strings under keys of the user's choice."""
    texts = {}
    for item in items_of(node, name):
        key, *labels = item.keys
        value = Block((_without_key(item),), item.line) if labels else item.value
        texts[key] = as_text(value, f"{name}.{key}")
    return texts


def values_of(items: Sequence[Item], key: str) -> Iterator[Node]:
    """What is given for one of Nomad's own keys, which it matches in any case.

    Blocks with labels come first, as one block that has the labels as its keys.
    """
    matching = [item for item in items if item.keys[0].casefold() == key]
    if labelled := [_without_key(item) for item in matching if len(item.keys) > 1]:
        yield Block(tuple(labelled), labelled[0].line)
    yield from (item.value for item in matching if len(item.keys) == 1)


def as_plain(node: Node, name: str) -> Any:
    """A value of whichever type it is written in."""
    if isinstance(node, Block):
        return as_mapping(node.items)
    if isinstance(node, List):
        return [as_plain(value, name) for value in node.values]
    return _BY_KIND.get(node.kind, as_text)(node, name)


def as_mapping(items: Sequence[Item]) -> dict[str, Any]:
    """A block whose keys Nomad does not know, such as a plugin's config.

    Repeated blocks make a list, and repeated lists join. Any other repeated key takes its last
    value, in the type of its first.
    """
    by_key: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        by_key[item.keys[0]].append(item)
    return {key: _combined(repeats, key) for key, repeats in by_key.items()}


def _combined(items: Sequence[Item], name: str) -> Any:
    first = items[0].value
    if any(len(item.keys) > 1 for item in items):
        for item in items:
            if len(item.keys) == 1:
                cause = f"{name[:100]} comes both with and without a label"
                raise mistake(item.line, cause, "write each in the same way")
        blocks = [as_mapping([_without_key(item)]) for item in items]
    elif isinstance(first, Block):
        nodes = (node for item in items for node in _elements(item.value, name))
        blocks = [as_mapping(items_of(node, name)) for node in nodes]
    elif isinstance(first, List):
        return [as_plain(node, name) for item in items for node in _elements(item.value, name)]
    else:
        return [_BY_KIND.get(first.kind, as_text)(item.value, name) for item in items][-1]
    return blocks[0] if len(blocks) == 1 else blocks


def _elements(node: Node, name: str) -> Sequence[Node]:
    if isinstance(node, Token):
        raise _must_be("a list or a block, as it is above", node, name)
    return node.values if isinstance(node, List) else [node]


def _without_key(item: Item) -> Item:
    return Item(item.keys[1:], item.value, item.line)


def _must_be(allowed: str, node: Node, name: str) -> HclSyntaxError:
    if isinstance(node, Token):
        found = repr(node.text[:40])
    else:
        found = "a block" if isinstance(node, Block) else "a list"
    return mistake(node.line, f"{name[:100]} cannot be {found}", f"write {allowed}")
