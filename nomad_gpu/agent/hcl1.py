"""The parser for HCL 1, the language of Nomad's agent config.

    body  = { item [ "," ] }
    item  = key "=" value  |  key { key } "{" body "}"
    key   = name | string
    value = number | "true" | "false" | string | heredoc | list | "{" body "}"
    list  = "[" { value | "," } "]"

An HCL 2 library will not do: HCL 1 allows quoted, dotted and repeated keys, commas after items,
and several items on a line. Nomad reads on after some mistakes, and silently loses settings. This
refuses such a file, so that it never takes a setting to be other than Nomad does.

The tree keeps every item in order and every literal as text, because what a repeated key or a
number means depends on the setting that it is for.
"""

from __future__ import annotations

from typing import NamedTuple

from nomad_gpu.agent.hcl1_tokens import HclSyntaxError, Token, mistake, needs_quotes, tokens

DEEPEST = 32  # blocks, labels and lists inside one another


class Item(NamedTuple):
    """One `key = value`, or one block with its labels as further keys."""

    keys: tuple[str, ...]
    value: HclValue
    line: int


class Block(NamedTuple):
    """The items between a pair of braces, or those of a whole file."""

    items: tuple[Item, ...]
    line: int


class List(NamedTuple):
    """The values between a pair of square brackets."""

    values: tuple[HclValue, ...]
    line: int


HclValue = Token | Block | List


def parse(text: str) -> Block:
    """The file's items. Raises HclSyntaxError."""
    if (at := text.find("\0")) >= 0:
        raise mistake(1 + text.count("\n", 0, at), r"unexpected '\x00'", "remove it")
    return _Parser(text.replace("\r\n", "\n")).file()


def too_deep(line: int) -> HclSyntaxError:
    cause = f"blocks are nested more than {DEEPEST} deep"
    return mistake(line, cause, "look for brackets that are not closed")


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

    def _closes(self, opening: Token) -> bool:
        """Take the bracket that closes `opening`, if it is next."""
        closing = "}" if opening.kind == "{" else "]"
        if self._next.kind in ("end", "}") and self._next.kind != closing:
            raise mistake(opening.line, "this bracket is never closed", f"add its {closing}")
        return self._skip(closing)

    def file(self) -> Block:
        items = []
        while self._next.kind != "end":
            items.append(self._item(depth=0))
        return Block(tuple(items), line=1)

    def _item(self, depth: int) -> Item:
        first = self._take()
        keys = [_key(first)]
        if not self._skip("="):
            while self._next.kind in ("name", "string"):
                keys.append(self._take().text)
            if self._next.kind != "{":
                cause = "a key needs `= value` or a { block } after it"
                raise mistake(first.line, cause, "add one, or remove the key")
        value = self._value(depth + len(keys))
        self._skip(",")
        return Item(tuple(keys), value, first.line)

    def _value(self, depth: int) -> HclValue:
        token = self._take()
        if token.kind in ("bool", "integer", "float", "string", "heredoc"):
            return token
        if token.kind == "name":
            raise needs_quotes(token.text, token.line)
        if token.kind not in ("{", "["):
            raise _unexpected(token, "write a value before it")
        if depth > DEEPEST:
            raise too_deep(token.line)
        if token.kind == "[":
            return self._list(token, depth)
        items = []
        while not self._closes(token):
            items.append(self._item(depth))
        return Block(tuple(items), token.line)

    def _list(self, opening: Token, depth: int) -> List:
        """A list's values. Nomad allows spare commas, and needs none after a list in a list."""
        values = []
        while not self._closes(opening):
            if self._skip(","):
                continue
            value = self._value(depth + 1)
            values.append(value)
            if self._next.kind not in (",", "]", "}", "end") and not isinstance(value, List):
                cause = "expected a comma or ] in this list"
                raise mistake(self._next.line, cause, "add the one that is missing")
        return List(tuple(values), opening.line)


def _key(token: Token) -> str:
    if token.kind in ("bool", "integer", "float"):
        raise needs_quotes(token.text, token.line)
    if token.kind == "{":
        raise _unexpected(token, "put a key before it, or in a JSON file remove all that is above")
    if token.kind not in ("name", "string"):
        raise _unexpected(token, "remove it, or put a key before it")
    return token.text


def _unexpected(token: Token, fix: str) -> HclSyntaxError:
    found = "end of file" if token.kind == "end" else repr(token.text[:100])
    return mistake(token.line, f"unexpected {found}", fix)
