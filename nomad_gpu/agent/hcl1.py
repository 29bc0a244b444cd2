"""The parser for HCL 1, the language of Nomad's agent config.

    body  = { item [ "," ] }
    item  = key "=" value  |  key { key } "{" body "}"
    key   = name | string
    value = number | "true" | "false" | string | heredoc | list | "{" body "}"
    list  = "[" { value | "," } "]"

An HCL 2 library will not do: HCL 1 allows quoted, dotted and repeated keys, commas after items,
and several items on a line. Where Nomad reads on after a mistake, so does this, and notes a slip.
"""

from nomad_gpu.agent.hcl1_tokens import needs_quotes, tokens
from nomad_gpu.agent.hcl1_tree import (
    LITERALS,
    Block,
    EarlyBraceError,
    HclSyntaxError,
    Item,
    List,
    Node,
    Slips,
    Token,
    check_depth,
    described,
    mistake,
)


def parse(text: str, slips: Slips) -> Block:
    """The file's items. Raises HclSyntaxError."""
    with slips.blamed():
        return _Parser(text.replace("\r\n", "\n"), slips).file()


class _Parser:
    """A recursive-descent parser that looks one token ahead."""

    def __init__(self, text: str, slips: Slips) -> None:
        self._slips = slips
        self._tokens = tokens(text, slips)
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
        if self._next.kind == "end":
            raise mistake(opening.line, "this bracket is never closed", f"add its {closing}")
        return self._skip(closing)

    def file(self) -> Block:
        items: list[Item] = []
        try:
            while self._next.kind != "end":
                self._add_item(items, depth=0)
        except EarlyBraceError:
            raise _unexpected(self._next, "remove it") from None
        return Block(tuple(items), line=1)

    def _block(self, opening: Token, depth: int) -> Block:
        items: list[Item] = []
        try:
            while not self._closes(opening):
                self._add_item(items, depth)
        except EarlyBraceError:
            if not self._closes(opening):
                raise _unexpected(self._next, "close the block with }") from None
        return Block(tuple(items), opening.line)

    def _add_item(self, items: list[Item], depth: int) -> None:
        first = self._take()
        keys = [_key(first)]
        if not self._skip("="):
            while self._next.kind in ("name", "string"):
                keys.append(self._take().text)
            if self._next.kind != "{":
                cause = "a key needs `= value` or a { block } after it"
                raise mistake(first.line, cause, "add one, or remove the key")
        if self._next.kind == "end":
            self._slips.add(first.line, f"{described(first)} has no value", "write one after the =")
            return
        items.append(Item(tuple(keys), self._value(depth + len(keys)), first.line))
        self._skip(",")

    def _value(self, depth: int) -> Node:
        token = self._take()
        if token.kind in LITERALS:
            return token
        if token.kind == "name":
            raise needs_quotes(token.text, token.line)
        if token.kind == "}":
            self._slips.add(token.line, "unexpected '}'", "write a value before it")
            raise EarlyBraceError
        if token.kind not in ("{", "["):
            raise _unexpected(token, "write a value here")
        check_depth(depth, token.line)
        if token.kind == "{":
            return self._block(token, depth)
        return self._list(token, depth)

    def _list(self, opening: Token, depth: int) -> List:
        """Nomad allows spare commas, and needs none after a list in a list."""
        values = []
        while not self._closes(opening):
            if self._skip("}"):
                self._slips.add(opening.line, "this bracket is never closed", "add its ]")
                raise EarlyBraceError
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
    return mistake(token.line, f"unexpected {described(token)}", fix)
