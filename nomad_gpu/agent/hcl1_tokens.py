"""The tokeniser for HCL 1: it cuts text into names, literals and punctuation.

It only moves forward, and a pattern that fails ends the reading, so its time is linear.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nomad_gpu.errors import ConfigError

_TOKEN = re.compile(
    r"""
      (?P<blank> [ \t\r\n]+ | (?:\#|//) [^\r\n]* $ | /\* (?s:.*?) \*/ )
    | (?P<mark> [{}\[\]=,] )
    | (?P<heredoc> <<(?P<dash>-)?(?P<tag>\w+)\n
        (?P<body> (?s:.*?) ^(?(dash)[ \t]+|[ \t]*) ) (?P=tag)\n )
    | (?P<bool> true | false ) (?![\w.-])
    | (?P<name> [^\W\d][\w.-]* )
    | (?P<integer> -?0[xX][0-9a-fA-F]+ | -?(?!0[0-9][0-7]*[89])[0-9]+ ) (?![\w.+-])
    | (?P<float> -?[0-9]+(?=[.eE])(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)? | \.[0-9]+ ) (?![\w.+-])
    """,
    re.VERBOSE | re.MULTILINE,
)
_STRING_PIECE = re.compile(
    r"""
      (?P<escape> \\ (?: [abfnrtv\\"] | [0-3][0-7]{2} | x[0-9a-fA-F]{2}
                       | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8} ) )
    | \\. | \$\{ | [^\\$"{}\n]+ | (?s:.)
    """,
    re.VERBOSE,
)


class HclSyntaxError(ConfigError):
    """A mistake in HCL 1 text. Its cause starts with the line, if that is known."""


class Token(NamedTuple):
    """One name, literal or punctuation mark, or the end of the text."""

    kind: str  # "name", "bool", "integer", "float", "string", "heredoc", "end", or the mark itself
    text: str  # for a string or a heredoc, its value
    line: int  # 0 for a value from JSON


def mistake(line: int, cause: str, fix: str) -> HclSyntaxError:
    return HclSyntaxError(f"line {line}: {cause}" if line else cause, fix=fix)


def needs_quotes(word: str, line: int) -> HclSyntaxError:
    return mistake(line, f'{word[:100]} needs quotes: "{word[:100]}"', fix="")


def tokens(text: str) -> Iterator[Token]:
    """Every token in order. The last is of the kind "end"."""
    start, line = 0, 1
    while start < len(text):
        if text[start] == '"':
            value, end = quoted(text, start, line)
            yield Token("string", value, line)
        elif match := _TOKEN.match(text, start):
            end = match.end()
            if match["heredoc"]:
                body = _unindented(match["body"]) if match["dash"] else match["body"]
                yield Token("heredoc", body, line)
            elif not match["blank"]:
                yield Token(match["mark"] or str(match.lastgroup), match[0], line)
        else:
            raise _no_token(text[start : start + 100], line)
        line += text.count("\n", start, end)
        start = end
    yield Token("end", "", line)


def _no_token(text: str, line: int) -> HclSyntaxError:
    """The error for text that starts with no token."""
    if word := re.match(r"[\w.+-]+", text):
        return needs_quotes(word[0], line)
    if text.startswith("/*"):
        return mistake(line, "this comment is never closed", "end it with */")
    if text.startswith(("#", "//")):
        cause = "this comment runs on, because a carriage return alone ends no line"
        return mistake(line, cause, "save the file with Unix line endings")
    if opening := re.match(r"<<(-?)(\w+)\n", text):
        where = "indented on a line of its own" if opening[1] else "on a line of its own"
        fix = f"end it with {opening[2]}, {where}, and a line break"
        return mistake(line, "this heredoc is never closed", fix)
    if text.startswith("<<"):
        return mistake(line, "this heredoc has no proper tag", "end the line with one, as in <<EOT")
    if text[0].isspace():
        return mistake(line, f"unexpected {text[0]!r}", "replace it with an ordinary space")
    fix = 'remove it, or put the value in "straight double quotes"'
    return mistake(line, f"unexpected {text[0]!r}", fix)


def _unindented(body: str) -> str:
    """A heredoc's body without its closing tag's indent, if every line has that much."""
    lines = body.split("\n")
    if all(line.startswith(lines[-1]) for line in lines):
        return "\n".join(line.removeprefix(lines[-1]) for line in lines)
    return body.rstrip(" \t")


def quoted(text: str, start: int, line: int) -> tuple[str, int]:
    """A string's value and its end. Escapes are Go's, and `${...}` stays as it is written."""
    value = bytearray()  # an octal or \x escape can be one part of a UTF-8 character
    open_braces = 0
    try:
        for match in _STRING_PIECE.finditer(text, start + 1):
            piece = match[0]
            if piece == '"' and not open_braces:
                return value.decode(), match.end()
            if piece == "\n" and not open_braces:
                break
            if piece.startswith("\\") and not match["escape"]:
                raise mistake(line, f"{piece} is no escape", "write a backslash as two")
            if piece == "${" or (piece == "{" and open_braces):
                open_braces += 1
            elif piece == "}" and open_braces:
                open_braces -= 1
            if match["escape"] and not open_braces:
                char = piece.encode().decode("unicode_escape")
                value += char.encode("utf-8" if piece[1] in "uU" else "latin-1")
            else:
                value += piece.encode()
    except UnicodeError:
        cause = "an escape in this string is not valid Unicode"
        raise mistake(line, cause, "write the character itself") from None
    fix = "close its ${ with }" if open_braces else 'end it with " on the same line'
    raise mistake(line, "this string is never closed", fix)


def literal(text: str) -> str:
    """The quoted string that Nomad reads as this text. JSON's would not do for every character."""
    return '"' + "".join(map(_escaped, text)).replace("${", "\\u0024{") + '"'


def _escaped(char: str) -> str:
    if char in '"\\':
        return "\\" + char
    if char.isprintable():
        return char
    return "".join(f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))
