"""What a file of HCL 1, or of its JSON form, is parsed into: blocks of items, lists and literals.

The tree keeps every item in order and every literal as text, because what a repeated key or a
number means depends on the setting that it is for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from nomad_gpu.errors import ConfigError, Problem

DEEPEST = 32  # blocks, labels and lists inside one another


class HclSyntaxError(ConfigError):
    """A mistake in HCL 1 text. Its cause starts with the line."""


class Token(NamedTuple):
    """One name, literal or punctuation mark, or the end of the text."""

    kind: str  # "name", "bool", "integer", "float", "string", "heredoc", "end", or the mark itself
    text: str  # for a string or a heredoc, its value
    line: int


class Item(NamedTuple):
    """One `key = value`, or one block with its labels as further keys."""

    keys: tuple[str, ...]
    value: Node
    line: int


class Block(NamedTuple):
    """The items between a pair of braces, or those of a whole file."""

    items: tuple[Item, ...]
    line: int


class List(NamedTuple):
    """The values between a pair of square brackets."""

    values: tuple[Node, ...]
    line: int


Node = Token | Block | List
LITERALS = ("bool", "integer", "float", "string", "heredoc")


class Slips(list[Problem]):
    """Mistakes that Nomad passes over in silence, reading something other than what was meant."""

    def add(self, line: int, cause: str, fix: str) -> None:
        self.append(mistake(line, cause, fix).problem)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report the first slip in place of an error, since it tends to be what led there."""
        try:
            yield
        except HclSyntaxError:
            if self:
                raise HclSyntaxError(self[0].cause, fix=self[0].fix) from None
            raise


class EarlyBraceError(Exception):
    """A `}` came in the middle of an item. Nomad drops that item, and may read on."""


def mistake(line: int, cause: str, fix: str) -> HclSyntaxError:
    return HclSyntaxError(f"line {line}: {cause}", fix=fix)


def check_depth(depth: int, line: int) -> None:
    if depth > DEEPEST:
        cause = f"blocks are nested more than {DEEPEST} deep"
        raise mistake(line, cause, "look above for brackets that are not closed")


def described(token: Token) -> str:
    """A token as a message names it."""
    names = {"end": "end of file", "heredoc": "heredoc"}
    return names.get(token.kind, repr(token.text[:100]))


def stray_character(char: str, line: int) -> HclSyntaxError:
    if char.isspace():
        fix = "replace it with an ordinary space"
    elif char.isprintable():
        fix = 'remove it, or put the value in "straight double quotes"'
    else:
        fix = "remove it"
    return mistake(line, f"unexpected {char!r}", fix)
