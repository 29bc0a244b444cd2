"""The tokeniser for HCL 1: it cuts text into words, strings, heredocs and punctuation.

It only moves forward, and a pattern that fails ends the reading, so its time is linear.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nomad_gpu.errors import ConfigError

_FORBIDDEN = re.compile("[\0\ue123]")  # Nomad refuses these even in a comment
_BLANK = re.compile(r"[ \t\r\n]+|#[^\n]*|//[^\n]*")
_WORD = re.compile(r"[\w.+-]+")
_HEREDOC_START = re.compile(r"<<(?P<dash>-?)(?P<tag>\w+)\n")
_LINE = re.compile(r"([^\n]*)\n?")
_STRING_PIECE = re.compile(
    r"""
      \\ (?: [0-7]{3} | x[0-9a-fA-F]{2} | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8} | . )
    | \$\{
    | [^\\$"{}\n]+
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_LETTER_ESCAPES = dict(zip('abfnrtv\\"', '\a\b\f\n\r\t\v\\"', strict=True))


class HclSyntaxError(ConfigError):
    """A mistake in HCL 1 text. Its cause starts with the line."""


class Token(NamedTuple):
    """One word, string, heredoc or punctuation mark, or the end of the text."""

    kind: str  # "word", "string", "heredoc", "end", or the mark itself
    text: str  # for a string or a heredoc, its value
    line: int


def mistake(line: int, cause: str, fix: str) -> HclSyntaxError:
    return HclSyntaxError(f"line {line}: {cause}", fix=fix)


def tokens(text: str) -> Iterator[Token]:
    """Every token in order. The last is of the kind "end"."""
    if match := _FORBIDDEN.search(text):
        raise _stray_character(match[0], 1 + text.count("\n", 0, match.start()))
    start, line = 0, 1
    while start < len(text):
        char = text[start]
        if match := _BLANK.match(text, start):
            end = match.end()
        elif text.startswith("/*", start):
            end = _comment_end(text, start, line)
        elif match := _WORD.match(text, start):
            end = match.end()
            yield Token("word", match[0], line)
        elif char in "{}[]=,":
            end = start + 1
            yield Token(char, char, line)
        elif char == '"':
            value, end = _string(text, start, line)
            yield Token("string", value, line)
        elif text.startswith("<<", start):
            value, end = _heredoc(text, start, line)
            yield Token("heredoc", value, line)
        else:
            raise _stray_character(char, line)
        line += text.count("\n", start, end)
        start = end
    yield Token("end", "", line)


def _stray_character(char: str, line: int) -> HclSyntaxError:
    if char.isspace():
        fix = "replace it with an ordinary space"
    elif char.isprintable():
        fix = 'remove it, or put the value in "straight double quotes"'
    else:
        fix = "remove it"
    return mistake(line, f"unexpected {char!r}", fix)


def _comment_end(text: str, start: int, line: int) -> int:
    close = text.find("*/", start + 2)
    if close < 0:
        raise mistake(line, "this comment is never closed", "end it with */")
    return close + 2


def _string(text: str, start: int, line: int) -> tuple[str, int]:
    """A string's value and its end. `${...}` stays as written, and may have quotes and lines."""
    value = bytearray()
    open_braces = 0
    for match in _STRING_PIECE.finditer(text, start + 1):
        piece = match[0]
        if piece == '"' and not open_braces:
            return value.decode(errors="replace"), match.end()
        if piece == "\n" and not open_braces:
            break
        if piece == "${" or (piece == "{" and open_braces):
            open_braces += 1
        elif piece == "}" and open_braces:
            open_braces -= 1
        meaning = _unescaped(piece, line) if piece.startswith("\\") else piece.encode()
        value += piece.encode() if open_braces else meaning
    fix = "close its ${ with }" if open_braces else 'end it with " on the same line'
    raise mistake(line, "this string is never closed", fix)


def _unescaped(escape: str, line: int) -> bytes:
    """Bytes, because an octal or `\\x` escape can be one part of a UTF-8 character."""
    letter, digits = escape[1:2], escape[2:]
    if letter in _LETTER_ESCAPES:
        return _LETTER_ESCAPES[letter].encode()
    if not digits:
        shown = escape if escape.isprintable() else "\\"
        raise mistake(line, f"{shown} is no escape", "write a backslash as two")
    try:
        if letter in "uU":
            return chr(int(digits, 16)).encode(errors="replace")
        if letter == "x":
            return bytes.fromhex(digits)
        return bytes([int(letter + digits, 8)])
    except (ValueError, OverflowError):
        raise mistake(line, f"{escape} is no character", "write a backslash as two") from None


def _heredoc(text: str, start: int, line: int) -> tuple[str, int]:
    """A heredoc's value and its end."""
    opening = _HEREDOC_START.match(text, start)
    if opening is None:
        raise mistake(line, "this heredoc has no proper tag", "end the line with one, as in <<EOT")
    tag = opening["tag"]
    lines: list[str] = []
    for match in _LINE.finditer(text, opening.end()):
        content = match[1].rstrip("\r")
        indent = content.removesuffix(tag)
        is_closing = content.lstrip(" \t\v\f\r") == tag
        if is_closing and not opening["dash"]:
            return "".join(lines) + indent, match.end()
        if is_closing and indent:  # after <<-, Nomad overlooks a tag that is not indented
            if all(each.startswith(indent) for each in lines):
                lines = [each.removeprefix(indent) for each in lines]
            return "".join(lines), match.end()
        lines.append(match[0])
    where = "indented on a line of its own" if opening["dash"] else "on a line of its own"
    raise mistake(line, "this heredoc is never closed", f"end it with {tag[:40]}, {where}")
