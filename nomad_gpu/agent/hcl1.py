"""The parser for HCL 1, the language of Nomad's agent config.

    body  = { item [ "," ] }
    item  = key "=" value  |  key { key } "{" body "}"
    key   = name | string
    value = number | "true" | "false" | string | heredoc | list | "{" body "}"
    list  = "[" { value | "," } "]"

An HCL 2 library will not do: HCL 1 allows quoted, dotted and repeated keys, commas after items,
and several items on a line.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

from nomad_gpu.agent.hcl1_tokens import HclSyntaxError, Token, mistake, tokens

__all__ = ["Body", "HclSyntaxError", "loads"]

_DEEPEST = 32  # blocks, labels and lists inside one another
_BOOLEANS = {"true": True, "false": False}
_NAME = re.compile(r"[^\W\d][\w.-]*")
_INTEGERS = {
    16: re.compile(r"-?0[xX][0-9a-fA-F]+"),
    8: re.compile(r"-?0[0-9][0-7]*|-?0"),
    10: re.compile(r"-?[1-9][0-9]*"),
}
_FLOAT = re.compile(r"-?[0-9]+(?=[.eE])(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?|\.[0-9]+")
_LONGEST_NUMBER = 64


class Body(dict[str, Any]):
    """A block's contents. As in Nomad, repeated blocks make a list and repeated lists join."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        for key, value in pairs:
            earlier = self.get(key)
            if isinstance(earlier, dict) and isinstance(value, dict):
                self[key] = [earlier, value]
            elif isinstance(earlier, list) and isinstance(value, dict):
                earlier.append(value)
            elif isinstance(earlier, list) and isinstance(value, list):
                earlier.extend(value)
            elif isinstance(value, list):
                self[key] = value.copy()  # it may grow, and the caller's must not
            else:
                self[key] = value


def loads(text: str) -> Body:
    """The file's top-level body. Raises HclSyntaxError."""
    return _Parser(text).body(opening=None, depth=0)


class _Parser:
    """A recursive-descent parser that looks one token ahead."""

    def __init__(self, text: str) -> None:
        self._tokens = tokens(text)
        self._next = next(self._tokens)

    def _take(self) -> Token:
        token = self._next
        self._next = next(self._tokens, token)
        return token

    def _skip(self, kind: str) -> bool:
        if self._next.kind != kind:
            return False
        self._take()
        return True

    def _closes(self, opening: Token | None) -> bool:
        """Take the bracket that closes `opening`, if it is next. With none, the end closes."""
        if opening is None:
            return self._next.kind == "end"
        closing = "}" if opening.kind == "{" else "]"
        if self._next.kind == "end":
            raise mistake(opening.line, "this bracket is never closed", f"add its {closing}")
        return self._skip(closing)

    def body(self, opening: Token | None, depth: int) -> Body:
        items = []
        while not self._closes(opening):
            items.append(self._item(depth))
            self._skip(",")
        return Body(items)

    def _item(self, depth: int) -> tuple[str, Any]:
        first = self._take()
        key = _key(first)
        if self._skip("="):
            return key, self._value(depth + 1)
        labels = []
        while self._next.kind in ("word", "string"):
            labels.append(self._take())
        if self._next.kind != "{":
            cause = "a key needs `= value` or a { block } after it"
            raise mistake(first.line, cause, "add one, or remove the key")
        value = self._value(depth + len(labels) + 1)
        for label in reversed(labels):
            value = Body([(_key(label), value)])
        return key, value

    def _value(self, depth: int) -> Any:
        token = self._take()
        if token.kind in ("string", "heredoc"):
            return token.text
        if token.kind == "word":
            return _literal(token)
        if token.kind not in ("{", "["):
            raise _unexpected(token, "write a value here")
        if depth > _DEEPEST:
            cause = f"blocks are nested more than {_DEEPEST} deep"
            raise mistake(token.line, cause, "look above for brackets that are not closed")
        if token.kind == "{":
            return self.body(token, depth)
        return self._list(token, depth)

    def _list(self, opening: Token, depth: int) -> list[Any]:
        """Nomad allows spare commas, and needs none after a list in a list."""
        values = []
        while not self._closes(opening):
            if self._skip(","):
                continue
            value = self._value(depth + 1)
            values.append(value)
            if self._next.kind not in (",", "]", "end") and not isinstance(value, list):
                cause = "expected a comma or ] in this list"
                raise mistake(self._next.line, cause, "add the one that is missing")
        return values


def _key(token: Token) -> str:
    if token.kind not in ("word", "string"):
        raise _unexpected(token, "remove it, or put a key before it")
    if token.kind == "word" and (token.text in _BOOLEANS or not _NAME.fullmatch(token.text)):
        raise _needs_quotes(token)
    return token.text


def _literal(token: Token) -> bool | int | float | str:
    word = token.text
    if word in _BOOLEANS:
        return _BOOLEANS[word]
    for base, pattern in _INTEGERS.items():
        if pattern.fullmatch(word):
            return _number(word, base)
    if _FLOAT.fullmatch(word):
        return _number(word, base=None)
    raise _needs_quotes(token)


def _number(word: str, base: int | None) -> int | float | str:
    """A number's value, or its text if it has none: to Nomad, `08` or `1e999` is a string."""
    if len(word) > _LONGEST_NUMBER:
        return word
    try:
        number = float(word) if base is None else int(word, base)
    except ValueError:
        return word
    return number if math.isfinite(number) else word


def _needs_quotes(token: Token) -> HclSyntaxError:
    word = token.text[:100]
    return mistake(token.line, f'{word} needs quotes: "{word}"', fix="")


def _unexpected(token: Token, fix: str) -> HclSyntaxError:
    names = {"end": "end of file", "heredoc": "heredoc"}
    return mistake(token.line, f"unexpected {names.get(token.kind, repr(token.text))}", fix)
