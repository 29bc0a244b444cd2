"""The parser for the JSON form of HCL 1.

A JSON library will not do. Nomad refuses some JSON, such as `\\/` and surrogate pairs, and takes
much that is not: at a missing comma it silently ends the object. This reads the same, and notes a
slip wherever that loses something. It is stricter in one way: it refuses a NUL or broken Unicode
even where Nomad would drop that part of the file.
"""

import re
from collections.abc import Iterator, Sequence

from nomad_gpu.agent.hcl1_strings import quoted
from nomad_gpu.agent.hcl1_tokens import FLOAT, needs_quotes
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
    stray_character,
)

_BLANK = re.compile(r"[ \t\r\n]*")
_TOKEN = re.compile(
    rf"(?P<float>{FLOAT})|(?P<integer>-?[0-9]+)|(?P<mark>[{{}}\[\]:,.])|(?P<word>\w[\w-]*)"
)
_LEADING_ZERO = re.compile(r"-?0(?:[0-9]|\Z)")  # Nomad counts the end of the file as a digit


def parse(text: str, slips: Slips) -> Block:
    """The items of a text that starts with a brace. Raises HclSyntaxError."""
    if (at := text.find("\0")) >= 0:
        raise stray_character("\0", 1 + text.count("\n", 0, at))
    with slips.blamed():
        return _flattened(_Parser(text, slips).file())


class _Parser:
    """A recursive-descent parser. Like Nomad's, it never looks at a token before it needs to."""

    def __init__(self, text: str, slips: Slips) -> None:
        self._text = text
        self._slips = slips
        self._start = 0
        self._line = 1

    def _move_to(self, end: int) -> None:
        """Go to there, and past any blanks."""
        blank = _BLANK.match(self._text, end)
        end = blank.end() if blank else end
        self._line += self._text.count("\n", self._start, end)
        self._start = end

    def _take(self) -> Token:
        text, start, line = self._text, self._start, self._line
        if start == len(text):
            return Token("end", "", line)
        if text[start] == '"':
            value, end = quoted(text, start, line, self._slips, is_json=True)
            self._move_to(end)
            return Token("string", value, line)
        match = _TOKEN.match(text, start)
        if match is None and text.startswith(("#", "//", "/*"), start):
            raise mistake(line, "invalid JSON: it cannot have comments", "remove this one")
        if match is None:
            raise stray_character(text[start], line)
        self._move_to(match.end())
        return _token(match, line)

    def _slip(self, token: Token, wanted: str) -> None:
        self._slips.append(_unexpected(token, wanted).problem)

    def file(self) -> Block:
        self._move_to(0)
        block = self._object(self._take(), depth=0)
        if self._start < len(self._text) and not self._slips:
            cause = "invalid JSON: this comes after the closing brace"
            self._slips.add(self._line, cause, "remove it, or the } that is one too many")
        return block

    def _object(self, opening: Token, depth: int) -> Block:
        items: list[Item] = []
        try:
            while item := self._item(depth):
                items.append(item)
                if (token := self._take()).kind != ",":
                    if token.kind != "}":
                        self._slip(token, "a comma or }")
                    break
        except EarlyBraceError:
            pass
        return Block(tuple(items), opening.line)

    def _item(self, depth: int) -> Item | None:
        """The object's next item, or None at its end. Several keys in a row count as labels."""
        line = self._line
        keys: list[str] = []
        while (token := self._take()).kind == "string":
            if len(keys) == 1:
                self._slip(token, "a colon")
            keys.append(token.text)
        if token.kind == "}" and not keys:
            return None
        wanted = "a colon" if keys else "a key in double quotes, or }"
        if token.kind == ":" and keys:
            token, wanted = self._take(), "a value"
            if token.kind in (*LITERALS, "null", "{", "["):
                check_depth(depth + len(keys) - 1, line)
                return Item(tuple(keys), self._value(token, depth + len(keys)), line)
        if token.kind not in ("}", "end"):
            raise _unexpected(token, wanted)
        self._slip(token, wanted)
        return None

    def _value(self, token: Token, depth: int) -> Node:
        if token.kind == "null":
            return Token("string", "", token.line)
        if token.kind in LITERALS:
            return token
        check_depth(depth, token.line)
        if token.kind == "{":
            return self._object(token, depth)
        return self._list(token, depth)

    def _list(self, opening: Token, depth: int) -> List:
        """Nomad needs no commas here, and skips true, false and an inner list's opening."""
        values = []
        while (token := self._take()).kind != "]":
            if token.kind in ("string", "integer", "float", "{"):
                values.append(self._value(token, depth + 1))
            elif token.kind in ("bool", "["):
                cause = f"a list in JSON cannot hold {described(token)}"
                self._slips.add(token.line, cause, "keep to strings, numbers and objects")
            elif token.kind == "}":
                self._slip(token, "a ]")
                raise EarlyBraceError
            elif token.kind != ",":
                raise _unexpected(token, "a string, a number, an object or ]")
        return List(tuple(values), opening.line)


def _token(match: re.Match[str], line: int) -> Token:
    word = match[0]
    if match["mark"]:
        return Token(word, word, line)
    if match["float"]:
        return Token("float", word, line)
    if match["integer"] and not _LEADING_ZERO.match(match.string, match.start()):
        return Token("integer", word, line)
    if word in ("true", "false", "null"):
        return Token("null" if word == "null" else "bool", word, line)
    raise needs_quotes(word, line)


def _flattened(block: Block) -> Block:
    """The block as Nomad takes it, since JSON cannot tell a label from a key."""
    items = (each for item in block.items for each in _as_blocks(item))
    return Block(tuple(items), block.line)


def _as_blocks(item: Item) -> Iterator[Item]:
    """A list of objects is a repeated block, and the keys of an object of objects are labels."""
    keys, value, line = item
    if isinstance(value, List) and _are_objects(value.values):
        for block in value.values:
            yield from _as_blocks(Item(keys, block, block.line))
    elif isinstance(value, List):
        values = (_flattened(each) if isinstance(each, Block) else each for each in value.values)
        yield Item(keys, List(tuple(values), value.line), line)
    elif isinstance(value, Block) and _are_objects([inner.value for inner in value.items]):
        for inner in value.items:
            yield from _as_blocks(Item(keys + inner.keys, inner.value, inner.line))
    elif isinstance(value, Block):
        yield Item(keys, _flattened(value), line)
    else:
        yield item


def _are_objects(values: Sequence[Node]) -> bool:
    return bool(values) and all(isinstance(value, Block) for value in values)


def _unexpected(token: Token, wanted: str) -> HclSyntaxError:
    return mistake(token.line, f"invalid JSON: unexpected {described(token)}", f"write {wanted}")
