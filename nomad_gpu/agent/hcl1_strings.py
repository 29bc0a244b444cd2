"""Quoted strings and heredocs. HCL 1 takes its escapes from Go, in its JSON form too."""

import re
import sys

from nomad_gpu.agent.hcl1_tree import Slips, mistake, stray_character

_PIECE = re.compile(
    r"""
      \\ (?: [0-7]{3} | x[0-9a-fA-F]{2} | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8} | . )
    | \$\{
    | [^\\$"{}\n\0]+
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_LETTER_ESCAPES = dict(zip('abfnrtv\\"', '\a\b\f\n\r\t\v\\"', strict=True))
_SURROGATES = range(0xD800, 0xE000)
_REPLACEMENT = "\ufffd"
_WRITE_IT_OUT = "write the character itself, or as \\U and eight hex digits"
_HEREDOC_START = re.compile(r"<<(?P<dash>-?)(?P<tag>\w+)(?P<return>\r?)\n")


def is_letters_and_digits(word: str) -> bool:
    """As Go sees it: Python's `\\w` also takes the likes of ² and ½."""
    return word.isascii() or all(c.isascii() or c.isalpha() or c.isdecimal() for c in word)


def quoted(text: str, start: int, line: int, slips: Slips, is_json: bool) -> tuple[str, int]:
    """A string's value and its end. In HCL, `${...}` stays as written, and may span lines."""
    value = bytearray()  # an octal or \x escape can be one part of a UTF-8 character
    open_braces = 0
    for match in _PIECE.finditer(text, start + 1):
        piece = match[0]
        if piece == '"' and not open_braces:
            return _decoded(value, line, slips), match.end()
        if piece == "\n" and not open_braces:
            break
        if piece == "\0":
            raise stray_character(piece, line)
        if open_braces and _REPLACEMENT in piece:
            raise stray_character(_REPLACEMENT, line)
        if (piece == "${" and not is_json) or (piece == "{" and open_braces):
            open_braces += 1
        elif piece == "}" and open_braces:
            open_braces -= 1
        if piece.startswith("\\"):
            _check_escape(piece, line)
        if piece.startswith("\\") and not open_braces:
            value += _unescaped(piece, line, slips, is_json)
        else:
            value += piece.encode()
    fix = "close its ${ with }" if open_braces else 'end it with " on the same line'
    raise mistake(line, "this string is never closed", fix)


def _decoded(value: bytearray, line: int, slips: Slips) -> str:
    text = value.decode(errors="replace")
    if text.encode() != value:
        slips.add(line, "this string's escapes are not valid Unicode", _WRITE_IT_OUT)
    return text


def _check_escape(escape: str, line: int) -> None:
    if len(escape) <= 2 and escape[1:] not in _LETTER_ESCAPES:
        shown = escape if escape.isprintable() else "\\"
        fix = "write / alone" if escape == "\\/" else "write a backslash as two"
        raise mistake(line, f"{shown} is no escape", fix)


def _unescaped(escape: str, line: int, slips: Slips, is_json: bool) -> bytes:
    letter, digits = escape[1], escape[2:]
    if letter in _LETTER_ESCAPES:
        return _LETTER_ESCAPES[letter].encode()
    if letter not in "uU":
        byte = int(digits, 16) if letter == "x" else int(letter + digits, 8)
        if byte > 0xFF:
            raise mistake(line, f"{escape} is no character", "write a backslash as two")
        return bytes([byte])
    code = int(digits, 16)
    if code <= sys.maxunicode and code not in _SURROGATES:
        return chr(code).encode()
    # Even a proper pair of surrogates fails: Nomad takes each half alone.
    cause = f"{escape} is not valid Unicode"
    if is_json or sys.maxunicode < code < 2**31:
        raise mistake(line, cause, _WRITE_IT_OUT)
    slips.add(line, cause, _WRITE_IT_OUT)
    return _REPLACEMENT.encode() if code in _SURROGATES else bytes([code & 0xFF])


def literal(text: str) -> str:
    """The quoted string that Nomad reads as this text. JSON's would not do for every character."""
    return '"' + "".join(map(_escaped, text)).replace("${", "\\u0024{") + '"'


def _escaped(char: str) -> str:
    if char in '"\\':
        return "\\" + char
    if char.isprintable():
        return char
    return "".join(f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))


def heredoc(text: str, start: int, line: int) -> tuple[str, int]:
    """A heredoc's value and its end."""
    opening = _HEREDOC_START.match(text, start)
    if opening is None or not is_letters_and_digits(opening["tag"]):
        raise mistake(line, "this heredoc has no proper tag", "end the line with one, as in <<EOT")
    dash, tag = opening["dash"], opening["tag"] + opening["return"]
    begin = opening.end()
    while (end := text.find("\n", begin)) >= 0:
        content = text[begin:end].lstrip(" \t\v\f\r")
        is_closing = content.startswith(tag) and not content[len(tag) :].strip("\r")
        if is_closing and end - begin >= len(dash + tag):  # after <<-, the tag must be indented
            body = text[opening.end() : end - len(tag)]
            return _unindented(body) if dash else body, end + 1
        begin = end + 1
    where = "indented on a line of its own" if dash else "on a line of its own"
    fix = f"end it with {opening['tag'][:40]}, {where}, and a line break"
    raise mistake(line, "this heredoc is never closed", fix)


def _unindented(body: str) -> str:
    """The body without its closing tag's indent, if every line has that much."""
    lines = body.split("\n")
    indent = lines[-1]
    if all(line.startswith(indent) for line in lines):
        return "\n".join(line.removeprefix(indent) for line in lines)
    return body.rstrip(" \t")
