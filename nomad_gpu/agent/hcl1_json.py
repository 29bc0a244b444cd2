"""Reads the JSON form of HCL 1 into the tree that `hcl1` gives."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nomad_gpu.agent.hcl1 import DEEPEST, Block, HclValue, Item, List, too_deep
from nomad_gpu.agent.hcl1_tokens import Token, mistake

# Nomad allows a comma before a closing bracket. Strings are matched only to pass over them.
_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*"?)|,(?=\s*[}\]])')


def parse(text: str) -> Block:
    """The items of a text that starts with a brace. Raises HclSyntaxError."""
    try:
        pairs = json.loads(
            _LAST_COMMA.sub(r"\1", text),
            object_pairs_hook=tuple,  # since a key may come twice
            parse_int=lambda digits: Token("integer", digits, 0),
            parse_float=lambda digits: Token("float", digits, 0),
        )
    except json.JSONDecodeError as error:
        cause = f"invalid JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
        raise mistake(error.lineno, cause, "correct it, and remove any comments") from None
    except RecursionError:
        raise too_deep(0) from None
    return _block(pairs, depth=0)


def _block(pairs: tuple[tuple[str, Any], ...], depth: int) -> Block:
    items = (item for key, value in pairs for item in _items((_text(key),), value, depth + 1))
    return Block(tuple(items), 0)


def _items(keys: tuple[str, ...], value: Any, depth: int) -> Iterator[Item]:
    """The items that Nomad makes of a key and its value. JSON cannot tell a label from a key.

    A list of objects is a repeated block, and the keys of an object of objects are labels.
    """
    if depth > DEEPEST:
        raise too_deep(0)
    if value and type(value) is list and all(type(each) is tuple for each in value):
        for each in value:
            yield from _items(keys, each, depth)
    elif value and type(value) is tuple and all(type(each) is tuple for _, each in value):
        for label, each in value:
            yield from _items((*keys, _text(label)), each, depth + 1)
    else:
        yield Item(keys, _value(value, depth), 0)


def _value(value: Any, depth: int) -> HclValue:
    if isinstance(value, Token):
        return value
    if isinstance(value, bool):
        return Token("bool", json.dumps(value), 0)
    if not isinstance(value, tuple | list):
        return Token("string", _text("" if value is None else str(value)), 0)
    if isinstance(value, tuple):
        return _block(value, depth)
    if any(isinstance(each, bool | list) for each in value):  # Nomad would leave those out
        cause = "a list in JSON cannot hold true, false or a list"
        raise mistake(0, cause, "keep to strings, numbers and objects")
    return List(tuple(_value(each, depth + 1) for each in value), 0)


def _text(string: str) -> str:
    if half := re.search("[\ud800-\udfff]", string):
        raise mistake(
            0, f"{ascii(half[0])[1:-1]} is not valid Unicode", "write the character itself"
        )
    return string
